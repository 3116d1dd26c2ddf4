"""Parquet's many types, as the few that fields are made of: numbers, text, and lists of those."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from trainkit.data.ids import words
from trainkit.errors import TrainkitError

_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_LISTS = pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list
_BYTES = pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary, pa.types.is_binary_view


def is_list(kind: Any) -> bool:
    return any(test(kind) for test in _LISTS)


def unwrapped(array: Any, where: str) -> Any:
    """An array without its dictionary or its extension type. `where` names the field, the file and the column."""
    if isinstance(array, pa.DictionaryArray):
        array = array.dictionary_decode()
    if not isinstance(array.type, pa.BaseExtensionType):
        return array
    name = array.type.extension_name
    if name == "arrow.uuid":
        return pa.array([each and str(each) for each in array.to_pylist()], words.TEXT)
    if name in ("arrow.json", "arrow.bool8") or (name == "arrow.fixed_shape_tensor" and len(array.type.shape) == 1):
        return array.storage
    if name == "arrow.fixed_shape_tensor":
        raise _unread(where, array, "h5py.File('new.h5', 'w')['x'] = column.combine_chunks().to_numpy_ndarray()")
    raise _unread(where, array, "frame[column] = frame[column].astype(str) in pandas")


def with_null_vectors_filled(array: Any) -> Any:
    """A missing vector of fixed length is so many missing numbers, and not a list without any."""
    if not pa.types.is_fixed_size_list(array.type) or not array.null_count:
        return array
    return array.fill_null(pa.scalar([None] * array.type.list_size, array.type))


def require_flat(array: Any, where: str) -> None:
    if pa.types.is_struct(array.type):
        raise _unread(where, array, "table.flatten() in pyarrow, which makes a column of each member")
    if pa.types.is_nested(array.type):
        raise _unread(where, array, "numpy.concatenate on each cell, which makes one list a row of what is nested")
    if any(test(array.type) for test in _BYTES):
        try:
            array.cast(words.TEXT)
        except pa.ArrowInvalid:
            raise _unread(where, array, "frame[column] = frame[column].map(bytes.hex) in pandas") from None


def in_one_unit(array: Any, as_numbers: bool, as_ids: bool) -> Any:
    """Values that no longer depend on the file's unit, zone or scale. Times that must be numbers are in seconds."""
    kind = array.type
    if pa.types.is_date(kind) and as_numbers:
        array, kind = array.cast(pa.timestamp("s")), pa.timestamp("s")
    is_time = pa.types.is_timestamp(kind) or pa.types.is_time(kind)
    if pa.types.is_duration(kind) or (is_time and as_numbers):
        counts = array.view(pa.int32() if pa.types.is_time32(kind) else pa.int64()).cast(pa.int64())
        whole = pc.divide(counts, int(_PER_SECOND[kind.unit]))
        rest = pc.subtract(counts, pc.multiply(whole, int(_PER_SECOND[kind.unit])))
        return pc.add(whole.cast(pa.float64(), safe=False), pc.divide(rest, _PER_SECOND[kind.unit]))
    if not is_time and not (pa.types.is_decimal(kind) and as_ids):
        return array
    has_zone = pa.types.is_timestamp(kind) and kind.tz
    text = (array.view(pa.timestamp(kind.unit)) if has_zone else array).cast(words.TEXT)
    text = pc.replace_substring_regex(text, r"(\.[0-9]*[1-9])0+$|\.0+$", r"\1")
    return pc.binary_join_element_wise(text, *pa.array(["Z", ""], words.TEXT)) if has_zone else text


def _unread(where: str, array: Any, line: str) -> TrainkitError:
    return TrainkitError(f"{where} has the type {array.type}, which trainkit does not read. Convert it with {line}.")
