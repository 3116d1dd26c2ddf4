"""Copies between the host and a card that make neither wait for the other's queue."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainkit.base.devices import simulator

CARDS = "cuda", "sim"  # the types of device that have pinned memory and streams


def pinned_empty(shape: Sequence[int], dtype: torch.dtype, card: torch.device) -> Tensor:
    """An empty pinned tensor. Torch's allocator reuses its memory once the copies that read it are done."""
    if card.type == "sim":
        return simulator().pinned_like(torch.empty(shape, dtype=dtype, device="meta"))
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """As `tensor.to(device)`. A host tensor may be changed or freed as soon as this returns."""
    if not (tensor.is_cpu and device.type in CARDS and tensor.layout == torch.strided):
        return tensor.to(device)
    if not tensor.is_pinned():  # from pageable memory, the copy would wait for all of the card's work
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    runtime, side = torch.get_device_module(device), side_stream(device, "inputs")
    with runtime.stream(side):
        sent = tensor.to(device, non_blocking=True)
    copied, main = side.record_event(), runtime.current_stream(device)
    main.wait_event(copied)
    sent.record_stream(main)
    copied.synchronize()  # only for this copy, which is quicker than making another on the host
    return sent


@functools.cache
def side_stream(card: torch.device, purpose: str) -> Any:
    return torch.get_device_module(card).Stream(card)


class Copying:
    """Copies between tensors of one card, mapped or not, that overlap with the work which is queued after them."""

    _pairs: Sequence[tuple[Tensor, Tensor]] = ()

    def __init__(self, pairs: Sequence[tuple[Tensor, Tensor]], card: torch.device, purpose: str) -> None:
        """Each pair is a target and its source. Copies for one purpose run in turn."""
        self._runtime, self._card, side = torch.get_device_module(card), card, side_stream(card, purpose)
        side.wait_stream(self._runtime.current_stream(card))
        with self._runtime.stream(side):
            for target, source in pairs:
                target.copy_(source)
        self._done = side.record_event()
        self._pairs = pairs  # or the allocator could hand their memory out again too early

    def join(self) -> None:
        """Later work on the card waits for the copies. The host does not."""
        if self._pairs:
            self._runtime.current_stream(self._card).wait_event(self._done)
            self._pairs = ()

    __del__ = join


class PendingScalar:
    """A tensor on its way to the host. Reading it waits only for the work that was queued before it."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._event = tensor.detach(), None
        if not tensor.is_cpu and tensor.device.type in CARDS:
            self._tensor = self._tensor.to("cpu", non_blocking=True)
            self._event = torch.get_device_module(tensor.device).current_stream(tensor.device).record_event()

    def read(self) -> Any:
        if self._event:
            self._event.synchronize()
        return self._tensor.tolist()
