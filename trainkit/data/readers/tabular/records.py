"""Cutting the text of a CSV between its rows, which a quoted cell can spread over several lines.

Arrow reads a quote that never closes without a word, and makes one cell of all the rows that follow.
"""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from trainkit import limits
from trainkit.data.readers.tabular.dialect import Dialect
from trainkit.data.readers.tabular.text import LINE_END, plain_newlines
from trainkit.errors import TrainkitError

_FEWEST_LINES = 2048  # each column costs a little in each batch, so a wide table needs long ones
_LONGEST_BATCH = 256 << 20  # characters
_NO_QUOTING = "If quotes in this file are plain characters, set data.csv.quote=null."


@dataclass
class Records:
    """A piece of text that holds whole rows."""

    first: int  # line
    stop: int
    written: str = ""  # with the file's own line ends
    seams: list[int] = field(default_factory=list)  # lines at which a block of the file began
    continued: set[int] = field(default_factory=set)  # lines that only continue a cell

    @functools.cached_property
    def text(self) -> str:
        return plain_newlines(self.written)

    def first_lines(self) -> np.ndarray:
        return np.delete(np.arange(self.first, self.stop), np.fromiter(self.continued, int) - self.first)

    def lines_like(self, pattern: str) -> Iterator[tuple[int, str]]:
        """The number and text of each row of one line that matches."""
        text, place, line = "\n" + self.text, 0, self.first
        for match in re.finditer(rf"\n({pattern})(?=\n)", text):
            place, line = match.start(), line + text.count("\n", place, match.start())
            if self.continued.isdisjoint((line, line + 1)):
                yield line, match[1]


@dataclass
class _Doubts:
    """The first sign of each kind that a file's quotes are plain characters."""

    loose: str = ""
    rows: str = ""
    needs_quotes: bool = False  # another cell cannot be read without them, so they are meant


def whole_records(
    path: str, texts: Iterator[str], dialect: Dialect, quote: str | None, refuse: Callable[[str], None]
) -> Iterator[Records]:
    batch, pieces, written, held = Records(dialect.skip + 1, dialect.skip + 1), [], "", ""
    doubts = _Doubts()
    for index, text in enumerate(texts):
        if not index and dialect.skip:
            text = re.split(LINE_END, text, maxsplit=dialect.skip)[-1]
        written += text.replace(dialect.separator, dialect.mark)
        held = plain_newlines(written)
        found = _scan(held, dialect.mark, quote)
        doubts.needs_quotes = doubts.needs_quotes or _quotes_a_separator(held, dialect.mark, quote)
        if found.unclosed is not None and len(held) > limits.LINE_BYTES:
            break
        if found.unclosed is None and held:
            batch.continued.update(_continued(path, held, found, batch.stop, dialect, doubts))
            batch.seams.append(batch.stop)
            pieces.append(written)
            batch.stop, written, held = batch.stop + held.count("\n"), "", ""
        if batch.stop - batch.first >= _FEWEST_LINES or sum(map(len, pieces)) > _LONGEST_BATCH:
            batch.written = "".join(pieces)
            yield batch
            batch, pieces = Records(batch.stop, batch.stop), []
    if held:
        list(_continued(path, held, found, batch.stop, dialect, doubts))  # the mistake may be an earlier quote
        line = batch.stop + held.count("\n", 0, found.unclosed)
        what = f"The number of characters in the quoted cell that starts in {path}, line {line}"
        limits.require(len(held), limits.LINE_BYTES, what, f"Close its quote. {_NO_QUOTING}")
        raise TrainkitError(
            f"{path}, line {line}: a quote opens a cell and never closes, which would swallow the rows after it. "
            f"Close it. {_NO_QUOTING}"
        )
    if doubts.loose:
        refuse(f"{doubts.loose} Quote the whole cell, and double the quotes inside it. {_NO_QUOTING}")
    if doubts.rows and not doubts.needs_quotes:
        refuse(f"{doubts.rows} {_NO_QUOTING} If it is one row, save the table as Parquet or JSON Lines.")
    if pieces:
        batch.written = "".join(pieces)
        yield batch


@dataclass
class _Quotes:
    """The quoted cells of some text. All places are offsets in that text."""

    spans: list[tuple[int, int]] = field(default_factory=list)  # of the cells with a line break in them
    unclosed: int | None = None
    loose: list[tuple[int, int]] = field(default_factory=list)  # of the cells that go on after their closing quote


def _scan(text: str, separator: str, quote: str | None) -> _Quotes:
    found = _Quotes()
    if not quote or quote not in text:
        return found
    s, q = re.escape(separator), re.escape(quote)
    ends_cell = rf"(?= *[{s}\n])"
    # A quote opens a cell only at its start. Anywhere else it is a character like any other.
    plain = re.compile(rf"(?:[^{q}]++|(?<=[^{s}\n]){q}|{q}(?:[^{q}\n]++|{q}{q})*+{q}{ends_cell})*+")
    quoted = re.compile(rf"{q}(?:[^{q}]++|{q}{q})*+{q}({ends_cell})?")
    place = 0
    while (passed := plain.match(text, place)) and passed.end() < len(text):
        if not (cell := quoted.match(text, passed.end())):
            found.unclosed = passed.end()
            break
        if "\n" in cell[0]:
            found.spans.append(cell.span())
        if cell[1] is None:
            found.loose.append(cell.span())
        place = cell.end()
    return found


def _quotes_a_separator(text: str, separator: str, quote: str | None) -> bool:
    if not quote or quote not in text:
        return False
    s, q = re.escape(separator), re.escape(quote)
    return bool(re.search(rf"{q}(?<![^{s}\n]{q})(?:[^{q}{s}\n]|{q}{q})*+{s}(?:[^{q}\n]|{q}{q})*+{q}[{s}\n]", text))


def _continued(path: str, text: str, found: _Quotes, line: int, dialect: Dialect, doubts: _Doubts) -> Iterator[int]:
    place, loose = 0, set(found.loose)
    for start, stop in sorted({*found.spans, *found.loose[:1]}):
        place, line = start, line + text.count("\n", place, start)
        last = line + text.count("\n", start, stop)
        yield from range(line + 1, last + 1)
        lines = filter(None, text[text.rfind("\n", 0, start) + 1 : text.find("\n", stop)].split("\n"))
        if (start, stop) in loose and last > line:
            raise TrainkitError(
                f"{path}, line {line}: a quote opens a cell, and the next one is in the middle of a cell on line "
                f"{last}, which would swallow the rows between. Close it. {_NO_QUOTING}"
            )
        if (start, stop) in loose:
            doubts.loose = doubts.loose or f"{path}, line {line}: a cell goes on after its closing quote."
        elif len(dialect.names) > 1 and all(each.count(dialect.mark) == len(dialect.names) - 1 for each in lines):
            doubts.rows = doubts.rows or f"{path}, line {line} to line {last} look like rows, but quotes make them one."
        else:
            doubts.needs_quotes = True
