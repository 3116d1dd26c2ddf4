"""The cells of one field in a block, as the numbers or words that they stand for."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainkit.config.data_schema import FieldConfig
from trainkit.data.ids import words
from trainkit.data.readers.tabular import arrow_types, cells
from trainkit.data.readers.tabular.blocks import Block, Request
from trainkit.data.readers.tabular.cells import Numbers
from trainkit.data.stores.columns import BadData, key_of
from trainkit.errors import TrainkitError


def is_number(kind: Any) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


@dataclass(frozen=True)
class Values:
    flat: Any  # words, or an array of numbers; one column after another
    lengths: np.ndarray | None = None  # of each row's list
    is_floating: bool = False


class FieldReader:
    def __init__(self, name: str, config: FieldConfig, request: Request) -> None:
        self.name, self.config, self._skipped, self._rules = name, config, request.skipped, request.rules
        self._integers = config.dtype is not None and "int" in config.dtype
        self.is_text: bool | None = None  # the first block decides, unless the settings do
        if config.dtype or config.standardize or config.fill is not None or isinstance(config.key, list):
            self.is_text = config.dtype == "str"

    def read(self, path: str, block: Block, good: np.ndarray) -> Values:
        """Turn a field's cells into values. Rows with a bad cell are cleared in `good`."""
        names = [name for name, _ in block.cells[self.name]]
        arrays, lengths = self._flattened(path, block.cells[self.name])
        if self.config.is_category:
            ids = self._text(arrays, block, words.as_words)
            return Values(words.as_integers(ids) if self._rules.merges_spellings else ids, lengths)
        if not self.is_text and any(map(is_number, {each.type for each in arrays})):
            found = _concatenated([self._of_any_type(each) for each in arrays])
        else:
            text = self._text(arrays, block, _as_text)
            if self.is_text is None:
                self.is_text = not cells.looks_numeric(text)
            if self.is_text and lengths is None and len(arrays) == 1:
                return Values(text)
            found = self._of_text(text, block, path, names)
        fill = self.config.fill
        if fill is not None and self.config.standardize:  # it fills these cells itself, and leaves them out
            fill = np.nan
        faults = found.junk | np.isinf(found.values) | (found.empty if fill is None else False)
        for cell in np.flatnonzero(faults):
            column, place = divmod(int(cell), len(arrays[0]))
            row = place if lengths is None else int(np.searchsorted(lengths.cumsum(), place, "right"))
            good[row] = False
            self._skipped.add(self._fault(path, block, names[column], arrays[column][place].as_py(), row))
        if fill is None or not found.empty.any():
            return Values(found.values, lengths, found.is_floating or bool(faults.any()))
        return Values(np.where(found.empty, np.asarray(fill), found.values), lengths, True)

    def _text(self, arrays: list[Any], block: Block, convert: Any) -> Any:
        arrays = [each if each.type == words.TEXT and not each.null_count else convert(each) for each in arrays]
        text = arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays)
        if not block.decimal:  # only a CSV has spaces around its cells
            return text
        if not self._rules.keeps_line_ends:
            text = pc.replace_substring(pc.replace_substring(text, "\r\n", "\n"), "\r", "\n")
        return pc.utf8_trim_whitespace(text)

    def _flattened(self, path: str, columns: list[tuple[str, Any]]) -> tuple[list[Any], np.ndarray | None]:
        """Each column as flat numbers or text, and the length of each row's list if it holds lists."""
        arrays, lengths = [], None
        for column, array in columns:
            if array.type != words.TEXT:
                where = f"{key_of(self.name)}: the column {column} of {path}"
                array = arrow_types.unwrapped(array, where)
                if arrow_types.is_list(array.type):
                    array, lengths = self._items(array, path, len(columns))
                    array = arrow_types.unwrapped(array, where)
                arrow_types.require_flat(array, where)
                if self._rules.decodes:
                    is_category = self.config.is_category
                    array = arrow_types.in_one_unit(array, self.is_text is False and not is_category, is_category)
            arrays.append(array)
        return arrays, lengths

    def _items(self, lists: Any, path: str, columns: int) -> tuple[Any, np.ndarray]:
        if columns > 1:
            raise TrainkitError(
                f"data.fields.{self.name}: only columns of numbers stack, and {path} has lists. Make separate fields."
            )
        lists = arrow_types.with_null_vectors_filled(lists) if self._rules.decodes else lists
        return lists.flatten(), pc.list_value_length(lists).fill_null(0).to_numpy()

    def _of_any_type(self, array: Any) -> Numbers:
        if not is_number(array.type):
            return cells.numbers(_as_text(array), None, "", self._integers)
        empty = array.is_null(nan_is_null=True)
        if empty.true_count:
            array = pc.if_else(empty, pa.scalar(0).cast(array.type), array)
        values, junk = array.to_numpy(zero_copy_only=False), np.zeros(len(array), bool)
        if self._integers and values.dtype.kind in "fu":  # so that stacking makes no floats of the other columns
            bits = np.finfo(values.dtype).nmant + 1 if values.dtype.kind == "f" else 63  # more may have been rounded
            junk = (values != np.floor(values)) | (np.abs(values) >= 2**bits)
            values = np.where(junk, 0, values).astype(np.int64)
        return Numbers(values, words.mask(empty), junk)

    def _of_text(self, text: Any, block: Block, path: str, names: list[str]) -> Numbers:
        """Stacked columns are read together, which is much quicker, unless they differ in their decimal mark."""
        where = f"{path}, column {names[0]}" if len(names) == 1 else f"{path}, columns {names[0]} to {names[-1]}"
        found = cells.numbers(text, block.decimal, where, self._integers)
        if len(names) == 1 or not found.junk.any():
            return found
        rows = len(block.lines)
        return _concatenated(
            [self._of_text(text[i * rows :][:rows], block, path, [name]) for i, name in enumerate(names)]
        )

    def _fault(self, path: str, block: Block, column: str, cell: Any, row: int) -> BadData:
        key, cell = f"data.fields.{self.name}", cell.strip()[:80] if isinstance(cell, str) else cell
        if cell in ("", None):
            reason, fix = "is empty", f"Say what to put there, as in {key}.fill=0"
        elif column.isdigit() and row == 0 and not str(cell)[0].isdigit():
            reason, fix = f"holds {cell!r}, not a number", "If this is a header, set data.csv.header=true"
        elif self._integers:
            reason = f"holds {cell!r}, which is not an exact {self.config.dtype}"
            fix = f"Correct it, set {key}.fill if it means none, or change {key}.dtype"
        else:
            reason = f"holds {cell!r}, which is not a finite number"
            fix = f"Correct it, set {key}.fill if it means none, or {key}.category=true for names"
        return BadData(path, f"the column {column} {reason}", fix, int(block.lines[row]), block.unit)


def _as_text(array: Any) -> Any:
    return array.cast(words.TEXT).fill_null("")


def _concatenated(columns: list[Numbers]) -> Numbers:
    values, empty, junk, floating = zip(*columns, strict=True)
    return Numbers(np.concatenate(values), np.concatenate(empty), np.concatenate(junk), any(floating))
