"""Norms and scaling of tensors that are spread over devices."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainkit.base.devices import CPU
from trainkit.base.shards import division_of
from trainkit.internals import pytorch


def _by_device(tensors: Sequence[Tensor]) -> dict[torch.device, list[Tensor]]:
    groups: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.device, []).append(tensor)
    return groups


def total_norm(tensors: Sequence[Tensor]) -> Tensor:
    """The norm of tensors on several devices. It adds in their given order, so placement cannot change rounding.

    For the gradients of sharded weights it is that of all their rows, so every process must then call it.
    """
    if not tensors:
        return torch.zeros(())
    if divided := [each for each in tensors if division_of(each)]:
        return _with_other_processes(divided, [each for each in tensors if not division_of(each)])
    return _norm(tensors)


def _with_other_processes(divided: Sequence[Tensor], replicated: Sequence[Tensor]) -> Tensor:
    division = division_of(divided[0])
    assert division
    square = division.sum(_norm(divided).square())
    return (square + total_norm(replicated).square().to(square.device)).sqrt()


def _norm(tensors: Sequence[Tensor]) -> Tensor:
    groups = _by_device(tensors)
    home = next((device for device in groups if device != CPU), CPU)
    norms: dict[int, Tensor] = {}
    for group in groups.values():
        stacked = torch.stack([each.float() for each in pytorch.norms(group)]).to(home)
        norms |= dict(zip(map(id, group), stacked, strict=True))
    return torch.linalg.vector_norm(torch.stack([norms[id(tensor)] for tensor in tensors]))


def multiply(tensors: Sequence[Tensor], factor: Tensor | float) -> None:
    for device, group in _by_device(tensors).items():
        pytorch.multiply(group, factor.to(device) if isinstance(factor, Tensor) else factor)
