"""Working out how a text table was saved: its encoding, separator, header and decimal mark."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from trainkit.config.schema import CsvConfig, Key
from trainkit.errors import TrainkitError, listing, suggest

_SEPARATORS = ("::", "\t", ";", ",", "|")
_HEAD_LINES = 200
ONE_CHARACTER = "\x1f"  # stands in for a longer separator


@dataclass(frozen=True)
class Dialect:
    separator: str
    skip: int  # lines before the first row of data
    names: list[str]  # of the columns; their positions, if there is no header
    decimal: str | None  # None while the numbers seen fit either mark


def text_blocks(path: str) -> Iterator[str]:
    """The file, unpacked and decoded, in blocks of whole lines that end in a plain newline."""
    with pa.input_stream(path) as stream:
        raw = stream.read(1 << 22)
        if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            encoding = "utf-16"
        elif b"\0" in raw[:2]:
            encoding = "utf-16-le" if raw[1:2] == b"\0" else "utf-16-be"
        else:
            encoding = "utf-8-sig"
        decoder, rest = codecs.getincrementaldecoder(encoding)(), ""
        while raw:
            try:
                text = rest + decoder.decode(raw)
            except UnicodeDecodeError:  # Excel's plain "CSV" on Windows
                decoder = codecs.getincrementaldecoder("cp1252")("backslashreplace")
                text = rest + decoder.decode(raw)
            raw = stream.read(1 << 22)
            held = "\r" if raw and text.endswith("\r") else ""
            if "\r" in text:
                text = text.removesuffix(held).replace("\r\n", "\n").replace("\r", "\n")
            whole, newline, rest = text.rpartition("\n")
            rest += held
            yield whole + newline
        yield rest + "\n" * bool(rest)


def normal(name: object) -> str:
    return re.sub(r"[\s_\-]+", "", str(name)).casefold()


def position(key: Key, names: Sequence[str], path: str, field: str) -> int:
    """Find a column by its place or name. Letter case and spaces in the header don't matter."""
    if isinstance(key, int):
        if not 0 <= key < len(names):
            raise TrainkitError(
                f"data.fields.{field}: {path} has {len(names)} columns, so none at {key}. Count from 0."
            )
        return key
    found = [i for i, name in enumerate(names) if name == key] or [
        i for i, n in enumerate(names) if normal(n) == normal(key)
    ]
    if not found:
        raise TrainkitError(
            f"data.fields.{field}: {path} has no column {key}. {suggest(key, names, 'columns')} "
            "For a file without a header, give positions from 0 as keys."
        )
    if len(found) > 1:
        raise TrainkitError(f"data.fields.{field}: {path} has {len(found)} columns called {key}. Rename all but one.")
    return found[0]


def sniff(path: str, keys: Sequence[Key], config: CsvConfig) -> Dialect:
    lines = next(filter(None, text_blocks(path)), "").split("\n", _HEAD_LINES)[:_HEAD_LINES]
    if not any(line.strip() for line in lines):
        raise TrainkitError(f"{path} is empty. Give a file with rows in it.")
    if "\0" in lines[0]:
        raise TrainkitError(f"{path} is not HDF5, Parquet or text. Save it as CSV, or read it through data.reader.")
    declared = re.fullmatch(r'"?sep=(.)"?', lines[0])
    if declared:
        lines[0] = ""
    given = (config.separator or "").replace("\\t", "\t") or (declared and declared[1])
    names = {normal(key) for key in keys if isinstance(key, str)}

    def table(separator: str) -> list[list[str]]:
        mark = separator if len(separator) == 1 else ONE_CHARACTER
        split = (next(csv.reader([line[:100_000].replace(separator, mark)], delimiter=mark), []) for line in lines)
        return [[cell.strip() for cell in row] for row in split]

    def usual_width(rows: list[list[str]]) -> tuple[int, int]:
        counts = Counter(len(row) for row in rows if any(row))
        return max(counts.items(), key=lambda item: (item[1], item[0]), default=(1, 0))

    def fitness(separator: str) -> tuple[int, bool, float]:
        rows = table(separator)
        width, count = usual_width(rows)
        named = max(len(names & set(map(normal, row))) for row in rows)
        return named, width > 1, round(count / max(sum(map(any, rows)), 1), 1)

    separator = given or max(_SEPARATORS, key=fitness)
    rows = table(separator)
    width = usual_width(rows)[0]
    filled = [sum(map(bool, row)) if len(row) == width else 0 for row in rows]
    first = next((i for i, count in enumerate(filled) if count >= min(2, max(filled)) and count), 0)
    has_header = config.header if config.header is not None else bool(names) or not keys
    if has_header:
        matched = [len(names & set(map(normal, row))) for row in rows]
        first = matched.index(max(matched)) if max(matched) else first
        header, skip = rows[first], first + 1
    else:
        header, skip = [str(index) for index in range(width)], first
    body = [row for row in rows[skip:] if any(row)]
    if body and has_header and usual_width(body)[0] > len(header) and not any(any(r[len(header) :]) for r in body):
        header = header + [""] * (usual_width(body)[0] - len(header))  # a separator ends each row
    return Dialect(separator, skip, header, config.decimal or _decimal_mark(body, header, keys, path))


def _decimal_mark(rows: list[list[str]], header: list[str], keys: Sequence[Key], path: str) -> str | None:
    """Three digits after a mark may be thousands, so only other numbers are evidence."""
    wanted = {normal(key) for key in keys}
    used = [i for i, name in enumerate(header) if not keys or {normal(name), str(i)} & wanted]
    cells = [row[i] for row in rows for i in used if i < len(row)]
    marks = {
        mark
        for mark, other in (".,", ",.")
        for cell in cells
        if re.fullmatch(rf"[-+]?(\d*|\d{{1,3}}(\{other}\d{{3}})+)\{mark}\d+([eE][-+]?\d+)?", cell)
        and not re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}\{mark}\d{{3}}", cell)
    }
    return marks.pop() if len(marks) == 1 else None


def describe(dialect: Dialect) -> str:
    return f"{len(dialect.names)} columns ({listing(dialect.names)}) separated by {dialect.separator!r}"
