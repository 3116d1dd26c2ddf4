"""Dividing a micro-batch's graph into stages, so that its backward pass takes one after the other."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainkit.internals import cards
from trainkit.pipeline.crossing import crossing_at
from trainkit.plan.pipeline import Flow, lags_of


def divide(loss: Tensor, before_stage: Callable[[int], None]) -> dict[torch.device, int]:
    """Returns each device's lag, and has the backward pass call `before_stage(lag)` before it works there.

    The graph stays whole, and each device's nodes keep their order. So every gradient is summed as in a pass that
    nothing has touched, which matters to its last bits.
    """
    devices, flows = _survey(loss)
    lags = lags_of({loss.device, *devices.values()}, flows)
    longest = max(lags.values())
    for node, device in devices.items():
        cards.raise_priority(node, longest - lags[device])
        if crossing_at(node):
            node.register_prehook(functools.partial(_announce, before_stage, lags[device]))
    return lags


def _announce(before_stage: Callable[[int], None], lag: int, _: Any) -> None:
    before_stage(lag)


def _survey(loss: Tensor) -> tuple[dict[Any, torch.device], set[Flow]]:
    """The device of each node of the graph but its leaves, and the pairs of devices between which values flow."""
    devices: dict[Any, torch.device] = {}
    flows: set[Flow] = set()
    pending = [(loss.grad_fn, loss.device)]
    while pending:
        node, device = pending.pop()
        if node is None or not (inputs := node.next_functions):
            continue
        if crossing := crossing_at(node):
            flows.add((crossing.source, device))
            device = crossing.source
        if node not in devices:
            devices[node] = device
            pending += [(source, device) for source, _ in inputs]
        elif devices[node] != device:  # a copy that routing did not see, so the two devices must be one stage
            flows |= {(device, devices[node]), (devices[node], device)}
    return devices, flows
