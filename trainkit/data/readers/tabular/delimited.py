"""CSV and its relatives. Every line becomes a sample, or is a header, a blank, or named in a message."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from trainkit.data.files import File
from trainkit.data.readers.tabular.blocks import Block, Header, Request
from trainkit.data.readers.tabular.cells import DecimalMark
from trainkit.data.readers.tabular.dialect import sniff
from trainkit.data.readers.tabular.records import Records, whole_records
from trainkit.data.readers.tabular.text import TextFile
from trainkit.data.readers.tabular.totals import rows_of_totals
from trainkit.data.stores.columns import BadData, is_internal
from trainkit.errors import listing


class Delimited:
    def __init__(self, file: File, text: TextFile, start: str, request: Request) -> None:
        self._path, self._text, self._request = file.path, text, request
        named = {name: each for name, each in request.fields.items() if not is_internal(name)}
        keys = [key for name, each in named.items() for key in each.keys(name) if key not in file.partition]
        self._dialect = dialect = sniff(file.path, start, keys, request.csv)
        self._header = Header(file.path, dialect.names, file.partition)
        self._wanted = self._header.positions(request)
        self._used = sorted({0, *self._header.used(self._wanted)})
        categories = {name for name, each in request.fields.items() if each.is_category}
        numeric = {index for name, group in self._wanted.items() if name not in categories for index in group}
        self._decimal = DecimalMark(request.csv.decimal, dialect.separator, dialect.head, numeric)
        self._empty: list[int] = []
        self._numeric = sorted(numeric.intersection(self._used))
        if dialect.title:
            request.warn(dialect.title)
        if dialect.doubt:
            request.refuse(dialect.doubt)

    def blocks(self, texts: Iterator[str]) -> Iterator[Block]:
        batches = whole_records(self._path, texts, self._dialect, self._request.csv.quote, self._request.refuse)
        for records, following in itertools.pairwise(itertools.chain(batches, [None])):
            if records and (block := self._block(records, is_last=following is None)):
                yield block
        if self._empty:
            lines = listing(self._empty, 8)
            self._request.warn(f"{self._path}, line {lines}: all cells are empty, so no sample is made of it.")

    def _block(self, records: Records, is_last: bool) -> Block | None:
        blank, empty = self._without_values(records)
        table, misfits = self._parse(records.written if records.continued else records.text)
        lines = records.first_lines()
        dropped = self._refuse(misfits, lines, {*blank, *empty})
        lines = np.delete(lines, [row.number - 1 for row in misfits])

        is_unread, is_empty = np.isin(lines, [*blank, *self._repeated_headers(records)]), np.isin(lines, empty)
        if self._request.every_row:  # but for those that a spreadsheet leaves at the end
            is_empty[: np.flatnonzero(~is_unread & ~is_empty).max(initial=0) if is_last else None] = False
        kept = ~(is_unread | is_empty)
        left_out = np.setdiff1d(empty, lines[kept]).astype(int).tolist()
        self._empty += left_out
        if not kept.any():
            return None
        table, lines = table if kept.all() else table.filter(kept), lines[kept]
        columns = {index: each.combine_chunks() for index, each in zip(self._used, table.columns, strict=True)}
        if self._request.rules.refuses and (totals := self._totals(records, columns, lines, is_last)):
            dropped += lines[totals].tolist()
            samples = np.delete(np.arange(len(lines)), totals)
            columns, lines = {index: each.take(samples) for index, each in columns.items()}, lines[samples]
        cells = self._header.cells(self._wanted, len(lines), columns)
        return Block(cells, lines, self._text.position, "line", self._decimal, records.seams, dropped + left_out)

    def _parse(self, text: str) -> tuple[Any, list[Any]]:
        """A table of text, and the rows that have another number of cells."""
        dialect, quote, data, misfits = self._dialect, self._request.csv.quote, text.encode(), []
        names, used = [str(index) for index in range(len(dialect.names))], [str(index) for index in self._used]

        def misfit(row: Any) -> str:
            misfits.append(row)
            return "skip"

        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.mark,
                quote_char=quote or False,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=misfit,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(used, pa.large_string()), include_columns=used
            ),
        )
        if dialect.mark != dialect.separator and quote and quote in text:  # a quoted cell may hold the separator
            table = pa.table([pc.replace_substring(e, dialect.mark, dialect.separator) for e in table.columns], used)
        return table, misfits

    def _refuse(self, misfits: list[Any], lines: np.ndarray, harmless: set[int]) -> list[int]:
        bad = {line: row for row in misfits if (line := int(lines[row.number - 1])) not in harmless}
        for line, row in bad.items():
            reason = f"this has {row.actual_columns} cells, but the table has {self._dialect.describe()}"
            fix = "Quote cells that hold the separator, set data.csv.separator"
            self._request.skipped.add(BadData(self._path, reason, fix, line, "line"))
        return list(bad)

    def _without_values(self, records: Records) -> tuple[list[int], list[int]]:
        """The blank lines, and the rows of empty cells. In a table of one column, a blank may be such a row."""
        mark, quote = re.escape(self._dialect.mark), re.escape(self._request.csv.quote or "")
        cell = rf"(?:{quote} *+{quote})?[^\S\n{mark}]*+"
        blank: list[int] = []
        empty: list[int] = []
        last_filled = records.first + records.text.rstrip().count("\n") if len(self._dialect.names) == 1 else 0
        for line, text in records.lines_like(rf"{cell}(?:{mark}{cell})*+"):
            (empty if text.strip() or self._dialect.mark in text or line < last_filled else blank).append(line)
        return blank, empty

    def _repeated_headers(self, records: Records) -> list[int]:
        """Find further copies of the header, as in files that were joined end to end."""
        names, mark, quote = self._dialect.names, self._dialect.mark, self._request.csv.quote or " "
        if not self._dialect.has_header or len(names) < 2 or max(names[:2], key=len) not in records.text:
            return []
        start = re.escape(mark).join(f"{re.escape(quote)}?{re.escape(name)}{re.escape(quote)}?" for name in names[:2])
        found = [
            line
            for line, text in records.lines_like(f"\ufeff?{start}.*")
            if [cell.strip(f"\ufeff {quote}") for cell in text.split(mark)] == names
        ]
        if found:
            self._request.warn(f"{self._path}, line {listing(found, 8)} repeats the header, and is not read.")
        return found

    def _totals(self, records: Records, columns: dict[int, Any], lines: np.ndarray, is_last: bool) -> list[int]:
        last_cells = None
        if is_last:
            line = records.text.rsplit("\n", records.stop - lines[-1] + 1)[lines[-1] - records.stop - 1]
            last_cells = [cell.strip(f" {self._request.csv.quote or ''}") for cell in line.split(self._dialect.mark)]
        found = rows_of_totals(columns[0], [columns[index] for index in self._numeric], last_cells)
        for row in found:
            reason = "this is a row of totals, and no sample"
            self._request.skipped.add(BadData(self._path, reason, "Delete it", int(lines[row]), "line"))
        return found
