"""What every file format is reduced to: parts, each with some rows of named columns."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from trainkit.config.data_schema import FieldConfig
from trainkit.data.files import Stamp
from trainkit.data.storage.interface import OpenFile
from trainkit.errors import TrainkitError

if TYPE_CHECKING:
    from trainkit.data.ids.words import Labels

# All but the first are read as arrays of objects. Ragged rows are lists, and varying ones have any number of axes.
Kind = Literal["number", "text", "ragged", "varying"]
Rows = dict[str, np.ndarray]
Spans = list[tuple[int, int]]  # the start and stop of runs of consecutive rows
Box = tuple[slice, ...]  # of the last axes of one row
GOOD = "\0good"  # an entry of `Rows` that marks which rows to keep
KEPT = "predict.keep."  # starts the name of a field that holds one of those columns
NO_INTEGER = np.iinfo(np.int64).min  # stands for a missing one, where the file marks those in another way


class BadData(TrainkitError):
    """A sample or file that `data.on_error=skip` may leave out."""

    def __init__(
        self, file: str, reason: str, fix: str = "Repair it", row: int | None = None, unit: str = "row"
    ) -> None:
        self.record = {"file": file, **({} if row is None else {unit: row}), "reason": reason}
        where = file if row is None else f"{file}, {unit} {row}"
        super().__init__(
            f"{where}: {reason}. {fix}, or set data.on_error=skip to leave it out of training and scoring."
        )

    def __reduce__(self) -> Any:
        return TrainkitError, self.args


class Handles(contextlib.ExitStack):
    """Whatever one read opens. Nothing stays open between reads, so there is nothing to leak, lock or fork."""

    def __init__(self) -> None:
        super().__init__()
        self._open: dict[Any, Any] = {}

    def get(self, name: Any, make: Callable[[], Any], close: Callable[[Any], Any] | None = None) -> Any:
        if name not in self._open:
            self._open[name] = make()
            if close:
                self.callback(close, self._open[name])
        return self._open[name]

    def close(self) -> None:
        self._open.clear()
        super().close()


Fetch = Callable[[Handles, Spans, Box], int]  # starts to get some rows, or a box of each, and returns their bytes


@dataclass(frozen=True, slots=True)
class Column:
    read: Callable[[Handles, int, int], np.ndarray]  # rows start to stop, as stored
    dtype: np.dtype
    shape: tuple[int, ...] = ()  # of one row; for a ragged column, the longest if known
    kind: Kind = "number"
    labels: Labels | None = None  # what its integers stand for
    is_category: bool = False  # the file itself says so
    is_hashed: bool = False  # already, while it was parsed
    is_floating: bool = False  # its integers were written as floats, or beside empty cells
    stacked: bool = False  # it was made from all of its field's keys
    chunk_rows: int = 1
    absent: Callable[[np.ndarray], np.ndarray] | None = None  # which values stand for "none", as NaN always does
    read_into: Callable[[Handles, Spans, np.ndarray], object] | None = None  # without a copy
    read_rows: Callable[[np.ndarray], np.ndarray] | None = None  # in place of `read`, where spans would cost more
    read_box: Callable[[Handles, int, Box], np.ndarray] | None = None
    fetch: Fetch | None = None  # only where reading would wait for a network
    read_arrow: Callable[[], Any] | None = None  # all rows of a table's kept column, with the file's own type
    as_arrow: Callable[[np.ndarray, np.ndarray], Any] | None = None  # typed cells for predict.keep

    def mapped(self, function: Callable[[np.ndarray], np.ndarray]) -> Column:
        """The column with a function applied to all values that are read."""

        def through(read: Any) -> Any:
            return read and (lambda *where: function(read(*where)))

        dtype = function(np.zeros(1, self.dtype)).dtype
        return replace(self, read=through(self.read), read_box=through(self.read_box), read_into=None, dtype=dtype)

    def ids(self, raw: np.ndarray) -> np.ndarray:
        """Values as a category takes them: a missing one is the empty id, whatever its file marks it with."""
        if self.labels or not self.absent or not (absent := self.absent(raw)).any():
            return raw
        return (
            np.where(absent, np.nan, raw)
            if raw.dtype.kind == "f"
            else np.where(absent, "", raw.astype(str)).astype(object)
        )

    def take(self, handles: Handles, rows: np.ndarray, spans: Spans, out: np.ndarray | None = None) -> np.ndarray:
        """Rows in rising order, by reading `spans`. Where it saves a copy, `out` is filled and returned."""
        if self.read_rows:
            return self.read_rows(rows)
        if self.read_into and sum(stop - start for start, stop in spans) == len(rows):
            out = np.empty((len(rows), *self.shape), self.dtype) if out is None else out
            self.read_into(handles, spans, out)
            return out
        pieces = []
        for start, stop in spans:
            piece, wanted = self.read(handles, start, stop), rows[places_of(rows, start, stop)]
            pieces.append(piece if len(piece) == len(wanted) else piece.take(wanted - start, axis=0))
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def fetch_rows(columns: Iterable[Column], handles: Handles, spans: Spans, box: Box = ()) -> int:
    """`Column.fetch` for several. What fails here is left for the read to explain."""
    with contextlib.suppress(OSError, RuntimeError, BadData):
        return sum(column.fetch(handles, spans, box) for column in columns if column.fetch)
    return 0


class Period(NamedTuple):
    """The times of a part's rows, in seconds."""

    first: float
    last: float
    step: float  # the usual one between two rows, or 0 if there is none
    breaks: Sequence[int] = ()  # rows that follow the one before by another step


@dataclass(frozen=True, slots=True)
class Part:
    file: str
    rows: int
    columns: dict[str, list[Column]]  # by field
    first_row: int = 0  # in its file
    stamps: tuple[Stamp, ...] = ()  # of the files that reading it opens
    seams: Sequence[int] = ()  # further rows at which a block of the shuffled order starts
    gaps: Sequence[int] = ()  # rows before which a line of the file was left out
    period: Period | None = None


Runs = Iterator[tuple[Part | None, np.ndarray]]  # rising rows of one part after another
Prepare = Callable[[Iterable[Runs]], int]  # as `Store.prepare`


@dataclass
class Skipped:
    """Decides what becomes of bad data, and remembers what was left out."""

    allowed: bool
    records: dict[str, dict[str, Any]] = field(default_factory=dict)

    def add(self, bad: BadData) -> None:
        if not self.allowed:
            raise bad
        self.records[str(bad.record)] = bad.record


def places_of(rows: np.ndarray, start: int, stop: int) -> slice:
    """Where the rows of a span are among rows in rising order."""
    return slice(*rows.searchsorted((start, stop)).tolist())


def fill_from(file: OpenFile, offset: int, out: np.ndarray, spans: Spans | None = None) -> np.ndarray:
    """Read a file's bytes into `out`: all from `offset` on, or some spans of the rows that start there."""
    memory, row_bytes, done = out.reshape(-1).view(np.uint8).data, out[:1].nbytes, 0
    for start, stop in spans or [(0, len(out))]:
        shift, end = offset + start * row_bytes - done, done + (stop - start) * row_bytes
        while done < end:
            if not (count := file.read_into(memory[done:end], shift + done)):
                raise OSError("the file is truncated")
            done += count
    return out


def objects(items: Sequence[Any]) -> np.ndarray:
    return np.fromiter(items, object, len(items))


def is_internal(name: str) -> bool:
    """Whether this field is read only for a setting, such as data.balance, after which it is then named."""
    return name in ("data.val.by", "data.test.by", "data.window.by", "data.balance") or name.startswith(KEPT)


def key_of(field: str) -> str:
    return field if is_internal(field) else f"data.fields.{field}"


def or_all(fields: Mapping[str, FieldConfig], names: Callable[[], Iterable[str]]) -> dict[str, FieldConfig]:
    """The configured fields, or a field for every column if there are none."""
    return (dict.fromkeys(names(), FieldConfig()) if all(map(is_internal, fields)) else {}) | dict(fields)


def within(array: Any, box: Iterable[slice]) -> np.ndarray:
    """Index the last axes with a box."""
    return array[(..., *box)]


def count_of(rows: Rows) -> int:
    return len(next(iter(rows.values())))
