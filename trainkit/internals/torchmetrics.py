"""Merging a metric over processes. torchmetrics' own way hangs when a process has had no rows."""

from collections.abc import Callable
from typing import Any

import torch


def metrics_in(module: Any) -> dict[str, Any]:
    return {path: each for path, each in module.named_modules() if is_metric(each)}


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
