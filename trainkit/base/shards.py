"""Tensors whose rows are divided among the processes, and how a component shows a checkpoint its part of one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")
DIVISION, OWN_ROWS = "_division", "_own_rows"  # attributes of tensors


@dataclass(frozen=True)
class Shard:
    name: str  # in the model's state dict
    shape: tuple[int, ...]  # of the whole tensor
    offset: int  # the first row that this process holds
    values: Tensor
    state: Mapping[str, Tensor]  # of the optimizer, each with an entry for each row
    facts: Mapping[str, Any]  # plain values for the manifest, the same in every process

    @property
    def rows(self) -> range:
        return range(self.offset, self.offset + len(self.values))

    @property
    def parts(self) -> dict[str, Tensor]:
        return {"weight": self.values.detach(), **self.state}


@dataclass(frozen=True)
class Division:
    """How a weight under `parallel.shard` is divided. Its rows here and their gradient carry this."""

    name: str  # in the model's state dict
    shape: tuple[int, ...]
    rows: range
    is_first_copy: bool  # with `parallel.shard_size`, other groups of processes hold the same rows
    group: Any  # the processes that together hold all rows

    def whole(self, own: Tensor) -> Tensor:
        """Put together a tensor that is divided like the weight. Every process calls this, and `sum`."""
        processes = self.group.size()
        padded = own.new_zeros(-(-self.shape[0] // processes), *self.shape[1:])
        padded[: len(own)] = own.detach()
        whole = own.new_empty(processes * len(padded), *self.shape[1:])
        dist.all_gather(list(whole.chunk(processes)), padded, self.group)
        return whole[: self.shape[0]]

    def own(self, whole: Tensor) -> Tensor:
        return whole[self.rows.start : self.rows.stop]

    def sum(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor := tensor.clone(), group=self.group)
        return tensor


def division_of(tensor: Tensor) -> Division | None:
    return getattr(tensor, DIVISION, None)


def own_rows(parameter: T) -> T:
    """For a sharded module's DTensor, the plain parameter over this process's rows. Optimizers are given those."""
    return getattr(parameter, OWN_ROWS, parameter)


def whole_of(tensor: Tensor) -> Tensor:
    """All rows of a parameter or a gradient. If it is sharded, every process must call this."""
    division = division_of(own_rows(tensor))
    return division.whole(own_rows(tensor)) if division else tensor


class StateRows:
    """In a state dict: a tensor that is divided like a weight. It is saved as a part of that weight's `Shard`."""

    def __init__(self, weight: str, part: str, values: Tensor) -> None:
        self.weight, self.part, self.values = weight, part, values
