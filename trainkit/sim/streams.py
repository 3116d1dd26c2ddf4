"""Pinned memory and queued copies, for strict simulation. Everything happens as late as CUDA would allow.

A copy to a card reads its pinned source when the card first needs the result. A copy to the host arrives when the
host next waits for that card. Freed pinned memory is overwritten at once, as if it had been handed out again.
"""

import itertools
import threading
import weakref
from dataclasses import dataclass, field

import torch
from torch import Tensor

from trainkit.sim.storage import CPU, aliasing, on_host, storage_at

GARBAGE = 0xFF  # NaN, as a float of any width
_lock = threading.RLock()
_tickets = itertools.count()
_blocks: "weakref.WeakValueDictionary[int, _Block]" = weakref.WeakValueDictionary()  # by address


@dataclass(eq=False)
class _Block:
    memory: Tensor
    guarded: int = 0  # queued copies that the allocator knows of

    def holds(self, tensor: Tensor) -> bool:
        return 0 <= tensor.untyped_storage().data_ptr() - self.memory.data_ptr() < len(self.memory)

    def free(self) -> None:
        if not self.guarded:
            self.memory.numpy().fill(GARBAGE)


@dataclass(eq=False)
class _Copy:
    """Both tensors are aliases on the host, which keep memory alive but not in use."""

    source: Tensor
    target: Tensor
    block: _Block
    is_guarded: bool
    to_card: bool
    read: Tensor | None = None  # what the source held when the copy ran
    ticket: int = field(default_factory=lambda: next(_tickets))

    def run(self) -> None:
        if self.read is None:
            self.read = self.source.clone()
            self.target.copy_(self.read)

    def finish(self) -> None:
        self.run()
        self.block.guarded -= self.is_guarded
        if self.to_card and self.read is not None and not _same_bits(self.source, self.read):
            raise RuntimeError(
                "sim error: pinned memory was changed or reused while its copy to a card was still queued. "
                "A real card may have read either value."
            )


_queues: dict[int, list[_Copy]] = {}  # by card


def _same_bits(one: Tensor, other: Tensor) -> bool:
    return torch.equal(*(tensor.contiguous().view(-1).view(torch.uint8) for tensor in (one, other)))


def reset() -> None:
    with _lock:
        for copy in itertools.chain(*_queues.values()):
            copy.run()
        _queues.clear()


def pinned_like(tensor: Tensor) -> Tensor:
    """New pinned memory, full of garbage."""
    length = max(1, tensor.numel()) * tensor.element_size()
    block = _Block(torch.full((length,), GARBAGE, dtype=torch.uint8, device=CPU))
    storage = storage_at(block.memory.data_ptr(), CPU, length)
    storage.block = _blocks[block.memory.data_ptr()] = block
    weakref.finalize(storage, block.free)
    return aliasing(storage, torch.empty_like(tensor, device="meta"))


def _block_of(tensor: Tensor) -> _Block | None:
    if not tensor.is_cpu or tensor.layout != torch.strided:
        return None
    return next((block for block in list(_blocks.values()) if block.holds(tensor)), None)


def is_pinned(tensor: Tensor) -> bool:
    return _block_of(tensor) is not None


def queue(source: Tensor, target: Tensor) -> None:
    """One of the two is pinned, and the other is on a card."""
    host, card = (source, target) if source.is_cpu else (target, source)
    block, storage = _block_of(host), host.untyped_storage()
    assert block is not None
    alias = aliasing(storage_at(storage.data_ptr(), CPU, storage.nbytes()), host)
    # CUDA's allocator knows a block by its storage. A tensor that has been through NumPy has another one.
    is_guarded = hasattr(storage, "block")
    with _lock:
        deliver(card)
        ends = (alias, on_host(card)) if host is source else (on_host(card).clone(), alias)
        block.guarded += is_guarded
        _queues.setdefault(card.device.index, []).append(_Copy(*ends, block, is_guarded, host is source))


def deliver(tensor: Tensor) -> None:
    """A card is about to use this tensor, so the copies into it must run."""
    if tensor.layout != torch.strided or not _queues.get(tensor.device.index):
        return
    with _lock:
        waiting, address = _queues[tensor.device.index], tensor.untyped_storage().data_ptr()
        for copy in (
            queued for queued in waiting if queued.to_card and queued.target.untyped_storage().data_ptr() == address
        ):
            for earlier in waiting[: waiting.index(copy)]:
                if not earlier.to_card and earlier.block is copy.block:
                    earlier.run()
            copy.run()


def now() -> int:
    return next(_tickets)


def wait(card: int, until: int | None = None) -> None:
    """The host waits for a card: for all that is queued, or for what was queued before a moment."""
    with _lock:
        waiting = _queues.get(card, [])
        while waiting and (until is None or waiting[0].ticket < until):
            waiting.pop(0).finish()
