"""From stored columns to one field of a batch: stacked, filled, encoded, cast, reshaped and checked."""

import functools
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from trainkit.config.schema import FieldConfig
from trainkit.data.columns import BadData, Column, Kind, Part, objects
from trainkit.data.recycling import Recycler
from trainkit.data.vocabularies import Encoding
from trainkit.errors import TrainkitError

log = logging.getLogger(__name__)
Faults = dict[int, tuple[str, str]]  # by row: the reason, and the fix
_CACHED = 1 << 19  # numbers converted and checked at once: they stay in the cache, and the GIL rarely changes hands


@dataclass(frozen=True)
class Field:
    name: str
    config: FieldConfig
    kind: Kind
    is_category: bool
    dtype: np.dtype
    shape: tuple[int, ...]  # of a row of numbers; for text and lists, a typical length
    _memory: Recycler = field(default_factory=Recycler)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize if self.kind == "number" else 128 + 8 * math.prod(self.shape)

    def empty(self, rows: int) -> np.ndarray:
        return self._memory.empty((rows, *self.shape), self.dtype) if self.kind == "number" else np.empty(rows, object)

    def check(self, part: Part) -> None:
        other = describe(self.name, self.config, [part], False)
        if other.kind != self.kind or (self.kind == "number" and other.shape != self.shape):
            found, wanted = (f"shape {each.shape}" if each.kind == "number" else each.kind for each in (other, self))
            raise BadData(
                part.file, f"{self.name} has {found}, but the other files have {wanted}", "Make the files agree"
            )

    def convert(self, raws: list[np.ndarray], columns: Sequence[Column], encoding: Encoding, out: np.ndarray) -> Faults:
        if self.kind == "text":
            out[:] = objects(raws[0].astype(str, copy=False).tolist() if raws[0].dtype != object else raws[0].tolist())
            return {}
        if self.kind == "number":
            return self._numbers(raws, columns, encoding, out)
        ends = np.cumsum([len(row) for row in raws[0]])
        flat = np.empty(ends[-1], self.dtype)
        faults = self._numbers([np.concatenate(raws[0]).astype(columns[0].dtype)], columns, encoding, flat)
        out[:] = objects(np.split(flat, ends[:-1]))
        faults = {int(np.searchsorted(ends, cell, "right")): fault for cell, fault in faults.items()}
        for row in (row for row, each in enumerate(out) if self.config.shape and len(each) > self.config.shape[0]):
            faults[row] = f"{self.name} has {len(out[row])} values", f"Raise data.fields.{self.name}.shape"
        return faults

    def _numbers(
        self, raws: list[np.ndarray], columns: Sequence[Column], encoding: Encoding, out: np.ndarray
    ) -> Faults:
        if not out.size:
            return {}
        if self.is_category:
            vocabulary = encoding.vocabularies[self.name]
            raws = [vocabulary.encode(raw, column.labels) for raw, column in zip(raws, columns, strict=True)]
        else:
            raws = [self._filled(raw, column) for raw, column in zip(raws, columns, strict=True)]
        rows = [raw.reshape(len(out), -1) for raw in raws]
        values = rows[0] if len(rows) == 1 else np.concatenate(rows, axis=1)
        if statistics := encoding.statistics.get(self.name):
            values = _standardized(values, statistics)
        result = out.reshape(values.shape)
        if _copy_exactly(values.reshape(-1), result.reshape(-1)):
            return {}
        wrong = ~np.isfinite(result) if self.dtype.kind in "fc" else result != values
        return {int(row): self._fault(values[row][wrong[row]][0]) for row in np.flatnonzero(wrong.any(1))}

    def _filled(self, raw: np.ndarray, column: Column) -> np.ndarray:
        if raw.dtype.kind != "f":
            return raw
        marked = False if column.missing is None else raw == column.missing
        if self.config.fill is not None:
            return np.where(np.isnan(raw) | marked, self.config.fill, raw)
        if np.any(marked):
            _warn_once(
                f"The field {self.name} holds its file's _FillValue, {column.missing:g}, which is read as it is. "
                f"To replace it, set data.fields.{self.name}.fill."
            )
        return raw

    def _fault(self, value: np.number) -> tuple[str, str]:
        if np.isfinite(value):
            return (f"{self.name} holds {value}, which does not fit {self.dtype}", f"Set data.fields.{self.name}.dtype")
        return (
            f"{self.name} holds {value}, a non-finite value",
            f"Correct it, set data.fields.{self.name}.fill for NaN",
        )


_warn_once = functools.cache(log.warning)


def _standardized(values: np.ndarray, statistics: dict[str, list[float]]) -> np.ndarray:
    return (values - np.array(statistics["mean"])) / np.array(statistics["std"])


def _copy_exactly(values: np.ndarray, out: np.ndarray) -> bool:
    """Whether every value is finite, or for integers unchanged, after the cast."""
    sound, always_fits = True, out.dtype.kind in "biu" and np.can_cast(values.dtype, out.dtype)
    with np.errstate(all="ignore"):
        for start in range(0, len(out), _CACHED):
            piece, source = out[start : start + _CACHED], values[start : start + _CACHED]
            piece[:] = source
            sound &= always_fits or bool((np.isfinite(piece) if out.dtype.kind in "fc" else piece == source).all())
    return sound


def describe(name: str, config: FieldConfig, parts: Sequence[Part], floating: bool) -> Field:
    """What a field of these parts looks like in a batch."""
    columns, file = parts[0].columns[name], parts[0].file
    is_category = config.category or columns[0].is_category
    kinds = {"number" if is_category and each.kind == "text" else each.kind for each in columns}
    kind: Kind = "text" if config.dtype == "str" else kinds.pop()
    if len(columns) > 1 and (kinds or kind != "number"):
        raise TrainkitError(
            f"data.fields.{name}: only columns of numbers stack, and {file} has others. Make separate fields."
        )
    if kind == "text" and (config.dtype not in (None, "str") or config.standardize):
        raise TrainkitError(f"data.fields.{name} is text in {file}, not numbers. To encode it, set category: true.")
    stored = [each.dtype for part in parts for each in part.columns[name]]
    dtype = _dtype(config, stored, is_category, floating) if kind != "text" else np.dtype(object)
    if kind != "number":
        longest = tuple(config.shape or max(part.columns[name][0].shape for part in parts))
        return Field(name, config, kind, is_category, dtype, longest)
    shapes = [each.shape for each in columns]
    shape = shapes[0]
    if isinstance(config.key, list) and not columns[0].stacked:
        shape = (len(columns), *shape) if len(set(shapes)) == 1 else (sum(map(math.prod, shapes)),)
    if config.shape is not None:
        try:
            shape = np.broadcast_to(0, shape).reshape(config.shape).shape
        except ValueError:
            reason = f"{name} has shape {shape}, which cannot become {tuple(config.shape)}"
            raise BadData(file, reason, f"Correct data.fields.{name}.shape") from None
    return Field(name, config, kind, is_category, dtype, shape)


def _dtype(config: FieldConfig, stored: list[np.dtype], is_category: bool, floating: bool) -> np.dtype:
    kinds = {each.kind for each in stored}
    if config.dtype or is_category:
        return np.dtype(config.dtype or "int64")
    if "c" in kinds:
        return np.dtype("complex64")
    if floating or config.standardize or "f" in kinds:
        return np.dtype("float32")
    return stored[0] if set(stored) in ({np.dtype("uint8")}, {np.dtype("bool")}) else np.dtype("int64")
