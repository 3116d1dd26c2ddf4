"""Mapped host memory. A card is not charged for it, and what an operator reads or writes there counts as traffic."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from trainkit.internals import operators
from trainkit.sim.clock import Traffic
from trainkit.sim.counters import counters
from trainkit.sim.storage import CPU, on_device

_OVERWRITE = {"copy_", "zero_", "fill_", "index_copy_", "index_put_", "_index_put_impl_"}


def register(host: Tensor, device: torch.device) -> Tensor:
    """The same bytes, as a tensor of the card."""
    if counters.most_registered is not None and host.nbytes > counters.most_registered:
        raise OSError("out of memory")
    return on_device(host, device, charged=False)


def traffic(
    operator: Any, args: Sequence[Any], operands: Sequence[Tensor], written: Sequence[Tensor], result: Any
) -> Iterator[Traffic]:
    """What crosses between the host and the card, for the operands that are mapped."""
    for tensor in operands:
        if hasattr(tensor.untyped_storage(), "mapped_from"):
            length = operators.bytes_used(operator, args, result, tensor)
            is_written = any(tensor is target for target in written)
            if is_written:
                yield Traffic(tensor.device, CPU, length)
            if not (is_written and operator._opname in _OVERWRITE):
                yield Traffic(CPU, tensor.device, length)
