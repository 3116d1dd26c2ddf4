"""Reading Parquet in blocks of rows: all of a file, or some spans of it again."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from trainkit.data.files import File, size_of
from trainkit.data.readers.tabular.blocks import Block, Header, Request
from trainkit.data.storage import storage_of
from trainkit.data.storage.interface import Ranges, fetched_ahead
from trainkit.data.stores.columns import Spans

_ROWS = 1 << 15  # in a block; the order of a table that is shuffled by blocks depends on it
_SLICE = 4 << 20  # bytes of a row group that are fetched together


def blocks(file: File, request: Request, spans: Spans | None = None) -> Iterator[Block]:
    """With `spans`, which are in rising order, there is one block for each."""
    source = storage_of(file.path).for_library(file.path)
    with pyarrow.parquet.ParquetFile(source, buffer_size=1 << 16, pre_buffer=False) as parquet:
        header, rows = Header(file.path, parquet.schema_arrow.names, file.partition), parquet.metadata.num_rows
        used = header.used(wanted := header.positions(request))
        names = sorted(set(used.values()))
        reach = _fetcher(file.path, parquet.metadata, names, spans or [(0, rows)])
        batches = _within(parquet, names, spans, reach) if spans else _from_group(parquet, names, 0, reach)
        for row, batch in batches:
            cells = header.cells(
                wanted, len(batch), {index: _without_view(batch[name]) for index, name in used.items()}
            )
            yield Block(cells, np.arange(row, row + len(batch)), size_of(file.path) * (row + len(batch)) // rows, "row")


def _without_view(array: Any) -> Any:
    """Arrow cannot pick rows of a string view, which Polars writes."""
    return array.cast(pa.large_string()) if pa.types.is_string_view(array.type) else array


def _first_rows(metadata: Any) -> list[int]:
    """Of each row group, and then the number of rows."""
    return [0, *itertools.accumulate(metadata.row_group(index).num_rows for index in range(metadata.num_row_groups))]


def _from_group(
    parquet: Any, names: list[str], group: int, reach: Callable[[int], None], row: int = 0
) -> Iterator[tuple[int, Any]]:
    """The batches from a row group on, each with its first row. `row` is that of the group."""
    reach(row + _ROWS)
    for batch in parquet.iter_batches(_ROWS, list(range(group, parquet.metadata.num_row_groups)), names):
        yield row, batch
        row += len(batch)
        reach(row + _ROWS)


def _within(parquet: Any, names: list[str], spans: Spans, reach: Callable[[int], None]) -> Iterator[tuple[int, Any]]:
    """Arrow can start only at a row group, so the rows from there to a span are read and dropped."""
    firsts, batches, end = _first_rows(parquet.metadata), None, 0
    for start, stop in spans:
        group = bisect.bisect_right(firsts, start) - 1
        if batches is None or firsts[group] > end:
            batches, end = _from_group(parquet, names, group, reach, firsts[group]), firsts[group]
            held: list[Any] = []  # the latest batches, which stop at `end`
        while end < stop:
            row, batch = next(batches)
            held, end = [*held, batch] if row > start else [batch], row + len(batch)
        table = pa.Table.from_batches(held)
        table = table.slice(len(table) - (end - start))
        yield start, table.slice(0, stop - start).combine_chunks().to_batches()[0]
        held = table.slice(stop - start).to_batches()


def _fetcher(path: str, metadata: Any, names: list[str], spans: Spans) -> Callable[[int], None]:
    """A function that is told up to which row will be read next, and fetches those bytes and some more."""
    storage = storage_of(path)
    slices = _slices(metadata, names, spans) if storage.lookahead else iter(())
    ends = (end for end, _ in fetched_ahead(slices, lambda each: storage.fetch(path, each[1]), storage.lookahead))
    reached = 0.0

    def reach(row: int) -> None:
        nonlocal reached
        while reached <= row:
            reached = next(ends, math.inf)

    return reach


def _slices(metadata: Any, names: list[str], spans: Spans) -> Iterator[tuple[float, Ranges]]:
    """The bytes that `spans` need of some columns, a slice at a time, each with about the row that ends it."""
    wanted = tuple(f"{name}." for name in names)
    columns = [index for index, column in enumerate(metadata.schema) if f"{column.path}.".startswith(wanted)]
    for number, (first, end) in enumerate(itertools.pairwise(_first_rows(metadata))):
        before = bisect.bisect_left(spans, (end,))
        if not before or (last := spans[before - 1][1]) <= first:
            continue
        chunks = [
            (chunk.dictionary_page_offset or chunk.data_page_offset, chunk.total_compressed_size)
            for chunk in map(metadata.row_group(number).column, columns)
        ]
        count = sum(size for _, size in chunks) // _SLICE + 1
        for index in range(count):
            ranges = [(start + size * index // count, start + size * (index + 1) // count) for start, size in chunks]
            if first + (end - first) * index / count < last:
                yield first + (end - first) * (index + 1) / count, ranges
