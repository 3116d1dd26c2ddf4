"""Samples by number, from rows of files or from one file each."""

import abc
import contextlib
import copy
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np

from trainkit.base.world import share
from trainkit.config.data_schema import DataConfig
from trainkit.data.encoding import Encoding
from trainkit.data.files import Stamp, lookahead_of, to_be_opened, unchanged
from trainkit.data.storage.interface import fetched_ahead
from trainkit.data.stores.columns import (
    GOOD,
    KEPT,
    BadData,
    Handles,
    Part,
    Prepare,
    Rows,
    Runs,
    Skipped,
    Spans,
    fetch_rows,
    is_internal,
    objects,
    or_all,
    places_of,
)
from trainkit.data.stores.fields import Field
from trainkit.data.stores.shapes import field_of
from trainkit.data.stores.store import LONGEST_READ, Store
from trainkit.errors import one_line

if TYPE_CHECKING:
    from trainkit.data.ids.words import Labels

_RUN = 1 << 20  # bytes; short reads are collected up to this, and converted together
_GAP = 64 << 10  # bytes that are cheaper to read than to seek over
_LARGE_ROW = 1 << 20  # bytes; from here on, seeking to each sample costs next to nothing
_DESCRIBED = 32  # files that show what all look like
_REMEMBERED = 2048  # files whose layout is kept, at about 5 kB each; none of them stays open


class PartStore(Store):
    """Reads the columns of parts."""

    paths: list[str]  # by the files' numbers
    group_names: Mapping[str, str] = {}  # by path

    def __init__(self, config: DataConfig, encoding: Encoding, skipped: Skipped) -> None:
        self.config, self.encoding, self.skipped = config, encoding, skipped
        self.fields = {}
        self.columns: Collection[str] = ()  # the fields that the files have, the internal ones too

    @abc.abstractmethod
    def runs(self, samples: np.ndarray) -> Runs:
        """Cut samples, in their order, into rising runs within one part. A part that cannot be read is None."""

    @abc.abstractmethod
    def file_numbers(self, samples: np.ndarray) -> np.ndarray: ...

    def _spans(self, rows: np.ndarray) -> Spans:
        """The reads that fetch the rows of a run."""
        return [(int(rows[0]), int(rows[-1]) + 1)]

    def read(self, samples: np.ndarray, names: Collection[str] | None = None, threads: int = 1) -> Rows:
        out = {name: self.fields[name].empty(len(samples)) for name in (self.fields if names is None else names)}
        good = np.ones(len(samples), bool)

        def fill(index: int) -> None:
            run = share(len(samples), index, threads)
            here = slice(run.start, run.stop)
            self._fill(samples[here], {name: values[here] for name, values in out.items()}, good[here])

        with ThreadPoolExecutor(threads) as pool:
            list((pool.map if threads > 1 else map)(fill, range(threads)))
        return out | {GOOD: good} if self.skipped.allowed else out

    def stored(self, samples: np.ndarray, name: str) -> Iterator[tuple[slice, np.ndarray, "Labels | None"]]:
        """The values of a category as its files have them, flat, and the samples that they are of."""
        for part, rows, here, handles in self._opened(samples, [name]):
            if part is None:
                continue
            for column in part.columns[name]:
                with unchanged(part.stamps), contextlib.suppress(OSError):  # `read` will explain
                    raw = column.take(handles, rows, self._spans(rows))
                    flat = np.concatenate(raw).astype(column.dtype) if column.kind == "ragged" else raw.reshape(-1)
                    yield here, column.ids(flat), column.labels

    def unscaled(self, names: Collection[str]) -> "PartStore":
        """The same samples, with some fields as `standardize` sees them."""
        view, statistics = copy.copy(self), self.encoding.statistics
        view.fields = {name: field.unscaled() if name in names else field for name, field in self.fields.items()}
        view.encoding = dataclasses.replace(
            self.encoding, statistics={name: each for name, each in statistics.items() if name not in names}
        )
        return view

    def groups(self, samples: np.ndarray, setting: str) -> np.ndarray:
        return self.named_groups(samples, setting)[1] if setting in self.config.fields else self.file_numbers(samples)

    def named_groups(self, samples: np.ndarray, setting: str) -> tuple[Any, np.ndarray]:
        from trainkit.data.ids import words
        from trainkit.data.sampling.groups import numbered

        if setting in self.config.fields:
            return numbered(self.stored(samples, setting), len(samples), setting, self.encoding.rules.merges_spellings)
        names, places = words.distinct(objects([self.group_names[path] for path in self.paths]))
        return names, places[self.file_numbers(samples)]

    def kept(self, samples: np.ndarray) -> Iterator[dict[str, Any]]:
        from trainkit.data.stores.kept import cells_of

        names = [name for name in self.config.fields if name.startswith(KEPT)]
        for part, rows, _, handles in self._opened(samples, names):
            assert part, "predict skips no file"
            with unchanged(part.stamps):
                try:
                    spans = self._spans(rows)
                    cells = [cells_of(part.columns[name][0], handles, rows, spans, name) for name in names]
                except OSError as error:
                    raise unreadable(part, "a column of predict.keep", error) from None
            yield {name.removeprefix(KEPT): array for name, array in zip(names, cells, strict=True)}

    def shapes(self, samples: np.ndarray, name: str) -> np.ndarray:
        field = self.fields[name]
        if field.kind == "ragged" or self.skipped.allowed:
            return super().shapes(samples, name)
        # A file tells the shape of its arrays, so no process reads another's.
        return np.concatenate(
            [np.tile(field.shape_in(part), (len(rows), 1)) for part, rows in self.runs(samples) if part]
        )

    def names(self, samples: np.ndarray) -> list[str]:
        """What to call the result of each sample."""
        return list(map(str, samples.tolist()))

    def file_starts(self) -> np.ndarray:
        """Each file's first sample."""
        return np.arange(self.samples)

    def gaps(self) -> np.ndarray:
        """The samples that come after a line or a file that is left out."""
        return np.empty(0, np.int64)

    def fetch(self, samples: np.ndarray, names: Collection[str] | None = None) -> int:
        return sum(self._fetch_run(self.fields if names is None else names, run) for run in self.runs(samples))

    def _fetch_run(self, names: Collection[str], run: tuple[Part | None, np.ndarray]) -> int:
        part, rows = run
        if not part:
            return 0
        with Handles() as handles:
            return fetch_rows((column for name in names for column in part.columns[name]), handles, self._spans(rows))

    def _opened(
        self, samples: np.ndarray, names: Collection[str]
    ) -> Generator[tuple[Part | None, np.ndarray, slice, Handles], None, None]:
        """Each run with its place among the samples. `names` are the fields that will be read."""
        done, current = 0, None
        runs = fetched_ahead(self.runs(samples), functools.partial(self._fetch_run, names), self.lookahead)
        with Handles() as handles:
            for part, rows in runs:
                if part and part.file != current:
                    current = part.file
                    handles.close()
                yield part, rows, slice(done, done + len(rows)), handles
                done += len(rows)

    def _fill(self, samples: np.ndarray, out: Rows, good: np.ndarray) -> None:
        with contextlib.closing(self._opened(samples, out)) as opened:
            for stamps, runs in itertools.groupby(opened, lambda run: run[0].stamps if run[0] else ()):
                with unchanged(stamps):
                    for part, rows, here, handles in runs:
                        if part is None:
                            good[here] = False
                            continue
                        spans = self._spans(rows)
                        for name, values in out.items():
                            self._read_run(part, rows, spans, self.fields[name], handles, values[here], good[here])

    def _read_run(
        self,
        part: Part,
        rows: np.ndarray,
        spans: Spans,
        field: Field,
        handles: Handles,
        out: np.ndarray,
        good: np.ndarray,
    ) -> None:
        columns = part.columns[field.name]
        into = out if field.is_stored_as_it_is(columns) else None
        try:
            raws = [column.take(handles, rows, spans, into) for column in columns]
        except OSError as error:
            if len(spans) > 1:  # find the ones that fail
                for at in (places_of(rows, *span) for span in spans):
                    self._read_run(part, rows[at], self._spans(rows[at]), field, handles, out[at], good[at])
                return
            where = f"rows {rows[0]} to {rows[-1]} of " if part.rows > 1 else ""
            self.skipped.add(unreadable(part, where + field.name, error))
            good[:] = False
            return
        for index, (reason, fix) in field.convert(raws, columns, self.encoding, out).items():
            good[index] = False
            self.skipped.add(BadData(part.file, reason, fix, self.row_number(part, int(rows[index]))))

    def row_number(self, part: Part, row: int) -> int | None:
        return part.first_row + row

    def _describe(self, parts: Sequence[Part]) -> None:
        self.columns = list(parts[0].columns)
        names = itertools.filterfalse(is_internal, self.columns)
        self.fields = {name: field_of(name, parts, self.config, self.encoding) for name in names}

    def _checked(self, load: Callable[[], Part]) -> Part | None:
        try:
            part = load()
            for field in self.fields.values():
                field.check(part)
            return part
        except BadData as bad:
            self.skipped.add(bad)
            return None


def unreadable(part: Part, what: str, error: OSError) -> BadData:
    return BadData(part.file, f"{what} cannot be read ({one_line(error)})", "Replace the file")


class ConcatStore(PartStore):
    """The rows of all parts, one part after another."""

    def __init__(
        self,
        parts: list[Part],
        config: DataConfig,
        encoding: Encoding,
        skipped: Skipped,
        prepare: Prepare | None = None,
    ) -> None:
        super().__init__(config, encoding, skipped)
        self._prepare = prepare
        self._describe(parts)
        self.parts = [part for part in parts if self._checked(lambda: part)]  # noqa: B023 - called at once
        self._firsts = np.cumsum([0, *(part.rows for part in self.parts)])
        seams = (first + seam for part, first in zip(self.parts, self._firsts, strict=False) for seam in part.seams)
        self.starts, self.samples = np.union1d(self._firsts, np.fromiter(seams, np.int64)), int(self._firsts[-1])
        widest = max(self.fields.values(), key=lambda field: field.row_bytes)
        self.chunk_rows = parts[0].columns[widest.name][0].chunk_rows
        self._longest = max(1, LONGEST_READ // self.row_bytes // self.chunk_rows) * self.chunk_rows
        self.can_seek = self.row_bytes >= _LARGE_ROW and self.chunk_rows == 1
        is_new = (after.file != before.file or not after.first_row for before, after in itertools.pairwise(self.parts))
        self._file_of_part = np.cumsum([0, *is_new])
        self._first_parts = np.flatnonzero(np.diff(self._file_of_part, prepend=-1))[: len(self.parts)]
        self.paths = [self.parts[index].file for index in self._first_parts]
        self.lookahead = lookahead_of(self.files())

    def prepare(self, loads: Iterable[np.ndarray]) -> int:
        return self._prepare(map(self.runs, loads)) if self._prepare else super().prepare(loads)

    def file_numbers(self, samples: np.ndarray) -> np.ndarray:
        return self._file_of_part[self._firsts.searchsorted(samples, "right") - 1]

    def files(self) -> Iterator[str]:
        return (stamp.path for part in self.parts for stamp in part.stamps)

    def file_starts(self) -> np.ndarray:
        return self._firsts[self._first_parts]

    def gaps(self) -> np.ndarray:
        gaps = [first + gap for part, first in zip(self.parts, self._firsts, strict=False) for gap in part.gaps]
        numbers = {path: number for number, path in enumerate(self.group_names)}  # of all files that were listed
        after_lost_files = np.diff([numbers[path] for path in self.paths], prepend=-1) > 1
        return np.union1d(self.file_starts()[after_lost_files], np.array(gaps, np.int64))

    def runs(self, samples: np.ndarray) -> Runs:
        least = max(1, _RUN // self.row_bytes)
        for run in np.split(samples, np.flatnonzero(samples[1:] <= samples[:-1]) + 1):
            while len(run):
                index = int(self._firsts.searchsorted(run[0], "right")) - 1
                first, end = self._firsts[index : index + 2].tolist()
                reads = (int(run[:least][-1]) - first) // self._longest + 1
                count = int(run.searchsorted(min(first + reads * self._longest, end)))
                yield self.parts[index], run[:count] - first if first else run[:count]
                run = run[count:]

    def _spans(self, rows: np.ndarray) -> Spans:
        """Where rows are scattered, a read goes on over small gaps. None crosses a multiple of the longest."""
        steps, gap = rows[1:] - rows[:-1], max(_GAP // self.row_bytes, self.chunk_rows)
        before_gaps = (steps > 1).nonzero()[0]
        if len(before_gaps) * gap > 2 * len(rows):
            before_gaps = before_gaps[steps[before_gaps] > gap]
        limits = range(rows.item(0) // self._longest * self._longest, rows.item(-1) + 1, self._longest)
        bounds = np.array(sorted({*(before_gaps + 1).tolist(), *rows.searchsorted(limits).tolist(), len(rows)}))
        return list(zip(rows[bounds[:-1]].tolist(), (rows[bounds[1:] - 1] + 1).tolist(), strict=True))


class FileStore(PartStore):
    """One sample for each file."""

    def __init__(self, files: list[str], config: DataConfig, encoding: Encoding, skipped: Skipped) -> None:
        super().__init__(config, encoding, skipped)
        self.paths, self.samples, self.lookahead = files, len(files), lookahead_of(files)
        self._configs, self._stamps = config.fields, dict[int, Stamp]()
        spread = np.linspace(0, len(files) - 1, _DESCRIBED, dtype=int).tolist()
        candidates = itertools.chain(self._soon(list(dict.fromkeys(spread))), sorted({*range(len(files))} - {*spread}))
        opened = filter(None, map(self._open, candidates))
        if some := list(itertools.islice(opened, _DESCRIBED)):
            self._describe(some)
        self._part = functools.lru_cache(_REMEMBERED)(self._open)

    def _soon(self, samples: Sequence[int]) -> Iterator[int]:
        return to_be_opened(samples, self.paths.__getitem__) if self.lookahead else iter(samples)

    def _open(self, sample: int) -> Part | None:
        from trainkit.data.readers.hdf5 import parts as hdf5

        path = self.paths[sample]
        with unchanged([self._stamps.setdefault(sample, Stamp.of(path))]):
            part = self._checked(lambda: hdf5.open_part(path, self._configs, self.config, self.encoding))
        self._configs = or_all(self._configs, part.columns.keys) if part else self._configs
        return part

    def file_numbers(self, samples: np.ndarray) -> np.ndarray:
        return samples

    def files(self) -> Iterator[str]:
        parts = filter(None, map(self._part, self._soon(range(self.samples))))
        return (stamp.path for part in parts for stamp in part.stamps)

    def runs(self, samples: np.ndarray) -> Runs:
        for sample in self._soon(samples.tolist()):
            yield self._part(sample), np.zeros(1, np.int64)

    def row_number(self, part: Part, row: int) -> int | None:
        return None

    def names(self, samples: np.ndarray) -> list[str]:
        """Each file's path from the folder that holds them all, without its suffix."""
        paths = [os.path.abspath(self.paths[sample]) for sample in samples]
        root = os.path.commonpath(list(map(os.path.dirname, paths)))
        names = [os.path.splitext(os.path.relpath(path, root))[0].replace(os.sep, "_") for path in paths]
        return names if len(set(names)) == len(names) else [f"{index}_{name}" for index, name in enumerate(names)]
