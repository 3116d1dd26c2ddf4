"""What the engine needs of an optimizer, and several of them as one."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor


class Optimizer(Protocol):
    """Dense parameters with a torch optimizer, or tables with a row-wise rule."""

    def zero_grad(self) -> None: ...

    def unchecked_gradients(self) -> list[tuple[str, Tensor]]:
        """Its gradients by name, without those that it already knows to be finite."""

    def norm(self) -> Tensor | None:
        """The norm of its gradients, over all devices and processes."""

    def step(self, scale: Tensor | None = None) -> None:
        """Update, with the gradients multiplied by `scale`."""

    def advance(self) -> None:
        """Move its schedule on, once all optimizers have stepped."""

    def rates(self) -> dict[str, float]: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, saved: dict[str, Any], decode: Callable[..., Any]) -> None:
        """`saved` is still encoded, so that large tensors can pass through the host one at a time."""


class Optimizers:
    def __init__(self, named: Mapping[str, Optimizer]) -> None:
        """The names are keys in a checkpoint."""
        self.named, self._all = named, list(named.values())

    def zero_grad(self) -> None:
        for each in self._all:
            each.zero_grad()

    def unchecked_gradients(self) -> list[tuple[str, Tensor]]:
        return [pair for each in self._all for pair in each.unchecked_gradients()]

    def norm(self) -> Tensor:
        norms = [norm for each in self._all if (norm := each.norm()) is not None] or [torch.zeros(())]
        return functools.reduce(lambda one, other: torch.hypot(one, other.to(one.device)), norms)

    def step(self, scale: Tensor | None = None) -> None:
        for each in self._all:
            each.step(scale)
        self.advance()

    def advance(self) -> None:
        for each in self._all:
            each.advance()

    def rates(self) -> dict[str, float]:
        return {name: rate for each in self._all for name, rate in each.rates().items()}

    def state_dict(self) -> dict[str, Any]:
        return {name: each.state_dict() for name, each in self.named.items()}

    def load_state_dict(self, saved: dict[str, Any], decode: Callable[..., Any]) -> None:
        for name, each in self.named.items():
            if name in saved:
                each.load_state_dict(saved[name], decode)
