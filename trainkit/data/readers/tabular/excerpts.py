"""Parquet in a bucket that is larger than the cache. Its rows are parsed again, into excerpts, when they are needed.

The first parse left an index, which has every part's types and ids. A read takes its rows from an excerpt that has
them, and otherwise makes one. Fetching and preparing only say what else it should have, so they change no value.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import tempfile
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainkit.base.files import explaining
from trainkit.config.data_schema import FieldConfig
from trainkit.data.files import File, Stamp, to_be_opened, unchanged
from trainkit.data.ids.vocabularies import Vocabulary
from trainkit.data.readers.tabular import formats
from trainkit.data.readers.tabular.blocks import Block, Request
from trainkit.data.readers.tabular.parsed import Extent, Index, Parsed, Place
from trainkit.data.readers.tabular.parser import store_values
from trainkit.data.readers.tabular.values import FieldReader, is_number
from trainkit.data.storage.cache import NO_ROOM
from trainkit.data.stores.columns import Column, Handles, Part, Runs, Skipped, Spans

_MOST_SHORT = 16  # excerpts, each of which is an open file
_GAP = 64  # rows that are cheaper to read than to seek over


@dataclasses.dataclass
class _Excerpt:
    """Some fields of some parts, by each part's number."""

    parsed: Parsed
    masks: Mapping[int, bytes]  # a bit for each row that it has; a part without a mask is whole
    extents: dict[tuple[int, str], Extent] = dataclasses.field(default_factory=dict)
    kept: dict[tuple[int, str], Place] = dataclasses.field(default_factory=dict)

    def places(self, number: int, name: str, rows: np.ndarray) -> np.ndarray | None:
        """Where it has some rows of a field, if it has them all."""
        if (number, name) not in self.extents and (number, name) not in self.kept:
            return None
        if number not in self.masks:
            return rows
        mask = _unpacked(self.masks[number])
        return np.flatnonzero(mask).searchsorted(rows) if mask[rows].all() else None


class Excerpts:
    """One long excerpt has the next stretch of a shuffled epoch. Short ones have whole parts, for all other reads."""

    def __init__(
        self, outline: Parsed, index: Index, files: Sequence[File], request: Request, folder: Path, room: int
    ) -> None:
        """`outline` holds the index and the ids. The excerpts are nameless files of `room` bytes in all."""
        self._entries, self._labels, self._folder = index["parts"], outline.labels(index), folder
        self._files, self._stamps = files, [Stamp.of(file.path) for file in files]
        self._request = dataclasses.replace(request, skipped=Skipped(True), optional=())
        self._short_room, self._long_room = room // 7, room - room // 7
        self.passes = -(-index["bytes"] // self._long_room)  # over the files, in a shuffled epoch
        self._lock, self._long, self._short = threading.Lock(), list[_Excerpt](), collections.deque[_Excerpt]()
        self._fetched: dict[int, set[str]] = {}  # the fields of each part that will soon be read, the oldest first
        self._vocabulary = functools.cache(lambda owner: Vocabulary(self._labels[owner].load()))
        self.parts = list(itertools.starmap(self._part, enumerate(outline.parts(index, self._labels))))
        self._numbers = {id(part): number for number, part in enumerate(self.parts)}

    def _part(self, number: int, part: Part) -> Part:
        def column(name: str, outline: Column) -> Column:
            outline = dataclasses.replace(outline, fetch=functools.partial(self._fetch, number, name), read_into=None)
            if outline.read_arrow:
                return dataclasses.replace(outline, read_arrow=functools.partial(self._kept, number, name))
            return dataclasses.replace(outline, read_rows=functools.partial(self._rows, number, name))

        columns = {name: [column(name, outline)] for name, (outline,) in part.columns.items()}
        return dataclasses.replace(part, columns=columns, stamps=(self._stamps[self._entries[number]["file_number"]],))

    def prepare(self, loads: Iterable[Runs]) -> int:
        """As `Store.prepare`, with each load as its runs. One pass over the files then serves them all."""
        masks: dict[int, bytes] = {}
        count, room = 0, float(self._long_room)
        for load in loads:
            runs = [(self._numbers[id(part)], rows) for part, rows in load]
            room -= sum(self._bytes(number, self._entries[number]["fields"], len(rows)) for number, rows in runs)
            if room < 0:
                break
            for number, rows in runs:
                mask = _unpacked(masks.get(number, bytes(self._entries[number]["rows"] // 8 + 1)))
                mask[rows] = True
                masks[number] = np.packbits(mask).tobytes()
            count += 1
        with self._lock:
            if [masks] != [excerpt.masks for excerpt in self._long]:
                self._long.clear()
                self._long.append(self._parse({number: self._entries[number]["fields"] for number in masks}, masks))
        return max(count, 1)

    def _bytes(self, number: int, names: Iterable[str], rows: int) -> float:
        """About what so many rows of some fields take."""
        entry = self._entries[number]
        sizes = (
            entry["fields"][name]["bytes"] if name in entry["fields"] else entry["kept"][name][1] for name in names
        )
        return sum(sizes) * rows / entry["rows"]

    def _fetch(self, number: int, name: str, _: Handles, spans: Spans, box: object) -> int:
        self._fetched.setdefault(number, set()).add(name)
        return int(self._bytes(number, [name], sum(stop - start for start, stop in spans)))

    def _rows(self, number: int, name: str, rows: np.ndarray) -> np.ndarray:
        excerpt, places = self._find(number, name, rows)
        runs = np.split(places, np.flatnonzero(np.diff(places) > _GAP) + 1)
        column = excerpt.parsed.column(excerpt.extents[number, name], self._labels)
        return column.take(Handles(), places, [(int(run[0]), int(run[-1]) + 1) for run in runs])

    def _kept(self, number: int, name: str) -> Any:
        excerpt, _ = self._find(number, name, np.zeros(0, np.int64))
        return excerpt.parsed.read_arrow(*excerpt.kept[number, name])

    def _find(self, number: int, name: str, rows: np.ndarray) -> tuple[_Excerpt, np.ndarray]:
        def search() -> tuple[_Excerpt, np.ndarray] | None:
            found = ((excerpt, excerpt.places(number, name, rows)) for excerpt in (*self._long, *self._short))
            return next(((excerpt, places) for excerpt, places in found if places is not None), None)

        self._fetched.get(number, set()).discard(name)
        if found := search():
            return found
        with self._lock:
            return search() or (self._parse_short(number, name), rows)

    def _soon(self, missed: int, name: str) -> Iterator[tuple[int, set[str]]]:
        """The fields of the parts that will be read next. A reading that goes from part to part will go on so."""
        fetched = self._fetched.copy()
        own = {name, *fetched.pop(missed, ())}
        yield missed, own
        yield from fetched.items()
        if any((missed - 1, name) in excerpt.extents for excerpt in self._short):
            yield from ((number, own) for number in range(missed + 1, len(self._entries)) if not fetched.get(number))

    def _parse_short(self, missed: int, name: str) -> _Excerpt:
        """A field of one part, and as much as fits of what will be read next."""
        wanted: dict[int, Collection[str]] = {}
        size = 0.0
        for number, soon in self._soon(missed, name):
            names = [each for each in [*soon] if not any((number, each) in old.extents for old in self._short)]
            more = self._bytes(number, names, self._entries[number]["rows"])
            if wanted and size + more > self._short_room / 2:
                break
            self._fetched.pop(number, None)
            if names:
                wanted[number], size = names, size + more
        room = self._short_room - size
        while self._short and (len(self._short) >= _MOST_SHORT or sum(e.parsed.size for e in self._short) > room):
            self._short.popleft()
        self._short.append(self._parse(wanted, {}))
        return self._short[-1]

    def _parse(self, wanted: Mapping[int, Collection[str]], masks: Mapping[int, bytes]) -> _Excerpt:
        by_file = itertools.groupby(sorted(wanted), lambda number: self._entries[number]["file_number"])
        files = [(self._files[index], self._stamps[index], list(numbers)) for index, numbers in by_file]
        with explaining(self._folder, NO_ROOM):
            excerpt = _Excerpt(Parsed(tempfile.TemporaryFile(dir=self._folder)), masks)  # noqa: SIM115
            for file, stamp, numbers in to_be_opened(files, lambda each: each[0].path):
                names = {name for number in numbers for name in wanted[number]}
                request = dataclasses.replace(self._request, only=names)
                entries = [self._entries[number] for number in numbers]
                spans = [(each["first_row"], each["first_row"] + each["rows"] + len(each["bad"])) for each in entries]
                with unchanged([stamp]), contextlib.closing(formats.blocks(file, request, spans)) as blocks:
                    for number, block in zip(numbers, blocks, strict=True):
                        for name in wanted[number]:
                            self._store(excerpt, number, name, block, request)
        return excerpt

    def _store(self, excerpt: _Excerpt, number: int, name: str, block: Block, request: Request) -> None:
        entry, config, out = self._entries[number], request.fields.get(name, FieldConfig()), excerpt.parsed
        rows = np.delete(np.arange(len(block.lines)), entry["bad"])
        if number in excerpt.masks:
            rows = rows[_unpacked(excerpt.masks[number])[: len(rows)]]
        if name in entry["kept"]:
            excerpt.kept[number, name] = out.append_arrow(block.cells[name][0][1].take(rows))
            return
        # Only text is read as numbers in a way that depends on the rest of its block.
        if config.is_category or all(is_number(array.type) for _, array in block.cells[name]):
            with contextlib.suppress(NotImplementedError):  # Arrow cannot take rows of every type
                cells = [(column, array.take(rows)) for column, array in block.cells[name]]
                block, rows = dataclasses.replace(block, cells={name: cells}, lines=rows), np.arange(len(rows))
        reader, chosen = FieldReader(name, config, request), np.zeros(len(block.lines), bool)
        first = entry["fields"][name]
        reader.is_text, chosen[rows] = first["was_text"], True
        values = reader.read(entry["file"], block, np.ones(len(chosen), bool))
        if isinstance(values.flat, np.ndarray):  # a fill in other rows may have widened the type
            values = dataclasses.replace(values, flat=values.flat.astype(first["dtype"], copy=False))
        excerpt.extents[number, name] = store_values(out, reader, values, chosen, functools.partial(self._encode, out))

    def _encode(self, out: Parsed, extent: Extent, words: Any) -> None:
        encoded = words.dictionary_encode()
        codes = self._vocabulary(extent["labels"]).exact_rows_of(encoded.dictionary).astype(np.int32)
        extent["start"] = out.append(codes[encoded.indices.to_numpy()])


def _unpacked(mask: bytes) -> np.ndarray:
    return np.unpackbits(np.frombuffer(mask, np.uint8)).view(bool)
