"""The columns of `predict.keep`. They stay Arrow arrays, so that their types and missing values come through."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from trainkit.data.ids.words import Labels, Words
from trainkit.data.stores.columns import KEPT, Column, Handles, Spans
from trainkit.errors import TrainkitError


class Categories(Labels):
    """The labels of a categorical whose values have a type of their own, and may be missing."""

    def __init__(self, words: Words, values: Any) -> None:
        super().__init__(len(words), lambda: words)
        self._values = values

    def cells(self, codes: np.ndarray) -> Any:
        places = self.places(codes)
        return self._values.take(pa.array(places.astype(np.int64), mask=places == self.count))


def cells_of(column: Column, handles: Handles, rows: np.ndarray, spans: Spans, name: str) -> Any:
    if column.read_arrow:
        return column.read_arrow().take(rows)
    values = column.take(handles, rows, spans).reshape(-1)
    if column.kind == "ragged" or len(values) != len(rows):
        key = name.removeprefix(KEPT)
        raise TrainkitError(f"predict.keep: {key} has several values for each sample. Name keys with a single one.")
    if isinstance(column.labels, Categories):
        return column.labels.cells(values)
    if column.labels:
        return column.labels.with_empty().take(column.labels.places(values))
    values = values.astype(values.dtype.newbyteorder("="))
    absent = column.absent(values) if column.absent else np.zeros(len(values), bool)
    if column.as_arrow:
        return column.as_arrow(values, absent | (values != values))
    if values.dtype.kind == "f":
        return pa.array(np.where(absent, np.nan, values))
    return pa.array(values, mask=absent)


class KeptRows:
    """Hands out the rows of consecutive tables, in any amounts."""

    def __init__(self, tables: Iterator[dict[str, Any]]) -> None:
        self._tables = map(pa.table, tables)
        self._rest = pa.table({})

    def take(self, count: int) -> dict[str, Any]:
        pieces = []
        while count:
            self._rest = self._rest if len(self._rest) else next(self._tables)
            pieces.append(self._rest[:count])
            self._rest, count = self._rest[count:], count - len(pieces[-1])
        try:
            taken = pa.concat_tables(pieces, promote_options="permissive")
        except pa.ArrowException:  # numbers beside text, which only text can hold
            taken = pa.concat_tables(
                each.cast(pa.schema(dict.fromkeys(each.column_names, pa.large_string()))) for each in pieces
            )
        # Copied, since a slice would be sent to other processes with the whole of its array.
        return {name: pa.concat_arrays(taken[name].chunks) for name in taken.column_names}
