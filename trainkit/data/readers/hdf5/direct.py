"""Reading a dataset's bytes without HDF5, which lets only one thread read at a time.

This is for plain numbers that are contiguous, or in chunks that are uncompressed or compressed with gzip.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import h5py
import numpy as np
from isal import isal_zlib

from trainkit.data.readers.hdf5.ranges import ChunkIndex, Reopen, touched
from trainkit.data.storage import storage_of
from trainkit.data.storage.interface import OpenFile
from trainkit.data.stores.columns import Box, Column, Handles, Spans, fill_from

_SMALLEST = 16 << 10  # bytes; HDF5 is quicker than Python at going through many small chunks
_STAGED = 16 << 20  # bytes of chunks that are read at once
_PIPELINES = (), (h5py.h5z.FILTER_DEFLATE,), (h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE)


def where_possible(
    column: Column, dataset: h5py.Dataset, index: ChunkIndex | None, reopen: Reopen, path: str, single: bool
) -> Column:
    """The column, reading its bytes directly if it can. `single` is for a dataset that is one row as a whole."""
    stored, dtype = dataset.id, dataset.dtype
    if dtype.kind not in "iuf" or not stored.get_storage_size() or stored.get_type() != h5py.h5t.py_create(dtype):
        return column
    chunks, offset = _Chunks.of(dataset, index, reopen), stored.get_offset()

    def file(handles: Handles) -> OpenFile:
        return handles.get(("bytes", path), lambda: storage_of(path).open(path), lambda opened: opened.close())

    def read(handles: Handles, start: int, stop: int) -> np.ndarray:
        read_into(handles, [(start, stop)], out := np.empty((stop - start, *column.shape), dtype))
        return out

    def read_into(handles: Handles, spans: Spans, out: np.ndarray) -> None:
        if chunks is None:
            fill_from(file(handles), offset, out, spans)
            return
        if not single and (places := chunks.bytes_of_rows(handles, spans)):
            fill_from(file(handles), 0, out.reshape(-1).view(np.uint8), places)
            return
        for start, stop in spans:
            target, out = out[: stop - start], out[stop - start :]
            corner = [start] * (not single) + [0] * len(column.shape)
            chunks.read(handles, file(handles), corner, target.reshape(*[-1] * (not single), *column.shape))

    def read_box(handles: Handles, row: int, box: Box) -> np.ndarray:
        assert chunks
        spans = [*[slice(row, row + 1)] * (not single), *(slice(0, each) for each in column.shape[: -len(box)]), *box]
        out = np.empty([each.stop - each.start for each in spans], dtype)
        chunks.read(handles, file(handles), [each.start for each in spans], out)
        return out if single else out[0]

    if chunks:
        return replace(column, read=read, read_into=read_into, read_box=read_box)
    return column if offset is None else replace(column, read=read, read_into=read_into)


class _Chunks:
    def __init__(self, dataset: h5py.Dataset, index: ChunkIndex, filters: tuple[int, ...], reopen: Reopen) -> None:
        self._shape, self._dtype, self._filters, self._reopen = dataset.chunks, dataset.dtype, filters, reopen
        self._holds_plain_rows = not filters and dataset.chunks[1:] == dataset.shape[1:]
        self._index, self._bytes = index, math.prod(self._shape) * self._dtype.itemsize

    @classmethod
    def of(cls, dataset: h5py.Dataset, index: ChunkIndex | None, reopen: Reopen) -> "_Chunks | None":
        if not index or math.prod(dataset.chunks) * dataset.dtype.itemsize < _SMALLEST:
            return None
        properties = dataset.id.get_create_plist()
        filters = tuple(properties.get_filter(number)[0] for number in range(properties.get_nfilters()))
        return cls(dataset, index, filters, reopen) if filters in _PIPELINES else None

    def bytes_of_rows(self, handles: Handles, spans: Spans) -> Spans | None:
        """Where some rows are in the file, if each lies there in one piece and as it is."""
        if not self._holds_plain_rows:
            return None
        offsets, rows, found = self._index.places(handles).reshape(-1, 3)[:, 0], self._shape[0], []
        row_bytes = self._bytes // rows
        for start, stop in spans:
            for first in range(start - start % rows, stop, rows):
                if not (offset := offsets.item(first // rows)):
                    return None
                found.append((offset + max(start - first, 0) * row_bytes, offset + min(stop - first, rows) * row_bytes))
        return found

    def read(self, handles: Handles, file: OpenFile, corner: Sequence[int], out: np.ndarray) -> None:
        offsets = self._index.within(handles, corner, out.shape)[..., 0]
        is_tiled = offsets.size > len(offsets) and offsets.size * self._bytes <= min(4 * out.nbytes, _STAGED)
        if is_tiled and not self._filters and offsets.all():
            self._at_once(file, offsets, corner, out)
        else:
            self._one_by_one(handles, file, corner, out)

    def _at_once(self, file: OpenFile, offsets: np.ndarray, corner: Sequence[int], out: np.ndarray) -> None:
        """Read whole chunks, and take the box's lines from them. With so few calls, threads seldom wait for the GIL."""
        runs = np.split(offsets.ravel(), np.flatnonzero(np.diff(offsets.ravel()) != self._bytes) + 1)
        spans = [(int(run[0]), int(run[-1]) + self._bytes) for run in runs]
        staged = fill_from(file, 0, np.empty(offsets.size * self._bytes, np.uint8), spans)
        lines = staged.view(self._dtype).reshape(-1, self._shape[-1])
        *firsts, first = np.mod(corner, self._shape)
        axes = zip(firsts, out.shape, self._shape, strict=False)  # all but the last
        chunks, insides = zip(*(np.divmod(np.arange(at, at + count), side) for at, count, side in axes), strict=True)
        numbers = np.arange(len(lines)).reshape(*offsets.shape, *self._shape[:-1])
        wanted = lines.take(numbers[(*np.ix_(*chunks), slice(None), *np.ix_(*insides))], axis=0)
        out[...] = wanted.reshape(*out.shape[:-1], -1)[..., first : first + out.shape[-1]]

    def _one_by_one(self, handles: Handles, file: OpenFile, corner: Sequence[int], out: np.ndarray) -> None:
        places = self._index.places(handles)
        for overlap in itertools.product(*map(_overlaps, corner, out.shape, self._shape)):
            number, inside, outside = zip(*overlap, strict=True)
            offset, length, skipped_filters = places[number].tolist()
            target = out[outside]
            if not length or skipped_filters or (self._filters and length == self._bytes):  # unwritten or unfiltered
                box = (slice(at + each.start, at + each.stop) for at, each in zip(corner, outside, strict=True))
                target[...] = self._reopen(handles)[tuple(box)]
            elif self._filters:
                target[...] = self._unpacked(file.read(offset, length))[inside]
            else:
                offset += inside[0].start * (self._bytes // self._shape[0])
                if target.shape[1:] == self._shape[1:] and target.flags.c_contiguous:
                    fill_from(file, offset, target)
                else:
                    slab = fill_from(file, offset, np.empty((len(target), *self._shape[1:]), self._dtype))
                    target[...] = slab[(slice(None), *inside[1:])]

    def _unpacked(self, packed: bytearray) -> np.ndarray:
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


def _overlaps(start: int, length: int, chunk: int) -> list[tuple[int, slice, slice]]:
    """Along one axis: the number of each chunk that a span touches, and their common part in the chunk and the span."""
    found, numbers = [], touched(start, length, chunk)
    for number in range(numbers.start, numbers.stop):
        low, high = max(start, number * chunk), min(start + length, (number + 1) * chunk)
        found.append((number, slice(low - number * chunk, high - number * chunk), slice(low - start, high - start)))
    return found
