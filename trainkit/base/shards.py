"""How a component shows a checkpoint its part of a tensor that is divided among the processes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor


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
