"""Tied parameters whose modules are on different devices.

The parameter stays one, on the device of the first module that holds it. While another module runs, it has a replica
on its own device in that place. So optimizers, clipping and checkpoints never meet a replica, and none can be stale.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.internals import cards, pytorch

Transfer = Callable[[Tensor, torch.device], Tensor]


@dataclass
class _Replica:
    values: Tensor
    version: int  # of the parameter, when it was copied
    grad: Tensor | None = None


class KeptReplicas:
    """The replicas of one training step. Each is copied once, and sums its own gradient over the micro-batches."""

    active: "KeptReplicas | None" = None

    def __init__(self) -> None:
        self.collecting = False  # whether the trainer's own backward pass is running
        self._replicas: dict[tuple[Tensor, torch.device], _Replica] = {}

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Run all passes of a step inside. At the end, each replica's gradient is added to its parameter's."""
        KeptReplicas.active = self
        try:
            yield
        finally:
            KeptReplicas.active = None
            replicas, self._replicas = self._replicas, {}
        for (parameter, _), replica in replicas.items():
            if replica.grad is not None:
                parameter.backward(replica.grad.to(parameter.device))

    def of(self, parameter: Tensor, device: torch.device, transfer: Transfer) -> Tensor:
        replica = self._replicas.get((parameter, device))
        if replica is None or replica.version != pytorch.version(parameter):
            values, grad = transfer(parameter.detach(), device), replica.grad if replica else None
            replica = self._replicas[parameter, device] = _Replica(values, pytorch.version(parameter), grad)
        return _Replicate.apply(parameter, replica.values, self)

    def collect(self, parameter: Tensor, grad: Tensor) -> bool:
        """Keep a replica's gradient for the end of the step, unless someone wants to see it now."""
        if not self.collecting or not pytorch.is_whole_backward() or grad.is_sparse:
            return False
        replica = self._replicas[parameter, grad.device]
        replica.grad = grad.clone() if replica.grad is None else replica.grad.add_(grad)
        return True


class _Replicate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, values: Tensor, kept: KeptReplicas) -> Tensor:
        ctx.parameter, ctx.kept = parameter, kept
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        return None if ctx.kept.collect(ctx.parameter, grad) else grad.to(ctx.parameter.device), None, None


@contextlib.contextmanager
def replicated(module: nn.Module, device: torch.device, transfer: Transfer) -> Iterator[None]:
    """Inside, the module's own parameters are all on this device."""
    slots = cards.parameter_slots(module)
    originals = {name: weight for name, weight in slots.items() if weight is not None and weight.device != device}
    replicas = {name: _replica_of(weight, device, transfer) for name, weight in originals.items()}
    versions = {name: pytorch.version(replica) for name, replica in replicas.items()}
    slots.update(replicas)
    try:
        yield
    finally:
        slots.update(originals)
    with torch.no_grad():
        for name, replica in replicas.items():
            if pytorch.version(replica) != versions[name]:  # as an embedding with `max_norm` does
                originals[name].copy_(replica)


def _replica_of(parameter: Tensor, device: torch.device, transfer: Transfer) -> Tensor:
    kept = KeptReplicas.active
    if kept and pytorch.is_plain_autograd() and not pytorch.has_gradient_hooks(parameter):
        return kept.of(parameter, device, transfer)
    return transfer(parameter, device)
