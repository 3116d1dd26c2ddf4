"""Cutting a collated batch into rows, for processes and micro-batches."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit.base.nested import leaves, put, retuple, slots

Path = tuple[Any, ...]  # the keys that lead to a part of a batch
_ARRAYS = Tensor, np.ndarray
_SCALARS = str, bytes, int, float, np.generic, type(None)


class _NoRows(Exception):
    """Some part of a batch is neither divided into rows nor common to them."""


@dataclass
class Layout:
    """Where a batch has its rows."""

    axes: dict[Path, int] = field(default_factory=dict)  # of its tensors and lists
    common: set[Path] = field(default_factory=set)  # the parts that all rows share

    @classmethod
    def by_comparing(cls, two: Any, three: Any, rows_of_a_sample: int = 1) -> "Layout | None":
        """Learn it from batches of two and three copies of one sample. Packed sequences and graphs have none."""
        layout = cls()
        try:
            layout.compare(two, three, (2 * rows_of_a_sample, 3 * rows_of_a_sample), ())
        except _NoRows:
            return None
        return layout if layout.axes else None

    def compare(self, two: Any, three: Any, rows: tuple[int, int], path: Path) -> None:
        if isinstance(two, _ARRAYS) and isinstance(three, _ARRAYS) and _is_dense(two) and two.ndim == three.ndim:
            grown = {
                axis: sizes
                for axis, sizes in enumerate(zip(two.shape, three.shape, strict=True))
                if sizes[0] != sizes[1]
            }
            if list(grown.values()) == [rows] and not _are_positions(three):
                self.axes[path] = next(iter(grown))
            elif not grown and two.tolist() == three.tolist():
                self.common.add(path)
            else:
                raise _NoRows
        elif isinstance(two, list | tuple) and isinstance(three, list | tuple) and (len(two), len(three)) == rows:
            self.axes[path] = 0
        elif slots(two) and dict(slots(two)).keys() == dict(slots(three)).keys():
            for key, part in slots(two):
                self.compare(part, dict(slots(three))[key], rows, (*path, key))
        elif isinstance(two, (*_SCALARS, list, tuple, dict)) and not slots(two) and two == three:
            self.common.add(path)
        else:
            raise _NoRows

    @classmethod
    def along_first_axes(cls, batch: Any) -> "Layout":
        """For a batch whose samples are not known. Its tensors and its lists of text are taken to start with rows."""
        layout = cls()
        for path, part in _parts(batch, ()):
            if isinstance(part, _SCALARS) or (isinstance(part, _ARRAYS) and not part.ndim):
                layout.common.add(path)
            elif isinstance(part, list | tuple) or (isinstance(part, _ARRAYS) and _is_dense(part)):
                layout.axes[path] = 0
        return layout

    def rows(self, batch: Any) -> int | None:
        """The number of rows, if all parts of this batch are known and agree on it."""
        try:
            counts = set(self._counts(batch, ()))
        except (_NoRows, IndexError, TypeError):
            return None
        return counts.pop() if len(counts) == 1 else None

    def _counts(self, part: Any, path: Path) -> Iterator[int]:
        if path in self.axes:
            yield part.shape[self.axes[path]] if isinstance(part, _ARRAYS) else len(part)
        elif path not in self.common:
            if not slots(part):
                raise _NoRows
            for key, item in slots(part):
                yield from self._counts(item, (*path, key))

    def cut(self, part: Any, rows: slice, path: Path = ()) -> Any:
        """A batch like `part`, with copies of some of its rows."""
        if path in self.common:
            return part
        if path in self.axes:
            taken = part[(slice(None),) * axis + (rows,)] if (axis := self.axes[path]) else part[rows]
            return taken.clone(memory_format=torch.contiguous_format) if isinstance(taken, Tensor) else copy.copy(taken)
        items = {key: self.cut(item, rows, (*path, key)) for key, item in slots(part)}
        if isinstance(part, tuple):
            return retuple(part, list(items.values()))
        result = copy.copy(part)
        for key, item in items.items():
            put(result, key, item)
        return result


def _parts(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    is_text = isinstance(value, list | tuple) and all(isinstance(each, str) for each in value)
    if is_text or not slots(value):
        yield path, value
    else:
        for key, item in slots(value):
            yield from _parts(item, (*path, key))


def _is_dense(values: Any) -> bool:
    return not isinstance(values, Tensor) or (values.layout == torch.strided and not values.is_nested)


def _are_positions(values: Any) -> bool:
    """Whether the copies of one sample got rising integers from 0, such as offsets, which a part cannot keep."""
    if values.ndim != 1 or "int" not in str(values.dtype):
        return False
    return bool(values[0] == 0 and (values[1:] > values[:-1]).all())


def padded_otherwise(whole: Any, rows: int, part: Any, rows_of_part: int) -> bool:
    """Whether some tensor of rows is wider in the whole batch than in a part that was collated by itself."""
    pairs = zip(leaves(whole), leaves(part), strict=False) if isinstance(whole, Mapping | list | tuple) else ()
    return any(
        (len(one), len(other)) == (rows, rows_of_part) and one.shape[1:] != other.shape[1:]
        for one, other in pairs
        if isinstance(one, Tensor) and isinstance(other, Tensor) and _is_dense(one) and min(one.ndim, other.ndim) > 1
    )
