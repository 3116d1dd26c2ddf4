"""What AnnData means by the groups of an HDF5 file: categoricals, columns with gaps, and sparse matrices."""

import functools
import re
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np

from trainkit.data.readers.hdf5.attributes import decoded, text_of
from trainkit.data.readers.hdf5.ranges import ChunkIndex, fetcher
from trainkit.data.stores.columns import NO_INTEGER, Box, Column, Handles, Spans, fetch_rows, objects

if TYPE_CHECKING:
    from trainkit.data.ids.words import Labels


class _NoText(str):
    """Empty, as a field takes a missing text, but known apart from a text that is really empty."""


_NO_TEXT = _NoText()


def categories(node: h5py.HLObject, attributes: Any) -> h5py.Dataset | None:
    if isinstance(node, h5py.Group):
        return _values(node.get("categories")) if "codes" in node else None
    reference = attributes.get("categories")
    return node.file[reference] if isinstance(reference, h5py.Reference) else None


def _values(node: Any) -> Any:
    return node.get("values") if isinstance(node, h5py.Group) else node  # a column that could have had gaps


def genes(node: h5py.HLObject) -> np.ndarray | None:
    """The names of a matrix's columns."""
    found = re.fullmatch(r"(.*)/(X|layers/[^/]+)|/(raw\.)X", node.name or "")
    table = node.file.get(f"{found[3]}var" if found[3] else f"{found[1]}/var") if found else None
    if isinstance(table, h5py.Dataset):
        return table["index"] if "index" in (table.dtype.names or ()) else None
    index = _values(table.get(text_of(table.attrs, "_index") or "_index")) if table is not None else None
    return index[()] if index is not None and index.size else None


def with_categories(codes: Column, values: np.ndarray) -> Column:
    """A categorical's own numbers or text, in place of their codes."""
    is_text = values.dtype.kind not in "biuf"
    table = _with_gaps(np.append(values, values[:1] if len(values) else [0]), np.arange(len(values) + 1) == len(values))
    column = codes.mapped(lambda raw: table[np.where((raw < 0) | (raw > len(values)), len(values), raw)])
    return replace(column, kind="text" if is_text else column.kind, absent=_absent(table.dtype))


def is_nullable(group: h5py.Group) -> bool:
    return text_of(group.attrs, "encoding-type").startswith("nullable") and "values" in group and "mask" in group


def with_mask(values: Column, mask: Column) -> Column:
    def read(handles: Handles, start: int, stop: int) -> np.ndarray:
        return _with_gaps(values.read(handles, start, stop), mask.read(handles, start, stop))

    def as_arrow(cells: np.ndarray, absent: np.ndarray) -> Any:
        import pyarrow as pa

        if cells.dtype == object:
            return pa.array([None if each is _NO_TEXT else each for each in cells], pa.large_string())
        return pa.array(np.where(absent, 0, cells).astype(values.dtype.newbyteorder("=")), mask=absent)

    dtype = _with_gaps(np.zeros(1, values.dtype), np.zeros(1, bool)).dtype
    fetch = functools.partial(fetch_rows, (values, mask))
    return Column(read, dtype, values.shape, values.kind, absent=_absent(dtype), as_arrow=as_arrow, fetch=fetch)


def _with_gaps(values: np.ndarray, is_gap: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "biu":
        return np.where(is_gap, NO_INTEGER, values.astype(np.int64))
    if values.dtype.kind == "f":
        return np.where(is_gap, np.nan, values)
    return np.where(is_gap, objects([_NO_TEXT]), decoded(values))


def _absent(dtype: np.dtype) -> Callable[[np.ndarray], np.ndarray] | None:
    return (lambda raw: raw == NO_INTEGER) if dtype.kind == "i" else None


def labels(node: Any, attributes: Any, names: Any) -> "Labels | None":
    """The names behind an enum, a converted vocabulary or an AnnData categorical."""
    import pyarrow as pa

    from trainkit.data.ids.words import TEXT, Labels
    from trainkit.data.stores.kept import Categories

    codes = None
    if (own := categories(node, attributes)) is not None:
        names = own
    elif isinstance(node, h5py.Dataset) and (members := h5py.check_enum_dtype(node.dtype)):
        names, codes = objects(sorted(members, key=members.__getitem__)), np.array(sorted(members.values()))
    if names is None:
        return None
    slices = [pa.array(decoded(names[start : start + 2**16]), TEXT) for start in range(0, len(names), 2**16)]
    words = pa.concat_arrays([pa.array([], TEXT), *slices])
    if own is not None:
        is_text = own.dtype.kind not in "biuf"
        return Categories(words, words if is_text else pa.array(own[()].astype(own.dtype.newbyteorder("="))))
    return Labels(len(words), lambda: words, codes=codes)


def is_csr(group: h5py.Group) -> bool:
    return text_of(group.attrs, "encoding-type") == "csr_matrix" or text_of(group.attrs, "h5sparse_format") == "csr"


def csr_column(group: h5py.Group, path: str, opened: Callable[[str, Handles], h5py.Dataset]) -> tuple[int, Column]:
    """A sparse matrix, whose rows are made dense as they are read."""
    rows, width = map(int, group.attrs.get("shape", group.attrs.get("h5sparse_shape")))
    members = [group[name] for name in ("indptr", "indices", "data")]
    parts = [functools.partial(opened, member.name) for member in members]
    fetch_bounds, *fetch_cells = (
        fetcher(member, ChunkIndex.of(member, part), path, False) for member, part in zip(members, parts, strict=True)
    )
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

    def fetch(handles: Handles, spans: Spans, box: Box) -> int:
        assert fetch_bounds
        fetch_bounds(handles, [(start, stop + 1) for start, stop in spans], ())
        bounds = (parts[0](handles)[start : stop + 1].tolist() for start, stop in spans)
        cells = [(own[0], own[-1]) for own in bounds if own and 0 <= own[0] < own[-1] <= stored]
        return sum(each(handles, cells, ()) for each in fetch_cells if each)

    stored = min(member.size for member in members[1:])
    return rows, Column(read, dtype, (width,), fetch=fetch if fetch_bounds else None)
