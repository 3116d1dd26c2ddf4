"""Copying weights from host memory to their card, each while the one before it is in use."""

from collections.abc import Hashable

import torch
from torch import Tensor

from trainkit.base.transfers import Copying


class Fetcher:
    """Copies weights to the card early, in the order that it has learnt. Call `restart` when any may have changed."""

    def __init__(self, limit: int) -> None:
        """Weights of more than `limit` bytes are not fetched early."""
        self._limit = limit
        self._successors: dict[Hashable, Tensor | None] = {}  # by the two weights before each
        self._recent: tuple[Hashable, ...] = ()
        self._early: tuple[Hashable, Tensor, Copying] | None = None

    def restart(self) -> None:
        self._recent, self._early = (), None

    def fetch(self, weight: Tensor, look_ahead: bool = True) -> Tensor:
        """A copy with the same strides, so that torch picks the kernels that it would for a resident weight."""
        if not weight.numel():
            return weight
        extent = 1 + sum((length - 1) * stride for length, stride in zip(weight.shape, weight.stride(), strict=True))
        memory = weight.detach().as_strided([extent], [1])
        # A bias or a scale takes no time, and the matrix after it should not wait its turn.
        copy = self._in_turn(memory) if look_ahead and weight.dim() > 1 else memory.clone()
        return copy.as_strided(weight.shape, weight.stride())

    def _in_turn(self, memory: Tensor) -> Tensor:
        early, self._early = self._early, None
        if early and early[0] == _key(memory):
            _, copy, copying = early
            copying.join()
        else:
            copy = memory.clone()
        if self._recent:
            self._successors[self._recent] = memory if memory.nbytes <= self._limit and not memory.is_cpu else None
        self._recent = *self._recent[-1:], _key(memory)
        if (coming := self._successors.get(self._recent)) is not None:
            target = torch.empty_like(coming)
            self._early = _key(coming), target, Copying([(target, coming)], coming.device, "to card")
        return copy


def _key(memory: Tensor) -> Hashable:
    return memory.data_ptr(), len(memory), memory.dtype
