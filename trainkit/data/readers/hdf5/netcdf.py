"""What netCDF means by a variable's attributes: packed numbers, missing values and dimensions."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any

import h5py
import numpy as np

from trainkit.data.readers.hdf5.attributes import Attributes, numbers_of, text_of
from trainkit.data.stores.columns import Column

_MARKS = "_FillValue", "missing_value"
_BOUNDS = "valid_range", "valid_min", "valid_max"
_PACKING = "scale_factor", "add_offset"
_DEFAULT_FILLS = {  # for a variable that names none. Bytes have too few values to spare one.
    **{"i2": -32767, "u2": 65535, "i4": -2147483647, "u4": 4294967295},
    **{"i8": -9223372036854775806, "u8": 18446744073709551614, "f4": 9.969209968386869e36, "f8": 9.969209968386869e36},
}


def is_netcdf(file: h5py.File) -> bool:
    return "_NCProperties" in file.attrs or file.filename.lower().endswith((".nc", ".nc4"))


def is_bare_dimension(node: h5py.HLObject) -> bool:
    """Whether this dataset only gives a dimension its length. It holds zeros that mean nothing."""
    return text_of(node.attrs, "NAME").startswith("This is a netCDF dimension but not a netCDF variable")


def dimensions(node: h5py.Dataset) -> list[h5py.Dataset | None]:
    """The coordinate variable of each axis, where it has one."""
    with contextlib.suppress(KeyError, ValueError, OSError, TypeError):  # references do not survive some copies
        if "DIMENSION_LIST" in node.attrs:
            return [node.file[scales[0]] if len(scales) else None for scales in node.attrs["DIMENSION_LIST"]]
    is_coordinate = node.ndim == 1 and text_of(node.attrs, "CLASS") == "DIMENSION_SCALE"
    return [node] if is_coordinate else [None] * node.ndim


def as_stored(column: Column, attributes: Attributes, has_fill: bool) -> Column:
    """The stored numbers. The declared fill values count as missing only if the field has something to put there."""
    marks = numbers_of(attributes, *_MARKS)
    return replace(column, absent=lambda raw: np.isin(raw, marks)) if marks and has_fill else column


def as_meant(attributes: Attributes, stored: np.dtype) -> Attributes:
    """The attributes, put right where archives commonly give them in another type than their variable's."""
    own = {name: numbers_of(attributes, name) for name in (*_MARKS, *_BOUNDS, *_PACKING) if name in attributes}
    if stored.kind == "f":
        with np.errstate(over="ignore"):
            own |= {name: list(np.array(own[name], stored)) for name in _MARKS if name in own}
    elif own.keys() & set(_PACKING):  # bounds in the unpacked units say nothing of the stored integers
        own = {name: each for name, each in own.items() if name not in _BOUNDS or np.array(each).dtype.kind != "f"}
    return own | {"_Unsigned": text_of(attributes, "_Unsigned")}


def unpacked(column: Column, attributes: Attributes, has_default_fill: bool, as_floats: bool) -> Column:
    """The values that netCDF4 gives. Integers that have no scale or offset stay integers, unless `as_floats`."""
    if column.dtype.kind not in "iuf":
        return column
    is_unsigned = column.dtype.kind == "i" and text_of(attributes, "_Unsigned").lower() == "true"
    missing = numbers_of(attributes, *_MARKS)
    default = _DEFAULT_FILLS.get(column.dtype.str[1:])
    if has_default_fill and default and "_FillValue" not in attributes and not is_unsigned:
        missing.append(column.dtype.type(default))
    valid = numbers_of(attributes, "valid_range")
    if len(valid) == 2:
        low, high = valid[:1], valid[1:]
    else:
        low, high = numbers_of(attributes, "valid_min"), numbers_of(attributes, "valid_max")
    stored = column.dtype
    meant = np.dtype(stored.str.replace("i", "u")) if is_unsigned else stored
    marks = _Marks(*(_held_by(stored, each).view(meant) for each in (missing, low, high)))
    if is_unsigned:
        column = column.mapped(lambda raw: raw.view(meant))
    scale, offset = numbers_of(attributes, "scale_factor")[:1], numbers_of(attributes, "add_offset")[:1]
    if not (scale or offset or as_floats):
        return replace(column, absent=marks.absent) if marks else column

    def unpack(values: np.ndarray) -> np.ndarray:
        absent = marks.absent(values)
        values = values * scale[0] if scale else values
        values = values + offset[0] if offset else values
        return np.where(absent, np.nan, values.astype(np.result_type(values, np.float32), copy=False))

    return column.mapped(unpack)


def _held_by(dtype: np.dtype, given: list[Any]) -> np.ndarray:
    """Like netCDF4, this ignores a value that the stored type cannot hold."""
    with np.errstate(all="ignore"):
        return np.array([each for each in given if each.astype(dtype) == each], dtype)


@dataclass(frozen=True)
class _Marks:
    """What tells a missing value. An array is empty where the file lacks that attribute."""

    missing: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def __bool__(self) -> bool:
        return bool(len(self.missing) or len(self.low) or len(self.high))

    def absent(self, values: np.ndarray) -> np.ndarray:
        absent = np.isin(values, self.missing)
        for bound in self.low:
            absent |= values < bound
        for bound in self.high:
            absent |= values > bound
        return absent
