"""What netCDF, AnnData and `convert` mean by the attributes and groups of an HDF5 file."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np

from trainkit.data.stores.columns import Column, Handles, objects

if TYPE_CHECKING:
    from trainkit.data.ids.words import Labels

_DEFAULT_FILLS = {  # netCDF's, for a variable that names none. Bytes have too few values to spare one.
    **{"i2": -32767, "u2": 65535, "i4": -2147483647, "u4": 4294967295},
    **{"i8": -9223372036854775806, "u8": 18446744073709551614, "f4": 9.969209968386869e36, "f8": 9.969209968386869e36},
}


def decoded(array: np.ndarray) -> np.ndarray:
    words = [each.decode("utf-8", "backslashreplace") if isinstance(each, bytes) else str(each) for each in array.flat]
    return objects(words).reshape(array.shape)


def _text(attributes: Mapping[str, Any], name: str) -> str:
    return "".join(decoded(np.ravel(attributes.get(name, ""))))


def labels(file: h5py.File, node: Any, attributes: Any, names: Any) -> "Labels | None":
    """The names behind an enum, a converted vocabulary or an AnnData categorical."""
    import pyarrow as pa

    from trainkit.data.ids.words import TEXT, Labels

    codes = None
    if isinstance(node, h5py.Group):
        names = node.get("categories") if "codes" in node else None
        names = names.get("values") if isinstance(names, h5py.Group) else names  # text that could have been missing
    elif members := h5py.check_enum_dtype(node.dtype):
        names, codes = objects(sorted(members, key=members.__getitem__)), np.array(sorted(members.values()))
    elif isinstance(reference := attributes.get("categories"), h5py.Reference):
        names = file[reference]
    if names is None:
        return None
    slices = [pa.array(decoded(names[start : start + 2**16]), TEXT) for start in range(0, len(names), 2**16)]
    words = pa.concat_arrays([pa.array([], TEXT), *slices])
    return Labels(len(words), lambda: words, codes=codes)


def with_packing(column: Column, attributes: Mapping[str, Any], unpack: bool) -> Column:
    def numbers(*names: str) -> list[Any]:
        found = (np.ravel(attributes[name]) for name in names if name in attributes)
        return [value for each in found if each.dtype.kind in "iuf" for value in each]

    missing = numbers("_FillValue", "missing_value")
    scale, offset = numbers("scale_factor")[:1], numbers("add_offset")[:1]
    is_unsigned = column.dtype.kind == "i" and _text(attributes, "_Unsigned").lower() == "true"
    if not unpack or column.dtype.kind not in "iuf":
        is_packed = scale not in ([], [1]) or offset not in ([], [0]) or is_unsigned
        return replace(column, missing=tuple(missing), is_packed=is_packed)
    if "_FillValue" not in attributes and column.dtype.str[1:] in _DEFAULT_FILLS and not is_unsigned:
        missing.append(column.dtype.type(_DEFAULT_FILLS[column.dtype.str[1:]]))
    valid = numbers("valid_range")
    low, high = (valid[:1], valid[1:]) if len(valid) == 2 else (numbers("valid_min"), numbers("valid_max"))
    packing = _Packing(column.dtype, is_unsigned, missing, low, high, scale, offset)

    def through(read: Any) -> Any:
        return read and (lambda *where: packing.unpack(read(*where)))

    dtype = packing.unpack(np.zeros(1, column.dtype)).dtype
    return replace(column, read=through(column.read), read_box=through(column.read_box), read_into=None, dtype=dtype)


@dataclass(frozen=True)
class _Packing:
    """netCDF's attributes for packed and missing values. A list is empty where the file lacks that attribute."""

    stored: np.dtype
    is_unsigned: bool
    missing: list[Any]
    low: list[Any]
    high: list[Any]
    scale: list[Any]
    offset: list[Any]

    def unpack(self, raw: np.ndarray) -> np.ndarray:
        """Missing and invalid values become NaN."""
        values = self._typed(raw)
        absent = np.isin(values, self._marks(self.missing))
        for bound in self._marks(self.low):
            absent |= values < bound
        for bound in self._marks(self.high):
            absent |= values > bound
        for scale in self.scale:
            values = values * scale
        for offset in self.offset:
            values = values + offset
        return np.where(absent, np.nan, values.astype(np.result_type(values, np.float32), copy=False))

    def _marks(self, given: list[Any]) -> np.ndarray:
        """The values that mark missing data. Like netCDF4, it ignores one that the stored type cannot hold."""
        with np.errstate(all="ignore"):
            return self._typed(np.array([each for each in given if each.astype(self.stored) == each], self.stored))

    def _typed(self, array: np.ndarray) -> np.ndarray:
        return array.view(self.stored.str.replace("i", "u")) if self.is_unsigned else array


def is_csr(group: h5py.Group) -> bool:
    return _text(group.attrs, "encoding-type") == "csr_matrix" or _text(group.attrs, "h5sparse_format") == "csr"


def csr_column(group: h5py.Group, opened: Callable[[str, Handles], h5py.Dataset]) -> tuple[int, Column]:
    """A sparse matrix, whose rows are made dense as they are read."""
    rows, width = map(int, group.attrs.get("shape", group.attrs.get("h5sparse_shape")))
    parts = [functools.partial(opened, group[name].name) for name in ("indptr", "indices", "data")]
    dtype = group["data"].dtype.newbyteorder("=")

    def read(handles: Handles, start: int, stop: int) -> np.ndarray:
        bounds = parts[0](handles)[start : stop + 1].astype(np.int64)
        indices, values = (part(handles)[bounds[0] : bounds[-1]] for part in parts[1:])
        counts = np.diff(bounds)
        is_whole = len(counts) == stop - start and counts.min() >= 0 and len(indices) == len(values) == counts.sum()
        if not is_whole or (len(indices) and not 0 <= indices.min() <= indices.max() < width):
            raise OSError("the sparse matrix is damaged")
        dense = np.zeros((stop - start, width), dtype)
        np.add.at(dense.reshape(-1), np.arange(stop - start).repeat(counts) * width + indices.astype(np.int64), values)
        return dense

    return rows, Column(read, dtype, (width,))
