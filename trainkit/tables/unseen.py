"""The last row of a vocabulary's embedding, which unseen ids get. Often no training sample reaches it.

While that is so, the mean of the other rows stands in for it whenever the model is scored or exported. Training always
has the row itself.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from trainkit.base import mapped
from trainkit.base.world import World
from trainkit.internals import pytorch
from trainkit.tables.table import Table

_AT_ONCE = 1 << 18  # numbers


def row_sum(rows: Tensor) -> Tensor:
    """In float64, so that the mean rounds alike however the rows were divided."""
    total = torch.zeros(rows.shape[1], dtype=torch.float64, device="cpu")
    for some in rows.split(max(1, _AT_ONCE // max(1, rows.shape[1]))):
        total += some.cpu().sum(0, dtype=torch.float64)
    return total


def with_typical_row(slices: Iterable[Tensor], rows: int) -> Iterator[Tensor]:
    """The slices of an embedding with so many rows, with the mean of the others in place of its last."""
    total, left = torch.zeros((), dtype=torch.float64), rows - 1
    for some in slices:
        known = some[:left]
        total, left = row_sum(known) + total, left - len(known)
        yield some if len(known) == len(some) else torch.cat([known, (total / (rows - 1)).to(some)[None]])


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

    def typical_row(self, world: World) -> Tensor:
        return row_sum(mapped.on_host(self.weight.detach())[:-1]) / (len(self.weight) - 1)


class _Table:
    """A table, of which this process may hold only some rows. A row changes only when it is trained."""

    def __init__(self, table: Table) -> None:
        self.weight, self._rows, self.holds_last_row = table.weight, table.rows, table.rows - 1 in table.own

    def watch(self, stack: contextlib.ExitStack) -> None:
        self._at_start = self._values()[-1:].to("cpu", copy=True)

    def is_trained(self) -> bool:
        return self.holds_last_row and not torch.equal(self._values()[-1:].cpu(), self._at_start)

    def typical_row(self, world: World) -> Tensor:
        known = self._values()[:-1] if self.holds_last_row else self._values()
        return functools.reduce(torch.add, world.gather(row_sum(known))) / (self._rows - 1)

    def _values(self) -> Tensor:
        with pytorch.without_subclasses():  # they have been flushed, so the cache may keep its rows
            return mapped.on_host(self.weight.detach())


class UnseenRows:
    def __init__(self, untrained: list[str], model: nn.Module, tables: Iterable[Table], world: World) -> None:
        """`untrained` has names in the state dict. It is saved with checkpoints, and kept up to date here."""
        weights = model.state_dict(keep_vars=True) if untrained else {}
        by_weight = {id(table.weight): table for table in tables}
        self._untrained, self._world = untrained, world
        self._embeddings = {
            name: _Table(by_weight[id(weights[name])]) if id(weights[name]) in by_weight else _Embedding(weights[name])
            for name in untrained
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
                self._untrained.remove(name)

    def make_typical(self) -> dict[Tensor, Tensor]:
        """Replace the untrained rows, and return what they were. Every process calls this."""
        originals = {}
        for embedding in {each.weight: each for each in self._embeddings.values()}.values():  # a tied one once
            row = embedding.typical_row(self._world)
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
