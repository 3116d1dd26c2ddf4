"""Torch's private interfaces that ties, offloading and pipelining need, under plain names."""

from typing import Any

from torch import Tensor, nn


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """The module's own parameters by name. Any tensor can be put in one's place here."""
    return module._parameters


def count_post_accumulate_hooks(tensor: Tensor) -> int:
    return len(tensor._post_accumulate_grad_hooks or ())


_PRIORITY_STEP = 1 << 48  # more nodes than a process ever makes


def raise_priority(node: Any, level: int) -> None:
    """Of the nodes that are ready, autograd will run those of the highest level first, and the newest among those."""
    if level:
        node._set_sequence_nr(level * _PRIORITY_STEP + node._sequence_nr() % _PRIORITY_STEP)
