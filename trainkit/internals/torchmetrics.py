"""Merging a metric over processes. torchmetrics' own way hangs when a process has had no rows."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

_AGGREGATIONS = {"MeanMetric": "mean", "SumMetric": "sum", "MaxMetric": "max", "MinMetric": "min"}


def metrics_in(module: Any) -> dict[str, Any]:
    return {path: each for path, each in module.named_modules() if is_metric(each)}


def parts_in(module: Any) -> set[Any]:
    """The modules that are metrics, collections of them, or inside one."""
    whole = (each for each in module.modules() if is_metric(each) or hasattr(type(each), "compute_groups"))
    return {part for each in whole for part in each.modules()}


def is_metric(value: Any) -> bool:
    return hasattr(type(value), "update_count")


def keep_local(metric: Any) -> None:
    """Stop `compute` from talking to other processes."""
    for part in metrics_in(metric).values():
        part.sync_on_compute = part._to_sync = False


def batch_value(metric: Any) -> Any:
    """What its last call returned, or None if it was only updated."""
    return metric._forward_cache


def state_of(metric: Any) -> tuple[int, dict[str, Any]]:
    return metric.update_count, metric.metric_state


def merge(metric: Any, gather: Callable[[Any], list[Any]]) -> None:
    """Replace the state with that of all processes."""
    for part in metrics_in(metric).values():
        combine(part, gather(state_of(part)))


def combine(metric: Any, counted: list[tuple[int, dict[str, Any]]]) -> None:
    """Replace the state with some results of `state_of`, combined by the metric's own rules."""
    states = [state for count, state in counted if count]
    for name, reduce in metric._reductions.items() if states else ():
        values = [state[name] for state in states]
        if isinstance(values[0], list):
            setattr(metric, name, [item for each in values for item in each])
        else:
            setattr(metric, name, reduce(torch.stack(values)) if reduce else torch.stack(values))
    metric._update_count, metric._computed = sum(count for count, _ in counted), None


def restore(metric: Any, counted: tuple[int, dict[str, Any]]) -> None:
    """Take back one result of `state_of`, as it was."""
    metric._update_count, metric._computed = counted[0], None
    for name, value in counted[1].items():
        setattr(metric, name, value)


def has_returned(metric: Any, value: Any) -> bool:
    """Whether this is the very tensor that its last call or `compute` gave."""
    return metric._forward_cache is value or metric._computed is value


@contextlib.contextmanager
def emptied(metric: Any) -> Iterator[list[Any]]:
    """Within the block it starts from nothing, and keeps to its process. Yields it and the metrics inside it."""
    kept = [(member, dict(vars(member))) for member in metrics_in(metric).values()]
    for member, _ in kept:
        vars(member).update({name: [] for name, value in member.metric_state.items() if isinstance(value, list)})
    metric.reset()
    keep_local(metric)
    yield [member for member, _ in kept]
    for member, attributes in kept:
        vars(member).update(attributes)


def aggregation(metric: Any) -> str | None:
    """How it combines the numbers that it is given, if it does nothing else."""
    return _AGGREGATIONS.get(type(metric).__name__) if type(metric).__module__ == "torchmetrics.aggregation" else None


def aggregated(metric: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, str, Any] | None:
    """If these arguments of `update` give such a metric one number: that, the `aggregation`, and its weight."""
    given = dict(zip(("value", "weight"), args, strict=False)) | kwargs
    reduction = aggregation(metric)
    if reduction and all(isinstance(each, int | float) or getattr(each, "ndim", 1) == 0 for each in given.values()):
        return given["value"], reduction, given.get("weight")
    return None
