"""From stored columns to one field of a batch: stacked, filled, encoded, cast, reshaped and checked."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from trainkit.config.data_schema import FieldConfig
from trainkit.data.encoding import Encoding
from trainkit.data.stores.columns import BadData, Column, Kind, Part, objects
from trainkit.data.stores.recycling import Recycler
from trainkit.data.stores.scaling import Scale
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

    def blocks(self, of_one_sample: bool = False) -> int:
        """Into how many equal blocks a row is cut for `standardize`: one for each key, or each column of a vector."""
        keys, size = len(self.config.keys(self.name)), math.prod(self.shape)
        is_vector = len(self.shape) == 1 or (keys > 1 and self.shape[:-1] == (keys,) and not self.config.shape)
        if self.kind == "number" and not of_one_sample and (is_vector or size % keys):
            return size
        return keys if size > keys and not size % keys else 1

    def unscaled(self) -> "Field":
        """The field as `standardize` sees it: in float64, with NaN in the cells that are to be filled."""
        fill = None if self.config.fill is None else math.nan
        config = replace(self.config, standardize=False, dtype="float64", fill=fill)
        return Field(self.name, config, self.kind, self.is_category, np.dtype(np.float64), self.shape)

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
        faults = self._lists(raws[0], columns, encoding, out)
        for row in (row for row, each in enumerate(out) if self.config.shape and len(each) > self.config.shape[0]):
            faults[row] = f"{self.name} has {len(out[row])} values", f"Raise data.fields.{self.name}.shape"
        return faults

    def _lists(self, lists: np.ndarray, columns: Sequence[Column], encoding: Encoding, out: np.ndarray) -> Faults:
        lengths = np.array([len(row) for row in lists])
        ends, width = lengths.cumsum(), len(encoding.statistics.get(self.name, {}).get("mean", [0]))
        raw, flat = np.concatenate(lists).astype(columns[0].dtype), np.zeros(ends[-1], self.dtype)
        out[:] = objects(np.split(flat, ends[:-1]))
        if self.config.standardize != "sample" and (width == 1 or np.isin(lengths, (0, width)).all()):
            found = self.numbers([raw.reshape(-1, width)], columns, encoding, flat.reshape(-1, width))
            return {int(ends.searchsorted(cell * width, "right")): fault for cell, fault in found.items()}
        faults = {}
        for row, values in enumerate(np.split(raw, ends[:-1])):
            if width > 1 and len(values) not in (0, width):
                reason = f"{self.name} has {len(values)} values, but each of {width} has its own mean from training"
                faults[row] = reason, "Correct it"
            elif found := self.numbers([values[None]], columns, encoding, out[row][None]):
                faults[row] = found[0]
        return faults

    def numbers(
        self,
        raws: list[np.ndarray],
        columns: Sequence[Column],
        encoding: Encoding,
        out: np.ndarray,
        scale: Scale | None = None,
    ) -> Faults:
        """Convert columns into `out`. `scale` is that of the whole sample, where these are only a part of one."""
        if not out.size:
            return {}
        result, faults, pieces = out.reshape(len(out), -1), Faults(), []
        for raw, column in zip(raws, columns, strict=True):
            convert = self._encoded if self.is_category else self._filled
            values, found = convert(raw, column, encoding)
            pieces.append(values.reshape(len(out), -1))
            faults = found | faults
        is_scaled = not self.is_category and (self.config.standardize == "sample" or self.name in encoding.statistics)
        if is_scaled:
            pieces = [self._standardized(np.concatenate(pieces, 1, dtype=np.float64), encoding, scale)]
        start, is_exact = 0, encoding.rules.refuses and not is_scaled
        for piece in pieces:  # each is cast by itself, so that integers never pass through another's floats
            here, start = slice(start, start + piece.shape[1]), start + piece.shape[1]
            faults = self._cast(piece, result[:, here], is_scaled or values is not out, is_exact) | faults
        if self.name in encoding.binary and encoding.rules.refuses and not self.is_category:
            for row, value in _firsts(result, (result < 0) | (result > 1)):
                reason = f"{self.name} holds {value:g}, but a binary loss takes targets from 0 to 1"
                faults.setdefault(row, (reason, f"For two other labels, set data.fields.{self.name}.category=true"))
        return faults

    def _encoded(self, raw: np.ndarray, column: Column, encoding: Encoding) -> tuple[np.ndarray, Faults]:
        if column.is_hashed:
            return raw, {}
        coder, ids, faults = encoding.coders[self.name], column.ids(raw), {}
        rows = coder.encode(ids, column.labels)
        if self.name in encoding.binary and encoding.rules.refuses and len(coder) == 3:
            from trainkit.data.ids.words import distinct

            for row, value in _firsts(ids, rows == coder.padding):
                label = distinct(np.array([value], ids.dtype), column.labels)[0][0].as_py()
                known = " and ".join(encoding.vocabularies[self.name].words.to_pylist())
                faults[row] = f"{self.name} holds {label!r}, but its binary loss has the labels {known}", "Correct it"
        return rows, faults

    def _filled(self, raw: np.ndarray, column: Column, encoding: Encoding) -> tuple[np.ndarray, Faults]:
        """Where the mean is needed for filling, or is still to be found, missing cells become NaN for now."""
        fill = self.config.fill
        if not column.absent and (fill is None or raw.dtype.kind != "f"):
            return raw, {}
        absent = column.absent(raw) if column.absent else np.zeros(raw.shape, bool)
        if fill is not None:
            value = math.nan if fill == "mean" or self.config.standardize == "sample" else fill
            return np.where(np.isnan(raw) | absent, value if raw.dtype.kind == "f" else np.asarray(value), raw), {}
        if not absent.any():
            return raw, {}
        fix = f"Say what to put there, as in data.fields.{self.name}.fill=0"
        faults = {
            row: (f"{self.name} has a missing value, stored as {each}", fix) for row, each in _firsts(raw, absent)
        }
        return np.where(absent, 0, raw), faults

    def _standardized(self, values: np.ndarray, encoding: Encoding, scale: Scale | None) -> np.ndarray:
        if self.config.standardize != "sample":
            scale = Scale.from_json(encoding.statistics[self.name])
        blocks = scale.blocks if scale else self.blocks(of_one_sample=True)
        if values.shape[1] % blocks:
            raise TrainkitError(
                f"data.fields.{self.name} has {values.shape[1]} numbers in a sample, which do not match the {blocks} "
                "means that the weights were trained with. Give it the keys and the shape that it had then."
            )
        cut = values.reshape(len(values), blocks, -1)
        return (scale or Scale.of(cut, (2,))).apply(cut, self.config.fill).reshape(values.shape)

    def _cast(self, values: np.ndarray, out: np.ndarray, is_copy: bool, is_exact: bool) -> Faults:
        is_sound, step = True, max(1, _CACHED // max(1, out.shape[1]))
        is_checked = self.dtype.kind in "fc" or not np.can_cast(values.dtype, self.dtype)
        may_round = is_exact and self.dtype.kind != "c" and values.dtype != self.dtype
        with np.errstate(all="ignore"):
            if not is_copy and self.dtype == np.float32 and np.isfinite(np.vdot(out, out)):
                return {}  # no number is missing or infinite, and BLAS tells that twice as fast
            for start in range(0, len(out), step):
                piece, source = out[start : start + step], values[start : start + step]
                if is_copy:
                    piece[:] = source
                if is_checked:
                    is_sound &= bool((np.isfinite(piece) if self.dtype.kind in "fc" else piece == source).all())
                if is_checked and may_round and piece.size:
                    self._refuse_rounding(source, piece)
        if is_sound:
            return {}
        keeps_nan = isinstance(self.config.fill, float) and math.isnan(self.config.fill)
        wrong = out != values if self.dtype.kind not in "fc" else np.isinf(out) if keeps_nan else ~np.isfinite(out)
        return {row: self._fault(value) for row, value in _firsts(values, wrong)}

    def _refuse_rounding(self, source: np.ndarray, cast: np.ndarray) -> None:
        """Whole numbers are usually ids, times or counts, of which every digit matters."""
        floats = cast if cast.dtype.kind == "f" else source
        if floats.dtype.kind != "f" or (floats is cast and self.config.dtype):
            return
        first_gap = 2.0 ** (np.finfo(floats.dtype).nmant + 1)
        if not max(floats.max(), -floats.min()) >= first_gap:
            return
        if floats is source:
            if len(large := source[(cast == source) & (np.abs(source) >= first_gap)]):  # the rest are bad rows
                raise TrainkitError(
                    f"data.fields.{self.name} is stored as {source.dtype}, which cannot hold every integer as large as "
                    f"{large[0]:.0f}, so different ones may have become equal when it was saved. Save it as integers."
                )
            return
        is_whole = (source == np.round(source)) & (np.abs(source) < 2.0**64)  # larger ones are no integer type's
        are_integers = is_whole.all(0) if source.shape[1] == len(self.config.keys(self.name)) else is_whole.all()
        if len(changed := source[(cast.astype(source.dtype) != source) & are_integers]):
            key = f"data.fields.{self.name}"
            raise TrainkitError(
                f"{key} holds whole numbers, such as {int(changed[0])}, that {self.dtype} would round. To keep them, "
                f"set {key}.dtype=int64 or float64. To accept the rounding, set it to {self.dtype}, or standardize."
            )

    def _fault(self, value: np.number) -> tuple[str, str]:
        key = f"data.fields.{self.name}"
        if np.isfinite(value):
            return f"{self.name} holds {value}, which does not fit {self.dtype}", f"Set {key}.dtype"
        return f"{self.name} holds {value}, a missing or non-finite value", f"Correct it, set {key}.fill for NaN"


def _firsts(values: np.ndarray, wrong: np.ndarray) -> Iterator[tuple[int, Any]]:
    """Each row that has a wrong value, with the first of them."""
    values, wrong = values.reshape(len(values), -1), wrong.reshape(len(values), -1)
    return ((int(row), values[row, wrong[row].argmax()]) for row in np.flatnonzero(wrong.any(1)))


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
    floating |= any(each.is_floating or (each.absent and isinstance(config.fill, float)) for each in stored)
    if floating or config.standardize or "f" in kinds:
        return np.dtype("float32")
    return dtypes.pop() if dtypes in ({np.dtype("uint8")}, {np.dtype("bool")}) else np.dtype("int64")
