"""Copies of tensors on other devices, made once and kept true to their originals."""

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor


def transfer(tensor: Tensor, device: torch.device) -> Tensor:
    """A differentiable copy. Only one to the host makes the host wait."""
    if tensor.is_cpu and device.type == "cuda" and tensor.layout == torch.strided:
        tensor = tensor.contiguous().pin_memory()  # from pageable memory the copy would block
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type in ("cuda", "sim"))


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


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
        if copy is None or copy.original_version != _version(tensor):
            return None
        needs_graph = tensor.requires_grad and torch.is_grad_enabled()
        return None if needs_graph and not copy.tensor.requires_grad else copy.tensor

    def on(self, tensor: Tensor, device: torch.device) -> Tensor:
        found = self.find(tensor, device)
        if found is None:
            found, key = transfer(tensor, device), (id(tensor), device)
            original = weakref.ref(tensor, lambda _: self._copies.pop(key, None))
            self._copies[key] = _Copy(original, found, _version(tensor), _version(found))
        return found

    def write_back(self) -> dict[int, Tensor]:
        """Repeat in-place changes to copies on their originals. Returns those, by the id of the copy."""
        changed = {}
        for copy in list(self._copies.values()):
            if copy.version != _version(copy.tensor) and (original := copy.original()) is not None:
                changed[id(copy.tensor)] = original.copy_(copy.tensor)
                copy.original_version, copy.version = _version(original), _version(copy.tensor)
        return changed
