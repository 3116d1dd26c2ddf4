"""Summing a small model's gradients in one round between the processes.

A backward pass this short has nothing to overlap with, and gloo's all_reduce takes several rounds.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainkit.base.world import World

_MOST = 1 << 20  # bytes that one process receives


def are_small(parameters: Sequence[Tensor], world: World) -> bool:
    are_alike = all(each.is_cpu and each.dtype == torch.float32 and each.is_contiguous() for each in parameters)
    return bool(parameters) and are_alike and sum(each.nbytes for each in parameters) * world.size <= _MOST


class OneRound:
    """Each process sends its gradients to every other, and adds up what it gets in the order of the ranks."""

    is_last_backward = False

    def __init__(self, parameters: Sequence[Tensor], numbers: int, world: World) -> None:
        sizes = [*(each.numel() for each in parameters), numbers]
        self._sum, received = torch.zeros(sum(sizes)), torch.zeros(world.size, sum(sizes))
        self._exchange, rows = functools.partial(world.exchange, self._sum.numpy(), received.numpy()), received.unbind()
        self._first_two, self._others = rows[:2], rows[2:]
        *parts, self._numbers = self._sum.split(sizes)
        self._sums = {each: part.view_as(each).data for each, part in zip(parameters, parts, strict=True)}

    def take_rest(self) -> set[Tensor]:
        taken = set()
        for parameter, own in self._sums.items():
            if (gradient := parameter.grad) is None or gradient.is_sparse:
                own.zero_()
            else:
                own.copy_(gradient.detach())
                parameter.grad = None
                taken.add(parameter)
        return taken

    def finish(self, numbers: list[float]) -> tuple[list[float], dict[Tensor, Any]]:
        self._numbers.numpy()[:] = numbers
        self._exchange()
        torch.add(*self._first_two, out=self._sum)
        for each in self._others:
            self._sum += each
        return self._numbers.tolist(), self._sums

    def close(self) -> None:
        pass
