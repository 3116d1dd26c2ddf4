"""Reading a dataset's bytes without HDF5, which lets only one thread read at a time.

This is for plain numbers that are contiguous, or in chunks that are uncompressed or compressed with gzip.
"""

import itertools
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import h5py
import numpy as np
from isal import isal_zlib

from trainkit.data.stores.columns import Box, Column, Handles, Spans, fill_from

_SMALLEST = 16 << 10  # bytes; HDF5 is quicker than Python at going through many small chunks
_STAGED = 16 << 20  # bytes of chunks that are read at once
_PIPELINES = (), (h5py.h5z.FILTER_DEFLATE,), (h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE)
Reopen = Callable[[Handles], h5py.Dataset]


def where_possible(column: Column, dataset: h5py.Dataset, reopen: Reopen, path: str, single: bool) -> Column:
    """The column, reading its bytes directly if it can. `single` is for a dataset that is one row as a whole."""
    stored, dtype = dataset.id, dataset.dtype
    if dtype.kind not in "iuf" or not stored.get_storage_size() or stored.get_type() != h5py.h5t.py_create(dtype):
        return column
    chunks, offset = _Chunks.of(dataset, reopen), stored.get_offset()

    def descriptor(handles: Handles) -> int:
        return handles.get(("bytes", path), lambda: os.open(path, os.O_RDONLY), os.close)

    def read(handles: Handles, start: int, stop: int) -> np.ndarray:
        read_into(handles, [(start, stop)], out := np.empty((stop - start, *column.shape), dtype))
        return out

    def read_into(handles: Handles, spans: Spans, out: np.ndarray) -> None:
        if chunks is None:
            fill_from(descriptor(handles), offset, out, spans)
            return
        for start, stop in spans:
            target, out = out[: stop - start], out[stop - start :]
            corner = [start] * (not single) + [0] * len(column.shape)
            chunks.read(handles, descriptor(handles), corner, target.reshape(*[-1] * (not single), *column.shape))

    def read_box(handles: Handles, row: int, box: Box) -> np.ndarray:
        assert chunks
        spans = [*[slice(row, row + 1)] * (not single), *(slice(0, each) for each in column.shape[: -len(box)]), *box]
        out = np.empty([each.stop - each.start for each in spans], dtype)
        chunks.read(handles, descriptor(handles), [each.start for each in spans], out)
        return out if single else out[0]

    if chunks:
        return replace(column, read=read, read_into=read_into, read_box=read_box)
    return column if offset is None else replace(column, read=read, read_into=read_into)


class _Chunks:
    def __init__(self, dataset: h5py.Dataset, filters: tuple[int, ...], reopen: Reopen) -> None:
        self._shape, self._dtype, self._filters, self._reopen = dataset.chunks, dataset.dtype, filters, reopen
        self._grid = tuple(-(-length // each) for length, each in zip(dataset.shape, dataset.chunks, strict=True))
        self._bytes = math.prod(self._shape) * self._dtype.itemsize
        self._places: np.ndarray | None = None  # the offset and size of each chunk; 0 for one that only HDF5 can read

    @classmethod
    def of(cls, dataset: h5py.Dataset, reopen: Reopen) -> "_Chunks | None":
        if not dataset.chunks or math.prod(dataset.chunks) * dataset.dtype.itemsize < _SMALLEST:
            return None
        properties = dataset.id.get_create_plist()
        filters = tuple(properties.get_filter(index)[0] for index in range(properties.get_nfilters()))
        is_simple = filters in _PIPELINES and hasattr(dataset.id, "chunk_iter") and not dataset.file.userblock_size
        return cls(dataset, filters, reopen) if is_simple else None

    def read(self, handles: Handles, descriptor: int, corner: Sequence[int], out: np.ndarray) -> None:
        if self._places is None:
            self._places = self._located(self._reopen(handles))
        offsets = self._places[tuple(map(_touched, corner, out.shape, self._shape))][..., 0]
        is_tiled = offsets.size > len(offsets) and offsets.size * self._bytes <= min(4 * out.nbytes, _STAGED)
        if is_tiled and not self._filters and offsets.all():
            self._at_once(descriptor, offsets, corner, out)
        else:
            self._one_by_one(handles, descriptor, corner, out)

    def _at_once(self, descriptor: int, offsets: np.ndarray, corner: Sequence[int], out: np.ndarray) -> None:
        """Read whole chunks, and take the box's lines from them. With so few calls, threads seldom wait for the GIL."""
        runs = np.split(offsets.ravel(), np.flatnonzero(np.diff(offsets.ravel()) != self._bytes) + 1)
        spans = [(int(run[0]), int(run[-1]) + self._bytes) for run in runs]
        staged = fill_from(descriptor, 0, np.empty(offsets.size * self._bytes, np.uint8), spans)
        lines = staged.view(self._dtype).reshape(-1, self._shape[-1])
        *firsts, first = np.mod(corner, self._shape)
        axes = zip(firsts, out.shape, self._shape, strict=False)  # all but the last
        chunks, insides = zip(*(np.divmod(np.arange(at, at + count), side) for at, count, side in axes), strict=True)
        numbers = np.arange(len(lines)).reshape(*offsets.shape, *self._shape[:-1])
        wanted = lines.take(numbers[(*np.ix_(*chunks), slice(None), *np.ix_(*insides))], axis=0)
        out[...] = wanted.reshape(*out.shape[:-1], -1)[..., first : first + out.shape[-1]]

    def _one_by_one(self, handles: Handles, descriptor: int, corner: Sequence[int], out: np.ndarray) -> None:
        assert self._places is not None
        for overlap in itertools.product(*map(_overlaps, corner, out.shape, self._shape)):
            number, inside, outside = zip(*overlap, strict=True)
            offset, length = self._places[number].tolist()
            target = out[outside]
            if not length:  # never written, or stored without its filters
                box = (slice(at + each.start, at + each.stop) for at, each in zip(corner, outside, strict=True))
                target[...] = self._reopen(handles)[tuple(box)]
            elif self._filters:
                target[...] = self._unpacked(os.pread(descriptor, length, offset))[inside]
            else:
                offset += inside[0].start * (self._bytes // self._shape[0])
                if target.shape[1:] == self._shape[1:] and target.flags.c_contiguous:
                    fill_from(descriptor, offset, target)
                else:
                    slab = fill_from(descriptor, offset, np.empty((len(target), *self._shape[1:]), self._dtype))
                    target[...] = slab[(slice(None), *inside[1:])]

    def _located(self, dataset: h5py.Dataset) -> np.ndarray:
        places = np.zeros((*self._grid, 2), np.int64)

        def note(chunk: Any) -> None:
            number = tuple(at // length for at, length in zip(chunk.chunk_offset, self._shape, strict=True))
            if not chunk.filter_mask and not (self._filters and chunk.size == self._bytes):
                places[number] = chunk.byte_offset, chunk.size

        dataset.id.chunk_iter(note)
        return places

    def _unpacked(self, packed: bytes) -> np.ndarray:
        try:
            raw = np.frombuffer(isal_zlib.decompress(packed, bufsize=self._bytes + 1), np.uint8)
        except isal_zlib.error as error:
            raise OSError(f"a chunk is damaged: {error}") from None
        if len(raw) != self._bytes:
            raise OSError("a chunk has the wrong length")
        if h5py.h5z.FILTER_SHUFFLE in self._filters:
            planes, raw = raw.reshape(self._dtype.itemsize, -1), np.empty(len(raw), np.uint8)
            for index, plane in enumerate(planes):
                raw[index :: len(planes)] = plane
        return raw.view(self._dtype).reshape(self._shape)


def _touched(start: int, length: int, chunk: int) -> slice:
    """Along one axis: the numbers of the chunks that a span touches."""
    return slice(start // chunk, (start + length - 1) // chunk + 1)


def _overlaps(start: int, length: int, chunk: int) -> list[tuple[int, slice, slice]]:
    """Along one axis: the number of each chunk that a span touches, and their common part in the chunk and the span."""
    found, touched = [], _touched(start, length, chunk)
    for number in range(touched.start, touched.stop):
        low, high = max(start, number * chunk), min(start + length, (number + 1) * chunk)
        found.append((number, slice(low - number * chunk, high - number * chunk), slice(low - start, high - start)))
    return found
