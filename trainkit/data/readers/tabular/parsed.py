"""A table after parsing: one file of plain arrays, and an index that says where each column of each block is."""

import functools
import json
import os
import weakref
from typing import Any, BinaryIO, NotRequired, TypedDict

import numpy as np
import xxhash

from trainkit.data.ids import words
from trainkit.data.stores.columns import Column, Handles, Kind, Part, Spans, fill_from, objects

_SUMMED = 8 << 20  # bytes at once


class Extent(TypedDict):
    """Where one field of one part lies in the parsed file."""

    kind: Kind
    dtype: str
    shape: list[int]
    floating: bool
    start: NotRequired[int]  # of its values, in bytes
    bounds: NotRequired[int]  # of the places at which its lists start
    labels: NotRequired[str]
    hashed: NotRequired[bool]


class PartEntry(TypedDict):
    file: str
    rows: int
    first_row: int
    seams: list[int]
    gaps: list[int]
    fields: dict[str, Extent]


class Index(TypedDict):
    source: str  # a digest of what was parsed
    parts: list[PartEntry]
    labels: dict[str, dict[str, int]]  # the count of each list of words, and where its offsets and text start
    warnings: list[str]
    skipped: list[dict[str, Any]]


class Parsed:
    """A file of parsed columns. It ends with their index, the index's place, and a checksum of all before it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._end = file, os.fstat(file.fileno()).st_size
        weakref.finalize(self, file.close)

    def append(self, values: np.ndarray) -> int:
        self.write(start := self._end, values)
        self._end += values.nbytes
        return start

    def write(self, start: int, values: np.ndarray) -> None:
        rest = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
        while len(rest):
            count = os.pwrite(self._file.fileno(), rest, start)
            rest, start = rest[count:], start + count

    def read(self, start: int, dtype: Any, count: int) -> np.ndarray:
        return fill_from(self._file.fileno(), start, np.empty(count, dtype))

    def finish(self, index: Index) -> None:
        start = self.append(np.frombuffer(json.dumps(index).encode(), np.uint8))
        self.append(np.array([start], np.uint64))
        self.append(np.array([self._checksum(self._end)], np.uint64))

    def index(self, source: str) -> Index | None:
        """Read the index. Returns None if the file is damaged, or was parsed from something else."""
        try:
            start, checksum = self.read(self._end - 16, np.uint64, 2).tolist()
            index = json.loads(self.read(start, np.uint8, self._end - 16 - start).tobytes())
            return index if index["source"] == source and checksum == self._checksum(self._end - 8) else None
        except (OSError, ValueError, OverflowError, KeyError, TypeError):
            return None

    def _checksum(self, length: int) -> int:
        digest, buffer = xxhash.xxh3_64(), np.empty(min(_SUMMED, length), np.uint8)
        for start in range(0, length, _SUMMED):
            digest.update(fill_from(self._file.fileno(), start, buffer[: length - start]).data)
        return digest.intdigest()

    def parts(self, index: Index) -> list[Part]:
        labels = {
            name: words.Labels(each["count"], functools.partial(self._words, **each), is_sorted=True)
            for name, each in index["labels"].items()
        }

        def part(entry: PartEntry) -> Part:
            columns = {name: [self._column(extent, labels)] for name, extent in entry["fields"].items()}
            return Part(entry["file"], entry["rows"], columns, entry["first_row"], (), entry["seams"], entry["gaps"])

        return list(map(part, index["parts"]))

    def _words(self, count: int, offsets: int, text: int) -> words.Words:
        bounds = self.read(offsets, np.int64, count + 1)
        return words.from_arrays(bounds, self.read(text, np.uint8, int(bounds[-1])))

    def _column(self, extent: Extent, labels: dict[str, words.Labels]) -> Column:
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
        return fill_from(self._file.fileno(), extent["start"], out, spans)

    def _lists(self, extent: Extent, _: Handles, start: int, stop: int) -> np.ndarray:
        bounds, dtype = self.read(extent["bounds"] + 8 * start, np.int64, stop + 1 - start), np.dtype(extent["dtype"])
        flat = self.read(extent["start"] + int(bounds[0]) * dtype.itemsize, dtype, int(bounds[-1] - bounds[0]))
        if extent["kind"] == "text":
            return words.from_arrays(bounds - bounds[0], flat).to_numpy(zero_copy_only=False)
        return objects(np.split(flat, bounds[1:-1] - bounds[0]))
