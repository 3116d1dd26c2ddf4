"""The last row of a vocabulary's embedding, which unseen ids get. Often no training sample reaches it.

While that is so, the mean of the known ids' rows stands in for it whenever the model is scored or exported. Training
always has the row itself.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.base import mapped
from trainkit.base.world import World
from trainkit.internals import pytorch
from trainkit.tables.table import Table

_AT_ONCE = 1 << 18  # numbers


def _row_sum(rows: Tensor, counted: np.ndarray) -> Tensor:
    """The sum of the rows under a mask. It is in float64, so that the mean rounds alike however they were divided."""
    total, step = torch.zeros(rows.shape[1], dtype=torch.float64, device="cpu"), 1 + _AT_ONCE // max(1, rows.shape[1])
    for some, mask in zip(rows.split(step), torch.from_numpy(counted).split(step), strict=True):
        total += (some.cpu() if mask.all() else some.cpu()[mask]).sum(0, dtype=torch.float64)
    return total


def with_typical_row(slices: Iterable[Tensor], known: np.ndarray) -> Iterator[Tensor]:
    """The slices of an embedding, with the mean of the `known` rows in place of its last."""
    total, stop = torch.zeros((), dtype=torch.float64), 0
    for some in slices:
        start, stop = stop, stop + len(some)
        total = total + _row_sum(some, known[start:stop])
        yield some if stop < len(known) else torch.cat([some[:-1], (total / known.sum()).to(some)[None]])


class _Embedding:
    """A plain embedding. Weight decay moves all of its rows, so only a gradient shows that one is trained."""

    holds_last_row = True

    def __init__(self, weight: Tensor) -> None:
        self.weight, self._had_gradient = weight, torch.zeros((), dtype=torch.bool, device="cpu")

    def watch(self, stack: contextlib.ExitStack) -> None:
        is_trainable = self.weight.requires_grad  # a frozen one takes no hook, but may be unfrozen later
        stack.enter_context(self.weight.requires_grad_().register_post_accumulate_grad_hook(self._note))
        self.weight.requires_grad_(is_trainable)

    def _note(self, weight: Tensor) -> None:
        assert weight.grad is not None
        last = torch.full((1,), len(weight) - 1, device=weight.grad.device)
        self._had_gradient = weight.grad.index_select(0, last).to_dense().any() | self._had_gradient

    def is_trained(self) -> bool:
        return bool(self._had_gradient)

    def sum_of(self, known: np.ndarray, world: World) -> Tensor:
        return _row_sum(mapped.on_host(self.weight.detach()), known)


class _Table:
    """A table, of which this process may hold only some rows. A row changes only when it is trained."""

    def __init__(self, table: Table) -> None:
        self.weight, self._own, self.holds_last_row = table.weight, table.own, table.rows - 1 in table.own

    def watch(self, stack: contextlib.ExitStack) -> None:
        self._at_start = self._values()[-1:].to("cpu", copy=True)

    def is_trained(self) -> bool:
        return self.holds_last_row and not torch.equal(self._values()[-1:].cpu(), self._at_start)

    def sum_of(self, known: np.ndarray, world: World) -> Tensor:
        own = _row_sum(self._values(), known[self._own.start : self._own.stop])
        return functools.reduce(torch.add, world.gather(own))

    def _values(self) -> Tensor:
        with pytorch.without_subclasses():  # they have been flushed, so the cache may keep its rows
            return mapped.on_host(self.weight.detach())


class Vocabularies(Protocol):
    untrained: list[str]  # names in the state dict. It is saved with checkpoints, and kept up to date here.

    def trained_rows(self, tensor: str) -> np.ndarray: ...


class UnseenRows:
    def __init__(self, vocabularies: Vocabularies, model: nn.Module, tables: Iterable[Table], world: World) -> None:
        weights = model.state_dict(keep_vars=True) if vocabularies.untrained else {}
        by_weight = {id(table.weight): table for table in tables}
        self._vocabularies, self._world = vocabularies, world
        self._embeddings = {
            name: _Table(by_weight[id(weights[name])]) if id(weights[name]) in by_weight else _Embedding(weights[name])
            for name in vocabularies.untrained
            if name in weights
        }
        self._is_watching = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Notice which rows are trained in the block."""
        with contextlib.ExitStack() as stack:
            for embedding in self._embeddings.values():
                embedding.watch(stack)
            self._is_watching = True
            yield

    def settle(self) -> None:
        """Strike off the rows that any process has trained. Every process calls this, with its tables flushed."""
        if self._is_watching and self._embeddings:
            counts = self._world.sum(*(embedding.is_trained() for embedding in self._embeddings.values()))
            for name in [name for name, count in zip(self._embeddings, counts, strict=True) if count]:
                del self._embeddings[name]
                self._vocabularies.untrained.remove(name)

    def make_typical(self) -> dict[Tensor, Tensor]:
        """Replace the untrained rows, and return what they were. Every process calls this."""
        originals = {}
        for name in {each.weight: name for name, each in self._embeddings.items()}.values():  # a tied one once
            embedding, known = self._embeddings[name], self._vocabularies.trained_rows(name)
            row = embedding.sum_of(known, self._world) / known.sum()
            if embedding.holds_last_row:
                originals[embedding.weight] = _swap_last_row(embedding.weight, row)
        return originals

    @contextlib.contextmanager
    def typical(self) -> Iterator[None]:
        originals = self.make_typical()
        was_watching, self._is_watching = self._is_watching, False
        try:
            yield
        finally:
            self._is_watching = was_watching
            for weight, row in originals.items():
                _swap_last_row(weight, row)


@torch.no_grad()
def _swap_last_row(weight: Tensor, row: Tensor) -> Tensor:
    before = weight[-1].clone()
    weight[-1] = row.to(weight.dtype).to(weight.device)
    return before
