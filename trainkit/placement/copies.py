"""Copies of tensors on other devices, made once and kept true to their originals."""

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from trainkit.internals.pytorch import version


def transfer(tensor: Tensor, device: torch.device) -> Tensor:
    """A differentiable copy. Only one to the host makes the host wait."""
    if not (tensor.is_cpu and device.type in ("cuda", "sim") and tensor.layout == torch.strided):
        return tensor.to(device)
    # From pageable memory the copy would block. It reads its source later, so that must be memory of our own:
    # a tensor that is pinned already may be changed or freed by its owner in the meantime.
    staged = (tensor.clone() if tensor.is_pinned() else tensor.contiguous()).pin_memory()
    return staged.to(device, non_blocking=True)


@dataclass
class _Copy:
    original: "weakref.ref[Tensor]"
    tensor: Tensor
    original_version: int
    version: int


class Copies:
    """A copy lasts as long as its original, and at most for one forward pass."""

    def __init__(self) -> None:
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
            found, key = transfer(tensor, device), (id(tensor), device)
            original = weakref.ref(tensor, lambda _: self._copies.pop(key, None))
            self._copies[key] = _Copy(original, found, version(tensor), version(found))
        return found

    def write_back(self) -> dict[int, Tensor]:
        """Repeat in-place changes to copies on their originals. Returns those, by the id of the copy."""
        changed = {}
        for copy in list(self._copies.values()):
            if copy.version != version(copy.tensor) and (original := copy.original()) is not None:
                changed[id(copy.tensor)] = original.copy_(copy.tensor)
                copy.original_version, copy.version = version(original), version(copy.tensor)
        return changed
