"""A whole batch's number, from those that a step computed on the batch's parts."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from trainkit.base.world import World
from trainkit.engine.accumulator import Tally
from trainkit.engine.pooling import Pools
from trainkit.tasks.terms import Terms


class Part(NamedTuple):
    """Its numbers are tensors until the batch is settled."""

    value: Any
    terms: Terms
    reduction: str  # how the parts combine if the terms do not say
    weight: Any  # for a mean of that kind
    default_weight: float = 0.0  # which it would have without a size
    size: Any = None  # the `batch_size` of `self.log`, or the weight for a MeanMetric
    metric: tuple[str, Any] | None = None  # the path of the metric that gave the value, and its state for this part


def pooled(parts: Sequence[Part]) -> tuple[float, bool]:
    """The number, and whether it is known to be the whole batch's."""
    values, reduction = [each.value for each in parts], parts[0].reduction
    if _have_known_terms(parts) and not (reduction == "sum" and all(map(_is_mean_times_count, parts))):
        pools, rows = Pools(), sum(each.weight for each in parts)
        for part in parts:
            pools.add({"": part.terms}, part.weight, rows)
        value = pools.read(World(), totals=True)[""]
        if not math.isnan(value):  # a mean over nothing may have been given a value, by a floor under its count
            return value, True
    if reduction != "sum" and len(set(values)) == 1:
        return values[0], True
    value = Tally(reduction, [(each.value, each.weight) for each in parts]).fold().entries[0][0]
    return value, reduction != "mean" or parts[0].size is not None or math.isnan(value)


def _have_known_terms(parts: Sequence[Part]) -> bool:
    kinds = {kind for each in parts for kind in _kinds(each.terms)}
    return bool(kinds - {"constant", "function"}) and "unknown" not in kinds and any(each.weight for each in parts)


def _kinds(terms: Terms) -> list[str]:
    return [kind for term in terms for kind in (term.kind, *_kinds(sum(term.inner, ())))]


def _is_mean_times_count(part: Part) -> bool:
    """As `loss * len(batch)` is, which makes it a sum."""
    return all(term.factors and term.factors[-1] in (term.over, part.weight) for term in part.terms)
