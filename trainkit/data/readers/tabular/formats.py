"""Telling CSV, JSON Lines and Parquet apart, and reading JSON Lines."""

import itertools
import json
import re
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from trainkit.data.files import File, Stamp, first_bytes, suffix, unchanged
from trainkit.data.readers import foreign
from trainkit.data.readers.tabular.blocks import Block, Header, Request
from trainkit.data.readers.tabular.delimited import Delimited
from trainkit.data.readers.tabular.text import TextFile, plain_newlines
from trainkit.data.stores.columns import KEPT, BadData, Spans
from trainkit.errors import TrainkitError, one_line

_PARQUET = b"PAR1"


def is_parquet(path: str) -> bool:
    return first_bytes(path).startswith(_PARQUET)


def blocks(file: File, request: Request, spans: Spans | None = None) -> Generator[Block, None, None]:
    """`spans` are for Parquet, of which they pick some rows."""
    try:
        with unchanged([Stamp.of(file.path)]):
            yield from _by_format(file, request, spans)
    except (OSError, pa.ArrowException) as error:
        reason = one_line(error)[:300]
        raise TrainkitError(f"{file.path} is truncated or cannot be read ({reason}). Replace the file.") from None


def _by_format(file: File, request: Request, spans: Spans | None) -> Iterator[Block]:
    signature = first_bytes(file.path)
    if signature.startswith(_PARQUET):
        from trainkit.data.readers.tabular import parquet

        return parquet.blocks(file, request, spans)
    foreign.refuse_file(file.path, signature)
    text = TextFile(file.path, request.csv.encoding)
    rest = text.blocks()
    start = next(rest, "")
    if re.match(r"\s*\[\s*\{", start):
        raise TrainkitError(f"{file.path} is one JSON array. Save it as JSON Lines, with one object on each line.")
    if re.match(r'\s*\{\s*"', start) or (suffix(file.path) in (".jsonl", ".ndjson") and re.search(r"(?m)^\{", start)):
        return _json_lines(file, text, itertools.chain([start], rest), request)
    return Delimited(file, text, plain_newlines(start), request).blocks(itertools.chain([start], rest))


def _json_lines(file: File, text: TextFile, texts: Iterator[str], request: Request) -> Iterator[Block]:
    """Numbers are kept as written, so that they pass through the same checks as a CSV's."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
    numbers, header, wanted = itertools.count(1), None, {}
    are_lists: dict[str, bool] = {}
    for block in map(plain_newlines, texts):
        lines = {number: line for line, number in zip(block.split("\n")[:-1], numbers, strict=False) if line.strip()}
        records: dict[int, dict[str, Any]] = {}
        for number, line in lines.items():
            try:
                records[number] = _record(decoder, line)
            except (ValueError, RecursionError) as error:
                request.skipped.add(BadData(file.path, f"this is not JSON ({error})", row=number, unit="line"))
        if records and not header:
            names = list(dict.fromkeys(name for record in records.values() for name in record))
            header = Header(file.path, names, file.partition)
            wanted = header.positions(request)
        used = header.used(wanted) if header else {}
        for number, record in list(records.items()):
            if problem := next(filter(None, (_problem(n, record.get(n), are_lists) for n in used.values())), None):
                request.skipped.add(BadData(file.path, problem, "Correct it", number, "line"))
                del records[number]
        if header and records:
            arrays = {i: _text_array([each.get(name) for each in records.values()]) for i, name in used.items()}
            cells = header.cells(wanted, len(records), arrays)
            if kept := {name: group for name, group in wanted.items() if name.startswith(KEPT)}:
                typed = [json.loads(lines[number]) for number in records]
                arrays = {i: _typed_array([each.get(name) for each in typed]) for i, name in header.used(kept).items()}
                cells |= header.cells(kept, len(records), arrays)
            yield Block(cells, np.array(list(records)), text.position, dropped=list(lines.keys() - records.keys()))


def _record(decoder: json.JSONDecoder, line: str) -> dict[str, Any]:
    record = decoder.decode(line)
    if not isinstance(record, dict):
        raise ValueError("it is no object")
    return record


def _problem(name: str, value: Any, are_lists: dict[str, bool]) -> str | None:
    if value is None:
        return None
    is_list = isinstance(value, list)
    if are_lists.setdefault(name, is_list) != is_list:
        return f"{name} is {'a list' if is_list else 'one value'} here, but not on the lines before"
    for item in value if is_list else [value]:
        if isinstance(item, list | dict):
            return f"{name} is nested, and must be one value or one flat list"
        if isinstance(item, str) and not item.isascii() and re.search("[\ud800-\udfff]", item):
            return f"{name} holds half of a character, as when an emoji is cut in two"
    return None


def _text_array(values: list[Any]) -> Any:
    def written(value: Any) -> Any:
        if isinstance(value, list):
            return [written(item) for item in value]
        return value if isinstance(value, str | None) else json.dumps(value)

    return pa.array(map(written, values))


def _typed_array(values: list[Any]) -> Any:
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError):  # numbers beside text, which only text can hold
        return _text_array(values)
