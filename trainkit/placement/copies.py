"""Copies of tensors on other devices, made once and kept true to their originals."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainkit.base.transfers import CARDS, send
from trainkit.internals.pytorch import is_plain_autograd, version


def transfer(tensor: Tensor, device: torch.device) -> Tensor:
    """A differentiable copy. Only one to the host makes the host wait."""
    goes_to_card = tensor.is_cpu and device.type in CARDS and tensor.layout == torch.strided
    if goes_to_card and tensor.requires_grad and is_plain_autograd():
        return _ToCard.apply(tensor, device)
    return send(tensor, device)


class _ToCard(torch.autograd.Function):
    """A copy to a card, whose gradient returns into a reused pinned buffer. With `to`, it would be pageable."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, card: torch.device) -> Tensor:
        ctx.card = card
        return send(tensor, card)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        on_host = grad.to("cpu", non_blocking=grad.layout == torch.strided)
        torch.get_device_module(ctx.card).current_stream(ctx.card).synchronize()
        return on_host, None


@dataclass
class _Copy:
    original: "weakref.ref[Tensor]"
    tensor: Tensor
    original_version: int
    version: int


class Copies:
    """The copies that routing has made. Each lasts as long as its original, and at most for one forward pass."""

    def __init__(self) -> None:
        self.transfer: Callable[[Tensor, torch.device], Tensor] = transfer  # a pipeline has its own
        self._copies: dict[tuple[int, torch.device], _Copy] = {}

    def clear(self) -> None:
        self._copies.clear()

    def find(self, tensor: Tensor, device: torch.device) -> Tensor | None:
        if tensor.device == device:
            return tensor
        copy = self._copies.get((id(tensor), device))
        if copy is None or copy.original_version != version(tensor):
            return None
        needs_graph = tensor.requires_grad and torch.is_grad_enabled()
        return None if needs_graph and not copy.tensor.requires_grad else copy.tensor

    def on(self, tensor: Tensor, device: torch.device) -> Tensor:
        found = self.find(tensor, device)
        if found is None:
            found, key = self.transfer(tensor, device), (id(tensor), device)
            original = weakref.ref(tensor, lambda _: self._copies.pop(key, None))
            self._copies[key] = _Copy(original, found, version(tensor), version(found))
        return found

    def write_back(self) -> dict[int, Tensor]:
        """Repeat in-place changes to copies on their originals. Returns those, by the id of the copy."""
        changed = {}
        for copy in list(self._copies.values()):
            if copy.version != version(copy.tensor) and (original := copy.original()) is not None:
                changed[id(copy.tensor)] = original.copy_(self.transfer(copy.tensor, original.device))
                copy.original_version, copy.version = version(original), version(copy.tensor)
        return changed
