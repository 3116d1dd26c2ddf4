"""CSV, JSON Lines and Parquet as one stream of Arrow blocks."""

import itertools
import json
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from trainkit.config.schema import CsvConfig, FieldConfig
from trainkit.data.columns import BadData, Skipped, keys_of
from trainkit.data.readers.dialect import ONE_CHARACTER, Dialect, describe, position, sniff, text_blocks
from trainkit.errors import TrainkitError, one_line

log = logging.getLogger(__name__)
Fields = Mapping[str, FieldConfig]
_LONGEST_RECORD = 64 << 20  # characters


@dataclass(frozen=True)
class Block:
    cells: dict[str, list[tuple[str, Any]]]  # by field: each column's name and Arrow array
    lines: np.ndarray  # where each row is in the file
    unit: str = "line"
    decimal: str | None = "."


def blocks(path: str, fields: Fields, config: CsvConfig, skipped: Skipped) -> Iterator[Block]:
    try:
        with open(path, "rb") as file:
            is_parquet = file.read(4) == b"PAR1"
        if is_parquet:
            yield from _parquet(path, fields)
        elif re.match(r'\s*\{\s*"', start := next(filter(None, text_blocks(path)), "")):
            yield from _json_lines(path, fields, skipped)
        elif re.match(r"\s*\[\s*\{", start):
            raise TrainkitError(f"{path} is one JSON array. Save it as JSON Lines, with one object on each line.")
        else:
            yield from _csv(path, fields, config, skipped)
    except (OSError, pa.ArrowException) as error:
        raise TrainkitError(f"{path} is truncated or cannot be read ({one_line(error)}). Replace the file.") from None


def _positions(fields: Fields, names: list[str], path: str) -> dict[str, list[int]]:
    fields = fields or {name: FieldConfig() for name in names if name}
    return {name: [position(key, names, path, name) for key in keys_of(name, each)] for name, each in fields.items()}


def _parquet(path: str, fields: Fields) -> Iterator[Block]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20) as file:
        names, row = file.schema_arrow.names, 0
        wanted = {name: [names[i] for i in found] for name, found in _positions(fields, names, path).items()}
        for batch in file.iter_batches(1 << 15, columns=sorted({each for group in wanted.values() for each in group})):
            cells = {name: [(each, batch[each]) for each in group] for name, group in wanted.items()}
            yield Block(cells, np.arange(row, row + len(batch)), "row")
            row += len(batch)


def _json_lines(path: str, fields: Fields, skipped: Skipped) -> Iterator[Block]:
    """Numbers are kept as written, so that they pass through the same checks as a CSV's."""
    numbers, wanted = itertools.count(1), None
    for text in text_blocks(path):
        records, lines = [], []
        for line, number in zip(text.split("\n")[:-1], numbers, strict=False):
            try:
                record = json.loads(line, parse_int=str, parse_float=str, parse_constant=str) if line.strip() else None
            except ValueError as error:
                skipped.add(BadData(path, f"this is not JSON ({error})", row=number, unit="line"))
                continue
            if isinstance(record, dict):
                records.append(record)
                lines.append(number)
            elif record is not None:
                skipped.add(BadData(path, "this is not a JSON object", row=number, unit="line"))
        if records:
            names = list(dict.fromkeys(name for record in records for name in record))
            wanted = wanted or {name: [names[i] for i in at] for name, at in _positions(fields, names, path).items()}
            cells = {
                name: [(each, _array([r.get(each) for r in records])) for each in group]
                for name, group in wanted.items()
            }
            yield Block(cells, np.array(lines))


def _array(values: list[Any]) -> Any:
    return pa.array([str(value).lower() if isinstance(value, bool) else value for value in values])


def _whole_records(path: str, skip: int) -> Iterator[str]:
    """Blocks of text that do not end inside quotes."""
    held = ""
    for index, text in enumerate(filter(None, text_blocks(path))):
        held += text if index else text.split("\n", skip)[-1]
        if held.count('"') % 2 == 0 or len(held) > _LONGEST_RECORD:
            yield held
            held = ""
    yield held


def _csv(path: str, fields: Fields, config: CsvConfig, skipped: Skipped) -> Iterator[Block]:
    dialect = sniff(path, [key for name, each in fields.items() for key in keys_of(name, each)], config)
    wanted, before = _positions(fields, dialect.names, path), dialect.skip
    for text in filter(None, _whole_records(path, dialect.skip)):
        table, misfits = _parse(text, dialect)
        for row in (row for row in misfits if row.text.strip(dialect.separator + ONE_CHARACTER + " \t")):
            reason = f"this has {row.actual_columns} cells, but the table has {describe(dialect)}"
            fix = "Quote cells that hold the separator, set data.csv.separator"
            skipped.add(BadData(path, reason, fix, before + row.number, "line"))
        lines = before + np.delete(np.arange(len(table) + len(misfits)), [row.number - 1 for row in misfits]) + 1
        before += text.count("\n")
        cells = [pc.utf8_trim_whitespace(column.combine_chunks()) for column in table.columns]
        filled = np.any([pc.binary_length(column).to_numpy() > 0 for column in cells], axis=0)
        if filled.any():
            last = int(np.flatnonzero(filled)[-1])
            if re.fullmatch(r"(grand )?total:?|sum", cells[0][last].as_py(), re.IGNORECASE):
                log.warning(
                    f"{path}, line {lines[last]} looks like a row of totals, but is read as a sample. If so, delete it."
                )
            chosen = {name: [(dialect.names[i], cells[i].filter(filled)) for i in at] for name, at in wanted.items()}
            has_points = dialect.separator != ";" and not _has_commas(chosen, fields)
            yield Block(chosen, lines[filled], decimal=dialect.decimal or ("." if has_points else None))


def _parse(text: str, dialect: Dialect) -> tuple[Any, list[Any]]:
    """A table of text, and the rows that have another number of cells."""
    separator = dialect.separator if len(dialect.separator) == 1 else ONE_CHARACTER
    data = text.replace(dialect.separator, separator).encode()
    columns, misfits = [str(index) for index in range(len(dialect.names))], []

    def misfit(row: Any) -> str:
        misfits.append(row)
        return "skip"

    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(column_names=columns, block_size=len(data) + 1, use_threads=False),
        pyarrow.csv.ParseOptions(
            delimiter=separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=misfit
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(columns, pa.string())),
    )
    return table, misfits


def _has_commas(cells: dict[str, list[tuple[str, Any]]], fields: Fields) -> bool:
    numeric = (
        array for name, group in cells.items() if not fields.get(name, FieldConfig()).category for _, array in group
    )
    return any(pc.any(pc.match_substring_regex(array, r"^[-+]?[\d.]*,\d+$")).as_py() for array in numeric)
