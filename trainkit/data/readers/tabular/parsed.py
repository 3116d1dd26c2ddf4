"""A table after parsing: one file of plain arrays, and an index that says where each column of each block is."""

import functools
import json
import os
import weakref
from typing import Any, BinaryIO, NotRequired, TypedDict

import numpy as np
import pyarrow as pa
import xxhash

from trainkit.data.ids import words
from trainkit.data.storage.disk import DiskFile
from trainkit.data.stores.columns import Column, Handles, Kind, Part, Spans, fill_from, objects

_SUMMED = 8 << 20  # bytes at once
Place = tuple[int, int]  # the start and length of some bytes of the file


class Extent(TypedDict):
    """Where one field of one part lies in the parsed file."""

    kind: Kind
    dtype: str
    shape: list[int]
    floating: bool
    bytes: int
    was_text: NotRequired[bool | None]  # `FieldReader.is_text` before this part
    start: NotRequired[int]  # of its values, in bytes
    bounds: NotRequired[int]  # of the places at which its lists start
    labels: NotRequired[str]
    hashed: NotRequired[bool]


class PartEntry(TypedDict):
    file: str
    file_number: int
    rows: int
    first_row: int
    seams: list[int]
    gaps: list[int]
    bad: list[int]  # the places in its block of the rows that were left out
    fields: dict[str, Extent]
    kept: dict[str, Place]  # the columns of predict.keep


class Index(TypedDict):
    source: str  # a digest of what was parsed
    bytes: int  # of all parts' values
    is_whole: bool  # otherwise there was no room for the values, and the file has only the words
    parts: list[PartEntry]
    labels: dict[str, tuple[int, Place]]  # the length of each list of words, and where it is
    warnings: list[str]
    skipped: list[dict[str, Any]]


class Parsed:
    """A file of parsed columns. It ends with their index, the index's place, and a checksum of all before it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.size = file, os.fstat(file.fileno()).st_size
        self._bytes = DiskFile(file.fileno())
        weakref.finalize(self, file.close)

    def append(self, values: np.ndarray) -> int:
        self.write(start := self.size, values)
        self.size += values.nbytes
        return start

    def clear(self) -> None:
        self._file.truncate(0)
        self.size = 0

    def write(self, start: int, values: np.ndarray) -> None:
        rest = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
        while len(rest):
            count = os.pwrite(self._file.fileno(), rest, start)
            rest, start = rest[count:], start + count

    def read(self, start: int, dtype: Any, count: int) -> np.ndarray:
        return fill_from(self._bytes, start, np.empty(count, dtype))

    def append_arrow(self, array: Any) -> Place:
        """Store an Arrow array of any type, which is then read only as a whole."""
        batch, sink = pa.record_batch([array], ["values"]), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as stream:
            stream.write_batch(batch)
        data = np.frombuffer(sink.getvalue(), np.uint8)
        return self.append(data), len(data)

    def read_arrow(self, start: int, length: int) -> Any:
        return pa.ipc.open_stream(pa.py_buffer(self.read(start, np.uint8, length))).read_next_batch()[0]

    def finish(self, index: Index) -> None:
        start = self.append(np.frombuffer(json.dumps(index).encode(), np.uint8))
        self.append(np.array([start], np.uint64))
        self.append(np.array([self._checksum(self.size)], np.uint64))

    def index(self, source: str) -> Index | None:
        """Read the index. Returns None if the file is damaged, or was parsed from something else."""
        try:
            start, checksum = self.read(self.size - 16, np.uint64, 2).tolist()
            index = json.loads(self.read(start, np.uint8, self.size - 16 - start).tobytes())
            return index if index["source"] == source and checksum == self._checksum(self.size - 8) else None
        except (OSError, ValueError, OverflowError, KeyError, TypeError):
            return None

    def _checksum(self, length: int) -> int:
        digest, buffer = xxhash.xxh3_64(), np.empty(min(_SUMMED, length), np.uint8)
        for start in range(0, length, _SUMMED):
            digest.update(fill_from(self._bytes, start, buffer[: length - start]).data)
        return digest.intdigest()

    def labels(self, index: Index) -> dict[str, words.Labels]:
        return {
            name: words.Labels(count, functools.partial(self.read_arrow, *place), is_sorted=True)
            for name, (count, place) in index["labels"].items()
        }

    def parts(self, index: Index, labels: dict[str, words.Labels]) -> list[Part]:
        def part(entry: PartEntry) -> Part:
            columns = {name: [self.column(extent, labels)] for name, extent in entry["fields"].items()}
            columns |= {name: [self._kept_column(place)] for name, place in entry["kept"].items()}
            return Part(entry["file"], entry["rows"], columns, entry["first_row"], (), entry["seams"], entry["gaps"])

        return list(map(part, index["parts"]))

    def _kept_column(self, place: Place) -> Column:
        array = functools.partial(self.read_arrow, *place)
        return Column(lambda _, start, stop: np.asarray(array()[start:stop]), np.dtype(object), read_arrow=array)

    def column(self, extent: Extent, labels: dict[str, words.Labels]) -> Column:
        kind = extent["kind"]
        return Column(
            functools.partial(self._numbers if kind == "number" else self._lists, extent),
            np.dtype(object if kind == "text" else extent["dtype"]),
            tuple(extent["shape"]),
            kind,
            labels.get(extent.get("labels", "")),
            is_hashed=extent.get("hashed", False),
            is_floating=extent["floating"],
            stacked=True,
            read_into=functools.partial(self._numbers_into, extent) if kind == "number" else None,
        )

    def _numbers(self, extent: Extent, handles: Handles, start: int, stop: int) -> np.ndarray:
        out = np.empty((stop - start, *extent["shape"]), extent["dtype"])
        return self._numbers_into(extent, handles, [(start, stop)], out)

    def _numbers_into(self, extent: Extent, _: Handles, spans: Spans, out: np.ndarray) -> np.ndarray:
        return fill_from(self._bytes, extent["start"], out, spans)

    def _lists(self, extent: Extent, _: Handles, start: int, stop: int) -> np.ndarray:
        bounds, dtype = self.read(extent["bounds"] + 8 * start, np.int64, stop + 1 - start), np.dtype(extent["dtype"])
        flat = self.read(extent["start"] + int(bounds[0]) * dtype.itemsize, dtype, int(bounds[-1] - bounds[0]))
        if extent["kind"] == "text":
            return words.from_arrays(bounds - bounds[0], flat).to_numpy(zero_copy_only=False)
        return objects(np.split(flat, bounds[1:-1] - bounds[0]))
