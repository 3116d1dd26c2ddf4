"""`trainer.ema`: an exponential moving average of the trained weights, on a device of its own."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.base.shards import StateRows, division_of, own_rows


class EMA:
    def __init__(self, model: nn.Module, decay: float, device: torch.device) -> None:
        self._model, self._decay, self._device = model, decay, device
        self._weights: dict[str, Tensor] = {}
        self._values: dict[str, Tensor] = {}

    def set_parameters(self, parameters: Collection[nn.Parameter]) -> None:
        """An average starts at its weight. It has at least 32 bits, since 16 would lose its small steps."""
        wanted, saved = set(parameters), reversed(self._model.state_dict(keep_vars=True).items())
        names = {own_rows(each): name for name, each in saved if isinstance(each, Tensor) and own_rows(each) in wanted}
        known = {self._weights[name]: value for name, value in self._values.items()}
        self._weights = {name: each for each, name in reversed(names.items())}
        for each in names.keys() - known.keys():
            known[each] = each.detach().to(self._device, torch.promote_types(each.dtype, torch.float32), copy=True)
        self._values = {name: known[each] for name, each in self._weights.items()}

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

    def state_dict(self) -> dict[str, Tensor | StateRows]:
        return {
            name: StateRows(name, "average", each) if division_of(self._weights[name]) else each
            for name, each in self._values.items()
        }

    def load_state_dict(self, saved: Mapping[str, Any], decode: Callable[..., Any]) -> None:
        for name in self._values.keys() & saved.keys():
            value = decode(saved[name], division_of(self._weights[name]))
            if value.shape == self._values[name].shape:  # or its module is yet to be replaced
                self._values[name].copy_(value)
