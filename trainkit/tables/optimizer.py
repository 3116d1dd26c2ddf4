"""All of a model's tables, stepped as one optimizer."""

import contextlib
import functools
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trainkit.base.mapped import is_mapped
from trainkit.base.norms import total_norm
from trainkit.base.shards import Shard
from trainkit.base.world import World
from trainkit.tables import watch, whole
from trainkit.tables.cache import slot_bytes
from trainkit.tables.card import CardStore
from trainkit.tables.sharding import ShardedStore
from trainkit.tables.stores import HostStore, RowStore, TorchStore
from trainkit.tables.table import Lookup, Table

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cards:
    """What the plan says of tables and cards."""

    first: torch.device | None = None  # of those in use
    offloaded: Collection[str] = ()  # the paths of modules whose optimizer state is in host memory
    cache: Mapping[torch.device, int] = field(default_factory=dict)  # bytes


class RowOptimizer:
    def __init__(self, tables: Sequence[Table], lr: float, world: World, overlap: bool, cards: Cards) -> None:
        self.tables, self.lr, self._world = tables, lr, world
        self.factor: Callable[[], float] = lambda: 1.0  # of the schedule
        self.collecting = False  # whether the trainer's own backward pass is running
        self._stores = _make_stores(tables, world, overlap, cards)
        self.store_of = {table: store for store in self._stores for table in store.tables}
        self._read_directly: set[Table] = set()
        self._read_whole = functools.cache(self._whole)
        self.disguised = [table for table in tables if world.size > 1 or table.is_narrowed]  # from the model

    def forward_pass(self, training: bool) -> contextlib.AbstractContextManager[Any]:
        """The model's own code runs inside this, and sees each weight whole, current and in its own type."""
        with contextlib.ExitStack() as stack:
            if self.disguised:
                read = self._in_training if training else self._read_whole
                stack.enter_context(whole.seen_whole(self.disguised, read))
            stack.enter_context(watch.closely())
            return stack.pop_all()

    def for_callbacks(self) -> contextlib.AbstractContextManager[Any]:
        """Inside, every way of reading a weight gives its current rows."""
        return watch.closely()

    def _whole(self, table: Table) -> Tensor:
        return self.store_of[table].lookup(table, Lookup(torch.arange(table.rows))).to(table.built_dtype)

    def _in_training(self, table: Table) -> Tensor:
        if self._world.size > 1:
            whole.refuse(table)
        watch.announce(table.weight)
        return table.weight.to(table.built_dtype)

    def forget_whole(self) -> None:
        self._read_whole.cache_clear()

    def end_forward(self) -> None:
        """Every process calls this after its last forward pass of a batch, also one that had no rows."""
        for store in self._stores:
            store.end_forward()

    def backward(self, loss: Tensor, grad: Tensor | None = None) -> None:
        """The backward pass in which tables collect their gradients by row."""
        self.collecting = True
        try:
            loss.backward(grad)
        finally:
            self.collecting = False

    def end_backward(self) -> None:
        for table in self.tables:
            table.lookups = [lookup for lookup in table.lookups if lookup.grad is not None]
            if table.weight.grad is not None:
                self._take_dense_gradient(table)
        for store in self._stores:
            store.end_backward()

    def _take_dense_gradient(self, table: Table) -> None:
        if self._world.size > 1:
            whole.refuse(table)
        if table not in self._read_directly:
            self._read_directly.add(table)
            log.warning(
                f"The model reads {table.name} or its gradient directly, not only through its module, which makes a "
                "gradient as large as the table in each step. Look its rows up, or take it out of tables.modules."
            )
        assert table.weight.grad is not None
        grad, table.weight.grad = table.weight.grad.to_dense(), None
        ids = grad.any(1).nonzero().squeeze(1)
        table.lookups.append(Lookup(ids.cpu(), grad=grad[ids].to(table.dtype)))

    def merged(self) -> dict[Table, Lookup]:
        """For each table that was used, its distinct ids with their summed gradients."""
        for store in self._stores:
            store.merge()
        return {table: table.lookups[0] for table in self.tables if table.lookups}

    def flush(self) -> None:
        for store in self._stores:
            store.flush()

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for store in self._stores:
                stack.callback(store.close)
                stack.callback(store.flush)

    def shards(self) -> list[Shard]:
        return [table.shard() for table in self.tables]

    def restore_shards(self, facts: Mapping[str, Mapping[str, Any]]) -> None:
        for table in self.tables:
            table.restore(facts[table.name])

    def zero_grad(self) -> None:
        for table in self.tables:
            table.lookups = []

    def unchecked_gradients(self) -> list[tuple[str, Tensor]]:
        """The gradients that may not be finite.

        They are merged first, to drop the padding's, unless a quick look on the host finds all of them finite.
        """
        grads = (lookup.grad for table in self.tables for lookup in table.lookups if lookup.grad is not None)
        if all(grad.is_cpu and math.isfinite(grad.sum()) for grad in grads):
            return []
        return [(table.name, lookup.grad) for table, lookup in self.merged().items() if lookup.grad is not None]

    def norm(self) -> Tensor | None:
        grads = [lookup.grad for lookup in self.merged().values() if lookup.grad is not None]
        if self._world.size > 1:
            return torch.tensor(self._world.sum(float(total_norm(grads)) ** 2)[0] ** 0.5)
        return total_norm(grads) if grads else None

    def step(self, scale: Tensor | None = None) -> None:
        for table in (table for table in self.tables if table.lookups):
            table.steps += 1
            if table.steps == 1:
                table.make_state()
        for store in self._stores:
            store.apply(self.lr * self.factor(), scale)
        self.zero_grad()

    def advance(self) -> None:
        """Tables follow the schedule of the dense parameters."""

    def rates(self) -> dict[str, float]:
        return {"train/lr/tables": self.lr * self.factor()}

    def state_dict(self) -> dict[str, Any]:
        """The state of the rows is saved beside them, from `tables`."""
        return {"lr": self.lr}

    def load_state_dict(self, saved: dict[str, Any], decode: Callable[[Any], Any]) -> None:
        if saved["lr"] != self.lr:
            log.warning(
                f"tables.lr has changed since the checkpoint, from {saved['lr']} to {self.lr}, and now applies."
            )


def _make_stores(tables: Sequence[Table], world: World, overlap: bool, cards: Cards) -> list[RowStore]:
    is_alone = world.size == 1
    on_host = HostStore(list(filter(HostStore.takes, tables)), overlap and is_alone, cards.first if is_alone else None)
    on_cards = _card_stores(list(filter(CardStore.takes, tables)), cards.cache)
    others = TorchStore([table for table in tables if not (HostStore.takes(table) or CardStore.takes(table))])
    stores = [store for store in (on_host, *on_cards, others) if store.tables]
    return [ShardedStore(stores, world)] if stores and not is_alone else stores


def _card_stores(tables: Sequence[Table], cache: Mapping[torch.device, int]) -> list[RowStore]:
    """A store for each card, width and type. Those of a card share its cache, in proportion to their offloaded rows."""

    def needed(some: Sequence[Table]) -> int:
        offloaded = [each for each in some if is_mapped(each.weight)]
        return sum(len(each.own) * slot_bytes(each.rule, each.width, each.weight.dtype) for each in offloaded)

    groups = defaultdict(list)
    for table in tables:
        groups[table.weight.device, table.width, table.weight.dtype].append(table)
    on_card = {card: needed([table for table in tables if table.weight.device == card]) for card, *_ in groups}
    return [
        CardStore(group, cache.get(card, 0) * needed(group) // max(on_card[card], 1))
        for (card, *_), group in groups.items()
    ]
