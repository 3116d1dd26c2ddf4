"""A table: the rows that this process holds, their optimizer state, and the gradients waiting for them."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainkit.base import mapped
from trainkit.base.memory import lazy_zeros
from trainkit.base.shards import Shard
from trainkit.errors import TrainkitError
from trainkit.tables import narrowing, rounding, rules


@dataclass(eq=False)
class Lookup:
    """Bags of ids, whose rows are summed. Row `b` of the gradient belongs to every id of bag `b`."""

    ids: Tensor
    offsets: Tensor | None = None  # where each bag starts; without them each id is a bag
    padding: int = -1  # an id that gets no gradient
    reads_padding: bool = True  # nn.Embedding gives the padding's row, and nn.EmbeddingBag leaves it out
    grad: Tensor | None = None
    is_merged: bool = False  # its ids are distinct, but for places that hold -1 and a gradient of zeros

    @property
    def bags(self) -> int:
        return self.ids.shape[0] if self.offsets is None else self.offsets.shape[0]

    @property
    def skipped(self) -> int:
        """The id that adds nothing to its bag."""
        return -1 if self.reads_padding else self.padding

    def bag_of_each_id(self) -> Tensor:
        places = torch.arange(len(self.ids), device=self.ids.device)
        return places if self.offsets is None else torch.searchsorted(self.offsets, places, right=True) - 1

    def pool(self, rows: Tensor, places: Tensor) -> Tensor:
        """The sums of its bags, given the row of each id as a place in `rows`."""
        places = places.to(rows.device)
        if self.offsets is None and self.skipped < 0:
            return rows.index_select(0, places)
        offsets = torch.arange(len(places)) if self.offsets is None else self.offsets
        counted = None if self.skipped < 0 else (self.ids != self.skipped).to(rows.device, rows.dtype)
        return F.embedding_bag(places, rows, offsets.to(rows.device), mode="sum", per_sample_weights=counted)

    def on_host(self) -> tuple[Tensor, Tensor]:
        """The ids and gradients of a merged lookup, without its empty places."""
        assert self.grad is not None
        kept = self.ids >= 0
        return self.ids[kept].cpu(), (self.grad if kept.all() else self.grad[kept.to(self.grad.device)]).cpu()

    def add_grad(self, grad: Tensor) -> None:
        self.grad = grad if self.grad is None else self.grad + grad


def concatenated(lookups: list[Lookup]) -> Lookup:
    """Several lookups of one table, with their gradients, as one."""
    if len(lookups) == 1:
        return lookups[0]
    ids, offsets, start = [], [], 0
    for lookup in lookups:  # each may have its own padding id
        kept = lookup.ids != lookup.padding
        before = F.pad(kept.cumsum(0), (1, 0))
        ids.append(lookup.ids[kept])
        offsets.append(start + (before[:-1] if lookup.offsets is None else before[lookup.offsets]))
        start += len(ids[-1])
    grads = [lookup.grad for lookup in lookups if lookup.grad is not None]
    return Lookup(torch.cat(ids), torch.cat(offsets), grad=torch.cat(grads))


class Table:
    def __init__(
        self, path: str, weight: Tensor, rows: int, own: range, rule: str, seed: int, offloads_state: bool
    ) -> None:
        self.path, self.weight, self.rule, self._offloads_state = path, weight, rule, offloads_state
        self.name = f"{path}.weight".lstrip(".")
        self.rows, self.width, self.own = rows, weight.shape[1], own
        self.dtype = rules.state_dtype(weight.dtype)  # also of gradients, and of the rows that a store gives
        self.built_dtype, self._seed = narrowing.built_dtype(weight), seed
        self.is_narrowed = self.built_dtype != weight.dtype
        self.state: dict[str, Tensor] = {}
        self.steps = 0
        self.lookups: list[Lookup] = []
        if weight.requires_grad:
            self.make_state()

    def make_state(self) -> None:
        """Allocate the optimizer's state. For a table that starts frozen, this waits until it is first trained."""
        on_card: Any = mapped.zeros if self._offloads_state else torch.zeros
        zeros = lazy_zeros if self.weight.is_cpu else functools.partial(on_card, device=self.weight.device)
        shapes = rules.state_shapes(self.rule, len(self.own), self.width)
        self.state = self.state or {name: zeros(shape, dtype=self.dtype) for name, shape in shapes.items()}

    def step_key(self) -> int:
        """What this step's stochastic rounding of this process's rows depends on."""
        return rounding.step_key(self._seed, self.name, self.steps, self.own.start)

    def shard(self) -> Shard:
        facts = {"optimizer": self.rule, "steps": self.steps}
        return Shard(self.name, (self.rows, self.width), self.own.start, self.weight, self.state, facts)

    def restore(self, facts: Mapping[str, Any]) -> None:
        """Take back a shard's facts, and make room for the state that was saved with it."""
        self.steps = facts["steps"]
        if facts["state"] or self.steps:
            self.make_state()

    def check(self, ids: Tensor) -> None:
        outside = ids[(ids < 0) | (ids >= self.rows)]
        if len(outside):
            raise TrainkitError(outside_message(self.path, int(outside[0]), self.rows))


def offsets_message(path: str) -> str:
    return f"The offsets given to {path} do not rise from 0 to the number of ids. Correct them."


def outside_message(path: str, value: int, rows: int) -> str:
    return (
        f"The id {value} is outside the table {path}, which has {rows} rows (0 to {rows - 1}). "
        "Make the table larger, or mark the field `category: true` and size the table with ${vocab:<field>}."
    )
