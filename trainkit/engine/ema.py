"""`trainer.ema`: an exponential moving average of the trained weights, on a device of its own."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn


class EMA:
    def __init__(self, weights: Mapping[str, nn.Parameter], decay: float, device: torch.device) -> None:
        """The average starts at the weights. It has at least 32 bits, since 16 would lose its small steps."""
        self._weights, self._decay = weights, decay
        self._values = {
            name: each.detach().to(device, torch.promote_types(each.dtype, torch.float32), copy=True)
            for name, each in weights.items()
        }

    @torch.no_grad()
    def update(self) -> None:
        for name, value in self._values.items():
            value.lerp_(self._weights[name].to(value), 1 - self._decay)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Put the average into the model for the block. The model's own weights wait on the average's device."""
        own = {name: self._weights[name].detach().to(each.device, copy=True) for name, each in self._values.items()}
        try:
            self._give(self._values)
            yield
        finally:
            self._give(own)

    @torch.no_grad()
    def _give(self, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            self._weights[name].copy_(value)

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self._values)

    def load_state_dict(self, saved: Mapping[str, Any], decode: Callable[[Any], Any]) -> None:
        for name in self._values.keys() & saved.keys():
            self._values[name].copy_(decode(saved[name]))
