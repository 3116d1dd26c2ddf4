"""Mapped host memory. A card is not charged for it, and what an operator reads or writes there counts as traffic."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainkit.sim.counters import counters
from trainkit.sim.storage import CPU, on_device

_OVERWRITE = {"copy_", "zero_", "fill_", "index_copy_", "index_put_", "_index_put_impl_"}
_GATHER = {"index", "index_select", "gather"}
_GATHER_BAGS = {"_embedding_bag", "_embedding_bag_forward_only"}
_SCATTER = {"index_copy_": 3, "index_add_": 3, "index_put_": 2, "_index_put_impl_": 2}  # the place of the values


def register(host: Tensor, device: torch.device) -> Tensor:
    """The same bytes, as a tensor of the card."""
    if counters.most_registered is not None and host.nbytes > counters.most_registered:
        raise OSError("out of memory")
    return on_device(host, device, charged=False)


def count(name: str, args: Sequence[Any], operands: Sequence[Tensor], written: Sequence[Tensor], result: Any) -> None:
    for tensor in operands:
        if hasattr(tensor.untyped_storage(), "mapped_from"):
            length = _bytes_used(name, args, result) if args and tensor is args[0] else tensor.nbytes
            is_written = any(tensor is each for each in written)
            if is_written:
                counters.copied(tensor.device, CPU, length)
            if not (is_written and name in _OVERWRITE):
                counters.copied(CPU, tensor.device, length)


def _bytes_used(name: str, args: Sequence[Any], result: Any) -> int:
    """Of the first argument."""
    if name in _GATHER:
        return result.nbytes
    if name in _GATHER_BAGS:
        return args[1].numel() * args[0].shape[1] * args[0].element_size()
    return args[_SCATTER.get(name, 0)].nbytes
