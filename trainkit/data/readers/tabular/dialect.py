"""Working out how a text table was saved: its separator, and where its header and its rows start."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trainkit import limits
from trainkit.config.data_schema import CsvConfig
from trainkit.config.kinds import Key
from trainkit.data.readers.tabular.blocks import TOO_WIDE, normal
from trainkit.errors import TrainkitError, listing

_SEPARATORS = ("::", "\t", ";", ",", "|")
_HEAD_ROWS = 200
_HEAD_CELLS = 100_000  # a wide table shows its form in fewer rows
_ONE_CHARACTER = "\x1f"  # stands in for a longer separator
_NUMBER = re.compile(r"[-+]?[0-9.,]*[0-9]([eE][-+]?[0-9]+)?")


class _Row(NamedTuple):
    cells: list[str]
    start: int  # lines before it
    stop: int


@dataclass(frozen=True)
class Dialect:
    separator: str
    skip: int  # lines before the first row of data
    names: list[str]  # of the columns; their positions, if there is no header
    has_header: bool
    head: list[list[str]]  # the first rows of data
    title: str | None  # what to say of the lines that are passed over
    doubt: str | None  # why the first row may not be what it is taken for

    @property
    def mark(self) -> str:
        return _mark(self.separator)

    def describe(self) -> str:
        return f"{len(self.names)} columns ({listing(self.names)}) separated by {self.separator!r}"


def _mark(separator: str) -> str:
    return separator if len(separator.encode()) == 1 else _ONE_CHARACTER


def sniff(path: str, start: str, keys: Sequence[Key], config: CsvConfig) -> Dialect:
    """Work out the separator and the header from `start`, the first block of the file."""
    if not start.strip():
        raise TrainkitError(f"{path} is empty. Give a file with rows in it.")
    lines = start.split("\n", 50 * _HEAD_ROWS)[:-1]
    if "\0" in lines[0]:
        raise TrainkitError(
            f"{path}, line 1 has a NUL character, so this is not HDF5, Parquet or UTF-8 text. For other text, set "
            "data.csv.encoding, as in utf-16-le. For another format, set data.reader."
        )
    if declared := re.fullmatch(r'"?sep=(.)"?', lines[0]):
        lines[0] = ""
    wanted = {normal(key) for key in keys if isinstance(key, str)}

    def named(row: _Row) -> int:
        return len(wanted.intersection(normal("\0".join(row.cells)).split("\0"))) if wanted else 0

    def fitness(separator: str) -> tuple[int, bool, float]:
        rows = _rows(lines, separator, config.quote)
        width, count = _usual_width(rows)
        return max(map(named, rows), default=0), width > 1, round(count / max(len(rows), 1), 1)

    given = (config.separator or "").replace("\\t", "\t") or (declared and declared[1])
    candidates = [given] if given else [each for each in _SEPARATORS if each != config.quote]
    _limit_columns(path, lines, candidates, config.quote)
    separator = given or max(candidates, key=fitness)
    if separator == config.quote or "\n" in separator or "\r" in separator:
        raise TrainkitError(f"{path}: {separator!r} cannot separate cells. Correct data.csv.separator or .quote.")
    rows = _rows(lines, separator, config.quote)
    if not rows:
        raise TrainkitError(f"{path} has only empty cells. Give a file with rows in it.")
    width = _usual_width(rows)[0]
    has_header = config.header if config.header is not None else bool(wanted) or not keys
    first = next((index for index, row in enumerate(rows) if not _is_title(row.cells, width, has_header)), 0)
    if has_header and any(matches := list(map(named, rows))):
        first = matches.index(max(matches))
    body = rows[first + has_header :]
    names = rows[first].cells if has_header else [str(index) for index in range(width)]
    if body and has_header and not any(any(row.cells[len(names) :]) for row in body):
        names = names + [""] * (_usual_width(body)[0] - len(names))  # a separator ends each row
    skip = rows[first].stop if has_header else rows[first].start
    if not has_header and not first:  # rows of empty cells may come first
        skip = int(bool(declared))
    doubt = _doubt(path, rows[first : first + 10], has_header) if config.header is None and not wanted else None
    return Dialect(separator, skip, names, has_header, [row.cells for row in body], _title(path, rows, first), doubt)


def _limit_columns(path: str, lines: list[str], separators: list[str], quote: str | None) -> None:
    """Count the cells of long lines before the csv module makes an object of each."""
    quoted = f"{re.escape(quote)}.*?({re.escape(quote)}|$)" if quote else "^"
    for number, line in enumerate(lines, 1):
        if len(line) >= limits.COLUMNS:
            columns = 1 + max(map(re.sub(quoted, "", line).count, separators))
            limits.require(columns, limits.COLUMNS, f"The number of columns in {path}, line {number}", TOO_WIDE)


def _rows(lines: list[str], separator: str, quote: str | None) -> list[_Row]:
    """The first rows that are not blank."""
    mark, rows, cells, start = _mark(separator), [], 0, 0
    texts = (line.replace(separator, mark) + "\n" for line in lines)
    reader = csv.reader(texts, delimiter=mark, quotechar=quote, quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE)
    limit = csv.field_size_limit(1 << 30)
    try:
        for row in reader:
            if any(row := [cell.strip() for cell in row]):
                rows.append(_Row(row, start, reader.line_num))
            start, cells = reader.line_num, cells + len(row)
            if len(rows) == _HEAD_ROWS or (cells > _HEAD_CELLS and len(rows) > 10):
                break
    finally:
        csv.field_size_limit(limit)
    return rows


def _usual_width(rows: list[_Row]) -> tuple[int, int]:
    counts = Counter(len(row.cells) for row in rows)
    return max(counts.items(), key=lambda item: (item[1], item[0]), default=(1, 0))


def _is_title(cells: list[str], width: int, has_header: bool) -> bool:
    """Whether a row is a title, which a spreadsheet pads with empty cells. Among data, it must have several words."""
    if len(cells) != width:
        return not (has_header and 1 < len(cells) == width - 1)  # or else a separator ends each row
    return width > 1 and not any(cells[1:]) and (has_header or " " in cells[0])


def _title(path: str, rows: list[_Row], first: int) -> str | None:
    if not first:
        return None
    lines = listing((line + 1 for row in rows[:first] for line in range(row.start, row.stop)), 8)
    return (
        f"{path}, line {lines}: taken for a title ({rows[0].cells[0][:40]!r}) and not read. The table starts on "
        f"line {rows[first].start + 1}."
    )


def _doubt(path: str, rows: list[_Row], has_header: bool) -> str | None:
    is_number = [[bool(_NUMBER.fullmatch(cell)) for cell in row.cells] for row in rows]
    has_numbers = any(below and all(below) for _, *below in itertools.zip_longest(*is_number))
    where, fix = f"{path}, line {rows[0].start + 1}", "Set data.csv.header=true if it is the header, or false if not."
    if has_header and all(is_number[0]):
        return f"{where} holds only numbers, so it may be a sample and not the header. {fix}"
    if not has_header and has_numbers and not any(is_number[0]) and all(rows[0].cells):
        return f"{where} looks like a header, although the keys are positions. {fix}"
    return None
