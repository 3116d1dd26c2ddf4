"""Samples by number, from rows of files or from one file each."""

import abc
import contextlib
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from trainkit.base.world import share
from trainkit.config.schema import DataConfig, FieldConfig
from trainkit.data.columns import HDF5_SUFFIXES, TABLE_SUFFIXES, BadData, Handles, Part, Skipped, is_hdf5, suffix
from trainkit.data.fields import Field, describe
from trainkit.data.vocabularies import Encoding
from trainkit.errors import TrainkitError, listing, one_line

log = logging.getLogger(__name__)
Rows = dict[str, np.ndarray]
GOOD = "\0good"  # a column that marks which rows to keep
_SPAN = 16 << 20  # bytes in one read
_GAP = 64 << 10  # bytes that are cheaper to read than to seek over


class Store(abc.ABC):
    samples: int
    fields: dict[str, Field]
    chunk_rows = 1

    def __init__(self, configs: Mapping[str, FieldConfig], encoding: Encoding, skipped: Skipped) -> None:
        self.configs, self.encoding, self.skipped = configs, encoding, skipped

    @abc.abstractmethod
    def _runs(self, samples: np.ndarray, names: Collection[str]) -> Iterator[tuple[Part | None, np.ndarray]]:
        """Cut samples, in their order, into rising runs within one part. A part that cannot be read is None."""

    @property
    def row_bytes(self) -> int:
        return max(1, sum(field.row_bytes for field in self.fields.values()))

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

    def _fill(self, samples: np.ndarray, out: Rows, good: np.ndarray) -> None:
        done, current = 0, None
        with Handles() as handles:
            for part, rows in self._runs(samples, out.keys()):
                here, done = slice(done, done + len(rows)), done + len(rows)
                if part is None:
                    good[here] = False
                    continue
                if part.file != current:
                    current = part.file
                    handles.close()
                for name, values in out.items():
                    self._read_run(part, rows, self.fields[name], handles, values[here], good[here])

    def _read_run(
        self, part: Part, rows: np.ndarray, field: Field, handles: Handles, out: np.ndarray, good: np.ndarray
    ) -> None:
        start, stop = int(rows[0]), int(rows[-1]) + 1
        columns = part.columns[field.name]
        try:
            raws = [column.read(handles, start, stop) for column in columns]
        except OSError as error:
            where = f"rows {start} to {stop - 1} of " if part.rows > 1 else ""
            self.skipped.add(
                BadData(part.file, f"{where}{field.name} cannot be read ({one_line(error)})", "Replace the file")
            )
            good[:] = False
            return
        if len(rows) < stop - start:
            raws = [raw[rows - start] for raw in raws]
        for index, (reason, fix) in field.convert(raws, columns, self.encoding, out).items():
            good[index] = False
            self.skipped.add(BadData(part.file, reason, fix, self._row_number(part, int(rows[index]))))

    def _row_number(self, part: Part, row: int) -> int | None:
        return part.first_row + row

    def _describe(self, parts: Sequence[Part]) -> None:
        """By what most parts look like, so that an odd first file is the one at fault."""

        def look(part: Part) -> tuple[object, ...]:
            return tuple(
                each.shape if each.kind == "number" else each.kind for group in part.columns.values() for each in group
            )

        usual = Counter(map(look, parts)).most_common(1)[0][0]
        parts = [part for part in parts if look(part) == usual]
        self.fields = {
            name: describe(name, self.configs.get(name, FieldConfig()), parts, name in self.encoding.floats)
            for name in parts[0].columns
        }

    def _checked(self, load: Callable[[], Part]) -> Part | None:
        try:
            part = load()
            for name in self.fields.keys() & part.columns.keys():
                self.fields[name].check(part)
            return part
        except BadData as bad:
            self.skipped.add(bad)
            return None


class RowStore(Store):
    def __init__(
        self, parts: list[Part], configs: Mapping[str, FieldConfig], encoding: Encoding, skipped: Skipped
    ) -> None:
        super().__init__(configs, encoding, skipped)
        self._describe(parts)
        self.parts = [part for part in parts if self._checked(lambda: part)]  # noqa: B023 - called at once
        self.starts = np.cumsum([0, *(part.rows for part in self.parts)])
        self.samples = int(self.starts[-1])
        widest = max(self.fields.values(), key=lambda field: field.row_bytes)
        self.chunk_rows = parts[0].columns[widest.name][0].chunk_rows

    def mapped(self, name: str) -> np.ndarray | None:
        """All of a field, straight from the file cache, if it is stored just as batches want it."""
        field, (column, *others) = self.fields[name], self.parts[0].columns[name]
        needs_work = others or field.is_category or field.config.standardize or column.missing is not None
        if len(self.parts) > 1 or needs_work or not column.is_contiguous or column.dtype != field.dtype:
            return None
        with contextlib.suppress(OSError), Handles() as handles:  # `read` will explain
            values = column.read(handles, 0, self.samples)
            pieces = np.array_split(values.reshape(-1), values.size // 2**17 + 1)
            if values.flags.aligned and all(np.isfinite(piece).all() for piece in pieces):
                return values.reshape(self.samples, *field.shape)
        return None

    def _runs(self, samples: np.ndarray, names: Collection[str]) -> Iterator[tuple[Part | None, np.ndarray]]:
        span = max(1, _SPAN // self.row_bytes // self.chunk_rows) * self.chunk_rows
        gap = max(_GAP // self.row_bytes, self.chunk_rows)
        steps = np.diff(samples)
        for run in np.split(samples, np.flatnonzero((steps < 1) | (steps > gap)) + 1):
            while len(run):
                index = int(np.searchsorted(self.starts, run[0], "right")) - 1
                first = int(self.starts[index])
                stop = min(first + ((int(run[0]) - first) // span + 1) * span, int(self.starts[index + 1]))
                count = int(np.searchsorted(run, stop))
                yield self.parts[index], run[:count] - first
                run = run[count:]


class FileStore(Store):
    def __init__(
        self, files: list[str], configs: Mapping[str, FieldConfig], encoding: Encoding, skipped: Skipped, locking: bool
    ) -> None:
        super().__init__(configs, encoding, skipped)
        self.files = files
        self.locking = locking
        self.samples = len(files)
        self.fields = {}
        opened = filter(None, (self._open(file, configs) for file in files))
        if first := list(itertools.islice(opened, 5)):
            self._describe(first)

    def _open(self, file: str, configs: Mapping[str, FieldConfig]) -> Part | None:
        from trainkit.data.readers import hdf5

        return self._checked(lambda: hdf5.open_part(file, configs, True, self.locking))

    def _runs(self, samples: np.ndarray, names: Collection[str]) -> Iterator[tuple[Part | None, np.ndarray]]:
        configs = {name: self.fields[name].config for name in names}
        for sample in samples:
            yield self._open(self.files[sample], configs), np.zeros(1, np.int64)

    def _row_number(self, part: Part, row: int) -> int | None:
        return None


def open_store(files: list[str], key: str, config: DataConfig, encoding: Encoding, skipped: Skipped) -> Store:
    files, hdf5_files = _data_files(files, key)
    store: Store | None
    if config.layout == "files":
        if not hdf5_files:
            raise TrainkitError(
                f"data.layout=files reads HDF5, but {files[0]} is not. For a table, set data.layout=rows."
            )
        store = FileStore(files, config.fields, encoding, skipped, config.locking)
    else:
        parts = list(_hdf5_parts(files, config, skipped) if hdf5_files else _table_parts(files, config, skipped))
        store = RowStore(parts, config.fields, encoding, skipped) if parts else None
    if store is None or not store.fields:
        cause = next((f" For example, {each['file']}: {each['reason']}." for each in skipped.records.values()), "")
        raise TrainkitError(
            f"{key}: there is no usable sample in {listing(files, 3)}.{cause} Give data with rows in it."
        )
    return store


def _data_files(files: list[str], key: str) -> tuple[list[str], bool]:
    """The files that hold data, and whether they are HDF5. A damaged one is known by its name."""
    try:
        chosen = [file for file in files if suffix(file) in HDF5_SUFFIXES or is_hdf5(file)]
    except OSError as error:
        raise TrainkitError(f"{key}: cannot read {error.filename} ({error.strerror}). Repair or remove it.") from None
    is_binary = bool(chosen)
    if not chosen:
        tables = [file for file in files if suffix(file) in TABLE_SUFFIXES]
        chosen = [file for file in tables if suffix(file) != ".txt"] or tables or files
    if others := sorted(set(files) - set(chosen)):
        log.warning(
            f"{key}: not reading {listing(others, 5)}, which are not {'HDF5' if is_binary else 'tables'} like the rest."
        )
    return chosen, is_binary


def _hdf5_parts(files: list[str], config: DataConfig, skipped: Skipped) -> Iterator[Part]:
    from trainkit.data.readers import hdf5

    fields = config.fields
    for file in files:
        try:
            part = hdf5.open_part(file, fields, False, config.locking)
        except BadData as bad:
            skipped.add(bad)
            continue
        fields = fields or dict.fromkeys(part.columns, FieldConfig())
        if part.rows:
            yield part


def _table_parts(files: list[str], config: DataConfig, skipped: Skipped) -> Iterator[Part]:
    from trainkit.data.readers.parse_cache import ParseCache

    cache = ParseCache(config.fields, config.csv, skipped)
    for file in files:
        for part in cache.parts(file):
            cache.fields = cache.fields or dict.fromkeys(part.columns, FieldConfig())
            yield part
