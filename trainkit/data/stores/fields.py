"""From stored columns to one field of a batch: stacked, filled, encoded, cast, reshaped and checked."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from trainkit.config.data_schema import FieldConfig
from trainkit.data.encoding import Encoding
from trainkit.data.stores.columns import BadData, Column, Kind, Part, objects
from trainkit.data.stores.recycling import Recycler
from trainkit.errors import TrainkitError

log = logging.getLogger(__name__)

Faults = dict[int, tuple[str, str]]  # by row: the reason, and the fix
_CACHED = 1 << 17  # numbers converted and checked at once, so that they stay in the processor's cache


@dataclass(frozen=True)
class Field:
    name: str
    config: FieldConfig
    kind: Kind
    is_category: bool
    dtype: np.dtype
    shape: tuple[int, ...]  # of a row of numbers; for other kinds, a typical one
    _memory: Recycler = field(default_factory=Recycler)
    _warned: set[str] = field(default_factory=set)

    @property
    def row_bytes(self) -> int:
        if self.kind in ("number", "varying"):
            return math.prod(self.shape) * self.dtype.itemsize
        return 128 + 8 * math.prod(self.shape)

    @property
    def is_padded_by_batch(self) -> bool:
        """Whether its shape in a batch depends on the largest sample there."""
        return self.kind in ("ragged", "varying") and -1 in (self.config.shape or [-1])

    def shape_in(self, part: Part) -> tuple[int, ...]:
        return _stacked_shape(self.config, part.columns[self.name])

    def shapes_of(self, arrays: np.ndarray, good: np.ndarray | None = None) -> np.ndarray:
        """The shape of each sample of a padded field, or zeros for one that is not `good`."""
        shapes = np.zeros((len(arrays), 1 if self.kind == "ragged" else len(self.shape)), np.int64)
        rows = slice(None) if good is None else good
        shapes[rows] = np.reshape([array.shape for array in arrays[rows]], (-1, shapes.shape[1]))
        return shapes

    def empty(self, rows: int) -> np.ndarray:
        return self._memory.empty((rows, *self.shape), self.dtype) if self.kind == "number" else np.empty(rows, object)

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            log.warning(message)

    def check(self, part: Part) -> None:
        other = describe(self.name, self.config, [part], False, self.kind == "varying")
        has_our_axes = other.kind == self.kind and len(other.shape) == len(self.shape)
        if other.kind == self.kind and (self.kind in ("text", "ragged") or other.shape == self.shape):
            return
        if not (has_our_axes and self.kind == "varying"):
            found, wanted = (e.kind if e.kind in ("text", "ragged") else f"shape {e.shape}" for e in (other, self))
            fix = "Make the files agree" + f", set data.fields.{self.name}.pad=true if sizes may differ" * has_our_axes
            raise BadData(part.file, f"{self.name} has {found}, but the other files have {wanted}", fix)

    def is_stored_as_it_is(self, columns: Sequence[Column]) -> bool:
        needs_work = self.is_category or self.config.standardize or self.config.fill is not None
        return self.kind == "number" and len(columns) == 1 and columns[0].dtype == self.dtype and not needs_work

    def convert(self, raws: list[np.ndarray], columns: Sequence[Column], encoding: Encoding, out: np.ndarray) -> Faults:
        if self.kind == "text":
            out[:] = objects(raws[0].astype(str, copy=False).tolist() if raws[0].dtype != object else raws[0].tolist())
            return {}
        if self.kind == "number":
            return self.numbers(raws, columns, encoding, out)
        if self.kind == "varying":
            arrays = np.empty((len(out), *_stacked_shape(self.config, columns)), self.dtype)
            out[:] = objects(list(arrays))
            return self.numbers(raws, columns, encoding, arrays)
        ends = np.cumsum([len(row) for row in raws[0]])
        flat = np.empty(ends[-1], self.dtype)
        faults = self.numbers([np.concatenate(raws[0]).astype(columns[0].dtype)], columns, encoding, flat)
        out[:] = objects(np.split(flat, ends[:-1]))
        faults = {int(np.searchsorted(ends, cell, "right")): fault for cell, fault in faults.items()}
        for row in (row for row, each in enumerate(out) if self.config.shape and len(each) > self.config.shape[0]):
            faults[row] = f"{self.name} has {len(out[row])} values", f"Raise data.fields.{self.name}.shape"
        return faults

    def numbers(self, raws: list[np.ndarray], columns: Sequence[Column], encoding: Encoding, out: np.ndarray) -> Faults:
        """Convert columns into `out`. Each is cast by itself, so that integers never pass through another's floats."""
        if not out.size:
            return {}
        faults: Faults = {}
        result, start = out.reshape(len(out), -1), 0
        for raw, column in zip(raws, columns, strict=True):
            if not self.is_category:
                values = self._filled(raw, column)
            else:
                values = raw if column.is_hashed else encoding.coders[self.name].encode(raw, column.labels)
            values = values.reshape(len(out), -1)
            here, start = slice(start, start + values.shape[1]), start + values.shape[1]
            if statistics := encoding.statistics.get(self.name):
                mean, std = (np.broadcast_to(statistics[part], result.shape[1])[here] for part in ("mean", "std"))
                values = (values - mean) / std
            faults = self._cast(values, result[:, here], is_copy=raw is not out or bool(statistics)) | faults
        return faults

    def _filled(self, raw: np.ndarray, column: Column) -> np.ndarray:
        key, fill = f"data.fields.{self.name}", self.config.fill
        if column.is_packed:
            self.warn_once(
                "packed",
                f"The field {self.name} has a scale_factor, add_offset or _Unsigned in its file, but is read as it is "
                f"stored. For the values that they stand for, set {key}.unpack=true.",
            )
        if not column.missing and (fill is None or raw.dtype.kind != "f"):
            return raw
        marked = np.isin(raw, column.missing)
        if fill is not None:
            return np.where(np.isnan(raw) | marked, fill if raw.dtype.kind == "f" else np.asarray(fill), raw)
        if marked.any():
            self.warn_once(
                "missing",
                f"The field {self.name} holds its file's _FillValue or missing_value, {raw[marked][0]:g}, which is "
                f"read as it is. To replace it, set {key}.fill.",
            )
        return raw

    def _cast(self, values: np.ndarray, out: np.ndarray, is_copy: bool) -> Faults:
        is_sound, step = True, max(1, _CACHED // max(1, out.shape[1]))
        is_checked = self.dtype.kind in "fc" or not np.can_cast(values.dtype, self.dtype)
        may_round = self.dtype.kind != "c" and values.dtype != self.dtype and not self.config.standardize
        with np.errstate(all="ignore"):
            for start in range(0, len(out), step):
                piece, source = out[start : start + step], values[start : start + step]
                if is_copy:
                    piece[:] = source
                if is_checked:
                    is_sound &= bool((np.isfinite(piece) if self.dtype.kind in "fc" else piece == source).all())
                if is_checked and may_round and piece.size:
                    self._look_for_rounding(source, piece)
        if is_sound:
            return {}
        wrong = ~np.isfinite(out) if self.dtype.kind in "fc" else out != values
        return {int(row): self._fault(values[row][wrong[row]][0]) for row in np.flatnonzero(wrong.any(1))}

    def _look_for_rounding(self, source: np.ndarray, cast: np.ndarray) -> None:
        """Warn if whole numbers lost digits. They are usually ids or counts, of which every digit matters."""
        floats = cast if cast.dtype.kind == "f" else source
        if floats.dtype.kind != "f" or (floats is cast and self.config.dtype):
            return
        if not max(floats.max(), -floats.min()) >= 2.0 ** (np.finfo(floats.dtype).nmant + 1):
            return
        if floats is source:
            self.warn_once(
                "rounded",
                f"The field {self.name} is stored as {source.dtype}, which cannot hold every integer as large as "
                f"{np.abs(source).max():.0f}, so it may have been rounded when it was saved. Save it as integers.",
            )
        elif len(changed := source[cast.astype(source.dtype) != source]) and (source == np.round(source)).all():
            self.warn_once(
                "rounded",
                f"The field {self.name} holds whole numbers, such as {int(changed[0])}, that {self.dtype} rounds. "
                f"To keep them, set data.fields.{self.name}.dtype=int64; to accept that, set it to {self.dtype}.",
            )

    def _fault(self, value: np.number) -> tuple[str, str]:
        key = f"data.fields.{self.name}"
        if np.isfinite(value):
            return f"{self.name} holds {value}, which does not fit {self.dtype}", f"Set {key}.dtype"
        return f"{self.name} holds {value}, a non-finite value", f"Correct it, set {key}.fill for NaN"


def describe(name: str, config: FieldConfig, parts: Sequence[Part], floating: bool, varies: bool = False) -> Field:
    """What a field of these parts looks like in a batch."""
    columns, file = parts[0].columns[name], parts[0].file
    is_category = config.is_category or columns[0].is_category
    kinds = {"number" if is_category and each.kind == "text" else each.kind for each in columns}
    kind: Kind = "text" if config.dtype == "str" else kinds.pop()
    if len(columns) > 1 and (kinds or kind != "number"):
        raise TrainkitError(
            f"data.fields.{name}: only columns of numbers stack, and {file} has others. Make separate fields."
        )
    if kind == "text" and (config.dtype not in (None, "str") or config.standardize):
        raise TrainkitError(f"data.fields.{name} is text in {file}, not numbers. To encode it, set category: true.")
    stored = [each for part in parts for each in part.columns[name]]
    dtype = _dtype(config, stored, is_category, floating) if kind != "text" else np.dtype(object)
    if kind != "number":
        longest = tuple(config.shape or max(part.columns[name][0].shape for part in parts))
        return Field(name, config, kind, is_category, dtype, longest)
    if varies:
        largest = max((_stacked_shape(config, part.columns[name]) for part in parts), key=math.prod)
        return Field(name, config, "varying", is_category, dtype, largest)
    return Field(name, config, kind, is_category, dtype, reshaped(_stacked_shape(config, columns), name, config, file))


def _stacked_shape(config: FieldConfig, columns: Sequence[Column]) -> tuple[int, ...]:
    shapes = [each.shape for each in columns]
    if not isinstance(config.key, list) or columns[0].stacked:
        return shapes[0]
    return (len(columns), *shapes[0]) if len(set(shapes)) == 1 else (sum(map(math.prod, shapes)),)


def reshaped(shape: tuple[int, ...], name: str, config: FieldConfig, file: str) -> tuple[int, ...]:
    try:
        return shape if config.shape is None else np.broadcast_to(0, shape).reshape(config.shape).shape
    except ValueError:
        reason = f"{name} has shape {shape}, which cannot become {tuple(config.shape or ())}"
        raise BadData(file, reason, f"Correct data.fields.{name}.shape, set its pad=true to pad to it") from None


def _dtype(config: FieldConfig, stored: list[Column], is_category: bool, floating: bool) -> np.dtype:
    dtypes = {each.dtype for each in stored}
    kinds = {each.kind for each in dtypes}
    if config.dtype or is_category:
        return np.dtype(config.dtype or "int64")
    if "c" in kinds:
        return np.dtype("complex64")
    floating |= any(each.is_floating or (each.missing and isinstance(config.fill, float)) for each in stored)
    if floating or config.standardize or "f" in kinds:
        return np.dtype("float32")
    return dtypes.pop() if dtypes in ({np.dtype("uint8")}, {np.dtype("bool")}) else np.dtype("int64")
