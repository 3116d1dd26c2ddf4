"""What every table is read as: blocks of rows, with the Arrow arrays that each field asks for."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from trainkit import limits
from trainkit.config.data_schema import CsvConfig, FieldConfig
from trainkit.config.kinds import Key
from trainkit.data.readers.tabular.cells import DecimalMark
from trainkit.data.stores.columns import Skipped, key_of, or_all
from trainkit.data.versions import Rules
from trainkit.errors import TrainkitError, suggest

TOO_WIDE = "Store so wide a table as one array in HDF5, or as a column of lists in Parquet."


@dataclass(frozen=True)
class Request:
    """What to read of a table, and where to report on it."""

    fields: Mapping[str, FieldConfig]  # all columns, if there are none
    csv: CsvConfig
    skipped: Skipped
    warn: Callable[[str], None]
    every_row: bool = False  # a row of empty cells is a sample too, since results are matched to rows by order
    optional: tuple[str, ...] = ()  # fields that are left out if the file lacks them
    rules: Rules = Rules()  # noqa: RUF009 - it is frozen
    only: Collection[str] | None = None  # the fields to read, if not all

    def refuse(self, message: str) -> None:
        """Raise, or only warn for weights that were trained on such a file."""
        if self.rules.refuses:
            raise TrainkitError(message)
        self.warn(message)


@dataclass(frozen=True)
class Block:
    cells: dict[str, list[tuple[str, Any]]]  # by field: each column's name and Arrow array
    lines: np.ndarray  # where each row is in the file
    position: int  # bytes of the file that have been read
    unit: str = "line"
    decimal: DecimalMark | None = None  # of a CSV, whose cells may have spaces around them too
    seams: Sequence[int] = ()  # lines at which further blocks of the text began
    dropped: Sequence[int] = ()  # lines that hold a row, but give no sample


def normal(name: object) -> str:
    return re.sub(r"[\s_\-]+", "", str(name)).casefold()


class Header:
    """Finds columns by their place or name. Letter case and spaces in a name don't matter."""

    def __init__(self, path: str, names: Sequence[str], partition: Mapping[str, str | None]) -> None:
        limits.require(len(names), limits.COLUMNS, f"The number of columns in {path}", TOO_WIDE)
        self._path, self.own = path, len(names)
        self._partition = {name: value for name, value in partition.items() if name not in names}
        self.names = [*names, *self._partition]
        self._exact: dict[str, list[int]] = defaultdict(list)
        self._loose: dict[str, list[int]] = defaultdict(list)
        for index, name in enumerate(self.names):
            self._exact[name].append(index)
            self._loose[normal(name)].append(index)

    def positions(self, request: Request) -> dict[str, list[int]]:
        found = {}
        for name, config in or_all(request.fields, lambda: filter(None, self.names)).items():
            keys = config.keys(name)
            if request.only is not None and name not in request.only:
                continue
            if name not in request.optional or all(map(self._matches, keys)):
                found[name] = [self._position(key, name) for key in keys]
        return found

    def cells(
        self, wanted: Mapping[str, list[int]], rows: int, columns: Mapping[int, Any]
    ) -> dict[str, list[tuple[str, Any]]]:
        """The cells of the wanted columns.

        Those that are not among the file's `columns` come from its folders' names.
        """

        def array(index: int) -> Any:
            if index < self.own:
                return columns[index]
            return pa.repeat(pa.scalar(self._partition[self.names[index]], pa.string()), rows)

        return {name: [(self.names[index], array(index)) for index in group] for name, group in wanted.items()}

    def used(self, wanted: Mapping[str, list[int]]) -> dict[int, str]:
        """The file's own columns among the wanted ones."""
        return {index: self.names[index] for group in wanted.values() for index in group if index < self.own}

    def _matches(self, key: Key) -> list[int]:
        if isinstance(key, int):
            return [key] if 0 <= key < len(self.names) else []
        return self._exact.get(key) or self._loose.get(normal(key), [])

    def _position(self, key: Key, field: str) -> int:
        found, where = self._matches(key), f"{key_of(field)}: {self._path}"
        if not found and isinstance(key, int):
            raise TrainkitError(f"{where} has {len(self.names)} columns, so none at {key}. Count from 0.")
        if not found:
            raise TrainkitError(
                f"{where} has no column {key}. {suggest(key, self.names, 'columns')} "
                "For a file without a header, give positions from 0 as keys."
            )
        if len(found) > 1:
            raise TrainkitError(f"{where} has {len(found)} columns called {key}. Rename all but one.")
        return found[0]
