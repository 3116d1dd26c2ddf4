"""Norms and scaling of tensors that are spread over devices."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainkit.base.devices import CPU
from trainkit.internals import pytorch


def by_device(tensors: Sequence[Tensor]) -> dict[torch.device, list[Tensor]]:
    groups: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.device, []).append(tensor)
    return groups


def total_norm(tensors: Sequence[Tensor]) -> Tensor:
    """The norm of tensors on several devices. It adds in their given order, so placement cannot change rounding."""
    if not tensors:
        return torch.zeros(())
    groups = by_device(tensors)
    home = next((device for device in groups if device != CPU), CPU)
    norms: dict[int, Tensor] = {}
    for group in groups.values():
        stacked = torch.stack([each.float() for each in pytorch.norms(group)]).to(home)
        norms |= dict(zip(map(id, group), stacked, strict=True))
    return torch.linalg.vector_norm(torch.stack([norms[id(tensor)] for tensor in tensors]))


def multiply(tensors: Sequence[Tensor], factor: Tensor) -> None:
    for device, group in by_device(tensors).items():
        pytorch.multiply(group, factor.to(device))
