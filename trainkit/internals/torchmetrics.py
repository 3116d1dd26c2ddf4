"""Merging a metric over processes. torchmetrics' own way hangs when a process has had no rows."""

from collections.abc import Callable
from typing import Any

import torch


def _parts(metric: Any) -> list[Any]:
    return [each for each in metric.modules() if hasattr(each, "metric_state")]


def keep_local(metric: Any) -> None:
    """Stop `compute` from talking to other processes."""
    for part in _parts(metric):
        part.sync_on_compute = part._to_sync = False


def merge(metric: Any, gather: Callable[[Any], list[Any]]) -> None:
    """Replace the state with that of all processes, combined by the metric's own rules."""
    for part in _parts(metric):
        states = [state for count, state in gather((part.update_count, part.metric_state)) if count]
        for name, reduce in part._reductions.items() if states else ():
            values = [state[name] for state in states]
            if isinstance(values[0], list):
                setattr(part, name, [item for each in values for item in each])
            else:
                setattr(part, name, reduce(torch.stack(values)) if reduce else torch.stack(values))
        part._update_count = len(states)
