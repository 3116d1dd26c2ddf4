"""Stepping an optimizer that treats each number by itself, a slice of the parameters at a time.

A slice's state is copied to the card, updated by the optimizer's own code, and copied back. So each number crosses
once in each direction, while the next slice arrives and the last one leaves.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, optim

from trainkit.base import mapped
from trainkit.base.transfers import Copying
from trainkit.plan.offload import slice_bytes

ELEMENTWISE = {
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
}
_VECTOR = 64  # numbers; a processor may round differently in the part of a tensor that does not fill its vectors


@dataclass(frozen=True)
class _Slice:
    parameter: Tensor
    rows: slice
    state: dict[str, Any]  # the whole parameter's, as it was before the step


def can_slice(parameter: Tensor) -> bool:
    return parameter.grad is not None and parameter.grad.layout == torch.strided and parameter.numel() > 1


def without(optimizer: optim.Optimizer, parameters: Collection[Tensor]) -> optim.Optimizer:
    """An optimizer with the same state, for the other parameters."""
    rest = copy.copy(optimizer)
    rest.param_groups = [
        group | {"params": [weight for weight in group["params"] if weight not in parameters]}
        for group in optimizer.param_groups
    ]
    return rest


def step(optimizer: optim.Optimizer, parameters: Collection[Tensor]) -> None:
    """Update these parameters, as `optimizer.step()` would."""
    worker, room = copy.copy(optimizer), slice_bytes(sum(weight.nbytes for weight in parameters))
    on_card = (
        _SlicesOnCard(slices, group)
        for group in optimizer.param_groups
        for slices in _bundles(optimizer, [weight for weight in group["params"] if weight in parameters], room)
    )
    current, leaving = next(on_card, None), None
    while current:
        coming = next(on_card, None)
        current.step(worker)
        if leaving:
            leaving.join()
        leaving, current = current.send_back(optimizer), coming
    if leaving:
        leaving.join()


def _bundles(optimizer: optim.Optimizer, parameters: list[Tensor], room: int) -> Iterator[list[_Slice]]:
    """Slices of about `room` bytes together, all on one card."""
    bundle: list[_Slice] = []
    filled = 0
    for parameter in parameters:
        state, count = dict(optimizer.state[parameter]), _rows_at_once(parameter, room)
        for start in range(0, len(parameter), count):
            length = min(count, len(parameter) - start) * parameter.nbytes // len(parameter)
            if bundle and (filled + length > room or bundle[0].parameter.device != parameter.device):
                yield bundle
                bundle, filled = [], 0
            bundle.append(_Slice(parameter, slice(start, start + count), state))
            filled += length
    if bundle:
        yield bundle


def _rows_at_once(parameter: Tensor, room: int) -> int:
    width = parameter.numel() // len(parameter)
    if parameter.stride(0) != width:  # its rows are interleaved in memory
        return len(parameter)
    unit = _VECTOR // math.gcd(_VECTOR, width)
    return unit * max(1, room // (unit * width * parameter.element_size()))


class _SlicesOnCard:
    """Copies of some slices with their gradients and state, for one update."""

    def __init__(self, slices: list[_Slice], group: dict[str, Any]) -> None:
        self._group, self._card = group, slices[0].parameter.device
        self._arriving: list[tuple[Tensor, Tensor]] = []
        self._slices: dict[Tensor, _Slice] = {}  # by the tensor that stands in for each
        self._state: dict[Tensor, Any] = defaultdict(dict)
        for part in slices:
            assert part.parameter.grad is not None
            stand_in = self._to_card(part.parameter, part)
            stand_in.grad = self._to_card(part.parameter.grad, part)
            self._slices[stand_in] = part
            self._state[stand_in] = {name: self._to_card(value, part) for name, value in part.state.items()}
        self._arrival = Copying(self._arriving, self._card, "to card")

    def _to_card(self, value: Any, part: _Slice) -> Any:
        if not _is_per_element(value, part.parameter):
            return copy.deepcopy(value)  # such as the count of steps, which every slice advances
        rows = value.detach()[part.rows]
        if not mapped.is_mapped(rows):
            return rows
        self._arriving.append((torch.empty_like(rows), rows))
        return self._arriving[-1][0]

    def step(self, worker: optim.Optimizer) -> None:
        self._arrival.join()
        worker.param_groups, worker.state = [self._group | {"params": list(self._slices)}], self._state  # type: ignore[assignment]
        worker.step()

    def send_back(self, optimizer: optim.Optimizer) -> Copying:
        pairs = []
        for stand_in, part in self._slices.items():
            parameter, state = part.parameter, optimizer.state[part.parameter]
            if mapped.is_mapped(parameter):
                pairs.append((parameter.detach()[part.rows], stand_in))
            for name, value in self._state[stand_in].items():
                if not _is_per_element(value, stand_in):
                    state[name] = value
                    continue
                if state.get(name) is None:
                    state[name] = mapped.zeros_like(parameter.detach(), self._card)
                pairs.append((state[name][part.rows], value))
        return Copying(pairs, self._card, "to host")


def _is_per_element(value: Any, parameter: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == parameter.shape
