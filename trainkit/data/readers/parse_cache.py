"""Tables are parsed once, a block at a time, into a temporary file that is then read like any other array."""

import functools
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainkit.base.files import explaining
from trainkit.config.schema import CsvConfig, FieldConfig
from trainkit.data.columns import BadData, Column, Handles, Part, Skipped, objects, read_bytes
from trainkit.data.readers import cells
from trainkit.data.readers.formats import Block, blocks
from trainkit.errors import TrainkitError


class ParseCache:
    def __init__(self, fields: Mapping[str, FieldConfig], config: CsvConfig, skipped: Skipped) -> None:
        self.fields, self.config, self.skipped = fields, config, skipped
        self.file = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the columns that read it
        weakref.finalize(self, self.file.close)
        self.codes: dict[str, dict[str, int]] = {}  # by field
        self.labels: dict[str, list[str]] = {}
        self.is_text: dict[tuple[str, int], bool] = {}

    def parts(self, path: str) -> Iterator[Part]:
        row = 0
        for block in blocks(path, self.fields, self.config, self.skipped):
            good = np.ones(len(block.lines), bool)
            parsed = {
                name: [self._parse(path, block, name, index, good) for index in range(len(group))]
                for name, group in block.cells.items()
            }
            if good.any():
                with explaining(Path(tempfile.gettempdir())):
                    columns = {
                        name: [self._store(name, *each, good) for each in group] for name, group in parsed.items()
                    }
                    self.file.flush()
                yield Part(path, int(good.sum()), columns, row)
            row += len(good)

    def _parse(self, path: str, block: Block, name: str, index: int, good: np.ndarray) -> tuple[Any, Any]:
        """A column's values, flat, and the length of each row's list if it has lists. Bad rows leave `good`."""
        field, (column, array) = self.fields.get(name, FieldConfig()), block.cells[name][index]
        lengths = None
        if (
            pa.types.is_list(array.type)
            or pa.types.is_large_list(array.type)
            or pa.types.is_fixed_size_list(array.type)
        ):
            lengths, array = pc.list_value_length(array).fill_null(0).to_numpy(), array.flatten()
        if pa.types.is_dictionary(array.type):
            array = array.dictionary_decode()
        if pa.types.is_nested(array.type):
            raise TrainkitError(
                f"data.fields.{name}: the column {column} of {path} is nested. Flatten it to one list a row."
            )
        is_number = any(test(array.type) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean))
        if field.category:
            return self._coded(name, array.cast(pa.string()).fill_null("")), lengths
        junk: Any
        if is_number and field.dtype != "str":
            values = (array.cast(pa.float64(), False) if array.null_count else array).to_numpy(zero_copy_only=False)
            junk = False
        else:
            array = array.cast(pa.string()).fill_null("")
            if (name, index) not in self.is_text:
                wants_numbers = (
                    field.dtype or field.standardize or field.fill is not None or isinstance(field.key, list)
                )
                self.is_text[name, index] = field.dtype == "str" or not (wants_numbers or cells.looks_numeric(array))
            if self.is_text[name, index] and lengths is None:
                return array, None
            values, junk = cells.numbers(array, block.decimal, f"{path}, column {column}")
        faults = junk | (np.isinf(values) if field.fill is not None else ~np.isfinite(values))
        for cell in np.flatnonzero(faults):
            row = cell if lengths is None else np.searchsorted(lengths.cumsum(), cell, "right")
            good[row] = False
            self.skipped.add(_fault(path, block, name, column, array[int(cell)].as_py(), int(row)))
        return values, lengths

    def _coded(self, name: str, text: Any) -> np.ndarray:
        codes, labels = self.codes.setdefault(name, {}), self.labels.setdefault(name, [])
        encoded = text.dictionary_encode()
        words = encoded.dictionary.to_pylist()
        for word in words:
            if word not in codes:
                codes[word] = len(labels)
                labels.append(word)
        return np.array([codes[word] for word in words], np.int64)[encoded.indices.to_numpy()]

    def _store(self, name: str, values: Any, lengths: np.ndarray | None, good: np.ndarray) -> Column:
        if not isinstance(values, np.ndarray):
            encoded = [text.encode() for text in values.filter(good).to_pylist()]
            read = self._lists(np.frombuffer(b"".join(encoded), np.uint8), np.array([*map(len, encoded)]), text=True)
            return Column(read, np.dtype(object), (sum(map(len, encoded)) // (8 * len(encoded)),), "text")
        labels = self.labels.get(name)
        if lengths is None:
            return Column(
                functools.partial(self._read, self._write(values[good]), values.dtype), values.dtype, labels=labels
            )
        read = self._lists(values[good.repeat(lengths)], lengths[good], text=False)
        return Column(read, values.dtype, (int(lengths[good].max()),), "ragged", labels)

    def _lists(self, values: np.ndarray, lengths: np.ndarray, text: bool) -> Any:
        data, bounds = (self._write(values), self._write(np.concatenate([[0], lengths.cumsum()]).astype(np.int64)))
        dtype = values.dtype

        def read(handles: Handles, start: int, stop: int) -> np.ndarray:
            ends = self._read(bounds, np.dtype(np.int64), handles, start, stop + 1)
            rows = np.split(self._read(data, dtype, handles, int(ends[0]), int(ends[-1])), ends[1:-1] - ends[0])
            return objects([row.tobytes().decode() for row in rows] if text else rows)

        return read

    def _write(self, values: np.ndarray) -> int:
        self.file.write(bytes(-self.file.tell() % 8))
        offset = self.file.tell()
        self.file.write(values.tobytes())
        return offset

    def _read(self, offset: int, dtype: np.dtype, _: Handles, start: int, stop: int) -> np.ndarray:
        return read_bytes(self.file.fileno(), offset + start * dtype.itemsize, dtype, (stop - start,))


def _fault(path: str, block: Block, field: str, column: str, cell: Any, row: int) -> BadData:
    line = int(block.lines[row])
    if cell in ("", None):
        reason, fix = (f"the column {column} is empty", f"Say what to put there, as in data.fields.{field}.fill=0")
    elif column.isdigit() and row == 0:
        reason = f"the column {column} holds {cell!r}, not a number"
        fix = "If this is a header, set data.csv.header=true"
    else:
        reason = f"the column {column} holds {cell!r}, which is not a finite number"
        fix = (
            f"Correct it, set data.fields.{field}.fill if it means none, or data.fields.{field}.category=true for names"
        )
    return BadData(path, reason, fix, line, block.unit)
