"""Finding where the rows of a batch affect each other, by the operators that run and not by their values.

Values can hide it: weights that are divided by their mean are all 1 until a rare class turns up.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from trainkit.tasks.calls import axes, site
from trainkit.tasks.terms import Site

_STATISTICS = {
    *("sum", "nansum", "mean", "nanmean", "count_nonzero", "std", "var", "median", "quantile", "bincount"),
    *("max", "amax", "min", "amin"),
}
_PAIRINGS = {"matmul", "mm", "cdist", "cosine_similarity", "einsum"}
_ARITHMETIC = ("add", "sub", "mul", "div", "pow", "where")  # elsewhere, a whole number is a size or an index
_TAKE_ONLY_SIZES = ("arange", "zeros", "ones", "empty", "eye", "rand", "new_")
_TO_PYTHON = "item", "__float__"
Shapes = list[tuple[Sequence[int], Sequence[int]]]  # of an operator's input and result, in each call


class _Mark(NamedTuple):
    origin: Site
    is_in_rows: bool  # otherwise it is still a statistic of the batch, as a loss is


class Mixing:
    """Follows one forward pass. `cleared` are the sites that a probe has shown to work on each row by itself."""

    def __init__(self, rows: int, cleared: Collection[str]) -> None:
        self._rows, self._cleared = rows, cleared
        self._marks: dict[int, tuple[Callable[[], Any], _Mark]] = {}
        self.shapes: dict[str, Shapes] = defaultdict(list)

    def origin_of(self, value: Any) -> Site | None:
        """Where other rows first entered the rows that this was computed from."""
        mark = self._mark_of(value)
        return mark.origin if mark and mark.is_in_rows else None

    def follow(
        self, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any, is_constant: Callable[[Tensor], bool]
    ) -> None:
        if not self._marks and name not in _STATISTICS and name not in _PAIRINGS:
            return
        given = _flat((*args, *kwargs.values()))
        marks = [(each, mark) for each in given if (mark := self._mark_of(each))]
        if name in _TO_PYTHON and marks and isinstance(result, float):
            self._marks[id(result)] = lambda: result, marks[0][1]
        results = [each for each in _flat([args[0] if name == "__setitem__" else result]) if isinstance(each, Tensor)]
        if not results or name.startswith(_TAKE_ONLY_SIZES) or name.endswith("_like"):
            return
        mark = next((each for _, each in marks if each.is_in_rows), None)
        if mark is None:
            varying = [each for each in given if isinstance(each, Tensor) and not is_constant(each)]
            rows = [each for each in varying if each.numel() > 1 and not self._mark_of(each)]
            mark = _passed_on(name, marks, args, bool(rows), results[0]) or self._new(name, args, kwargs, rows, results)
        if mark:
            self._marks |= {id(each): (weakref.ref(each), mark) for each in results}

    def _mark_of(self, value: Any) -> _Mark | None:
        found = self._marks.get(id(value))
        return found[1] if found and found[0]() is value else None

    def _new(
        self, name: str, args: Sequence[Any], kwargs: dict[str, Any], rows: list[Tensor], results: list[Tensor]
    ) -> _Mark | None:
        is_pairing = name in _PAIRINGS and len(rows) == 2 and results[0].dim() == 2
        is_statistic = name in _STATISTICS and len(rows) == 1 and _reduces_first_axis(name, args, kwargs)
        if not (is_pairing or is_statistic) or str(origin := site(name)) in self._cleared:
            return None
        shape = results[0].shape
        self.shapes[str(origin)].append((rows[0].shape, shape))
        if is_pairing and (shape[0] != shape[1] or shape[0] % self._rows):
            return None
        return _Mark(origin, is_in_rows=is_pairing)


def row_wise(whole: Mapping[str, Shapes], part: Mapping[str, Shapes]) -> set[str]:
    """The sites that give no statistic of the batch, from their calls on a batch and on a part of it.

    A statistic has the same shape for more rows. The result of a pairing grows, so only its values can show harm.
    """

    def is_statistic(place: str) -> bool:
        ones, others = whole.get(place, []), part.get(place, [])
        return ones != others and [shape for _, shape in ones] == [shape for _, shape in others]

    return {place for place in whole.keys() & part.keys() if not is_statistic(place)}


def _passed_on(
    name: str, marks: list[tuple[Any, _Mark]], args: Sequence[Any], meets_rows: bool, result: Tensor
) -> _Mark | None:
    """What becomes of the batch's statistics among an operator's arguments."""
    if name == "grad":  # the derivative of a sum over the rows, as of energies, is each row's own
        return None
    is_arithmetic = any(each in name for each in _ARITHMETIC)
    for value, mark in marks:
        is_whole_number = isinstance(value, Tensor) and not value.is_floating_point()
        if is_whole_number and not is_arithmetic and (meets_rows or not args or value is not args[0]):
            continue
        if not meets_rows:
            return mark
        is_shift = "sub" in name and "max" in mark.origin.operator  # which keeps an exponential finite
        if result.is_floating_point() and not is_shift:
            return mark._replace(is_in_rows=True)
    return None


def _reduces_first_axis(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if not args or name in ("quantile", "bincount"):
        return "dim" not in kwargs and len(args) < 3
    return not any(isinstance(each, Tensor) for each in args[1:]) and 0 in (axes(args, kwargs) or [0])


def _flat(values: Sequence[Any]) -> list[Any]:
    return [item for each in values for item in (each if isinstance(each, list | tuple) else (each,))]
