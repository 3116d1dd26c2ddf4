"""Tables split by row over the processes: ids go to their owner, rows come back, gradients return.

Lookups happen in rounds, in which each process may ask for rows of any table and serves what it is asked. One
that has finished its forward pass goes on serving, so processes need not use the same tables in the same order.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from trainkit.base.world import World
from trainkit.errors import TrainkitError
from trainkit.internals import pytorch
from trainkit.tables.stores import RowStore
from trainkit.tables.table import Lookup, Table

_FINISHED = -1
_NO_IDS = torch.empty(0, dtype=torch.int64)


class ShardedStore(RowStore):
    def __init__(self, stores: Sequence[RowStore], world: World) -> None:
        """`stores` hold this process's rows."""
        self._store_of = {table: store for store in stores for table in store.tables}
        super().__init__(sorted(self._store_of, key=lambda table: table.path))
        self._stores, self._world = stores, world
        self._group = dist.new_group(backend="gloo", timeout=world.timeout)
        self._starts = {
            table: torch.tensor([world.share(table.rows, rank).start for rank in range(world.size)])
            for table in self.tables
        }
        # For a checkpointed function, which looks them up again in the backward pass, when nobody serves.
        self._fetched: list[tuple[Table, Tensor, Tensor]] = []

    def lookup(self, table: Table, lookup: Lookup) -> Tensor:
        distinct, places = lookup.ids.cpu().unique(return_inverse=True)
        with pytorch.without_subclasses():
            return lookup.pool(self._fetch(table, distinct).to(table.weight.device, table.dtype), places)

    def end_forward(self) -> None:
        """Answer the others until all have finished their forward pass."""
        while self._round(_FINISHED, [_NO_IDS] * self._world.size) is not None:
            pass
        for store in self._stores:
            store.end_forward()
        if not torch.is_grad_enabled():
            self._fetched = []

    def end_backward(self) -> None:
        """Leave each table with the gradients that all processes have for its own rows."""
        self._fetched = []
        self.merge()
        outgoing = [self._gradients_by_owner(table) for table in self.tables]
        counts = [
            [len(each) if table.lookups else -1 for each in ids]
            for table, (ids, _) in zip(self.tables, outgoing, strict=True)
        ]
        arriving = self._swap(list(torch.tensor(counts).T), [len(self.tables)] * self._world.size)
        for table, (ids, grads), lengths in zip(self.tables, outgoing, torch.stack(arriving).T.tolist(), strict=True):
            table.lookups = []
            if max(lengths) >= 0:  # some process used it
                lengths = [max(length, 0) for length in lengths]
                rows, sums = (torch.cat(self._swap(each, lengths)) for each in (ids, grads))
                table.lookups = [Lookup(rows, grad=sums.to(table.weight.device))]

    def merge(self) -> None:
        for store in self._stores:
            store.merge()

    def apply(self, lr: float, scale: Tensor | None) -> None:
        for store in self._stores:
            store.apply(lr, scale)

    def flush(self) -> None:
        for store in self._stores:
            store.flush()

    def close(self) -> None:
        for store in self._stores:
            store.close()

    def _fetch(self, table: Table, distinct: Tensor) -> Tensor:
        if pytorch.running_node() is not None:
            return self._fetched_before(table, distinct)
        table.check(distinct)
        rows = self._round(self.tables.index(table), self._by_owner(table, distinct))
        assert rows is not None
        self._fetched.append((table, distinct, rows.view(table.weight.dtype).view(len(distinct), table.width)))
        return self._fetched[-1][2]

    def _fetched_before(self, table: Table, distinct: Tensor) -> Tensor:
        for other, ids, rows in reversed(self._fetched):
            if other is table and torch.equal(ids, distinct):
                return rows
        raise TrainkitError(
            f"The backward pass looks up ids in {table.path} that the forward pass did not, but each process holds "
            f"only some rows. Look them up outside the checkpointed function, or take {table.path} out of "
            "tables.modules."
        )

    def _gradients_by_owner(self, table: Table) -> tuple[list[Tensor], Sequence[Tensor]]:
        ids, grads = _NO_IDS, torch.empty(0, table.width, dtype=table.dtype)
        if table.lookups:
            ids, grads = table.lookups[0].on_host()
            ids, order = ids.sort()
            grads = grads[order]
        by_owner = self._by_owner(table, ids)
        return by_owner, grads.split([len(each) for each in by_owner])

    def _by_owner(self, table: Table, sorted_ids: Tensor) -> list[Tensor]:
        starts = self._starts[table]
        runs = sorted_ids.tensor_split(torch.searchsorted(sorted_ids, starts[1:]))
        return [run - start for run, start in zip(runs, starts, strict=True)]

    def _round(self, index: int, wanted: list[Tensor]) -> Tensor | None:
        """Returns the bytes of the wanted rows, or None when no process wants anything more."""
        headers = self._swap([torch.tensor([index, len(each)]) for each in wanted], [2] * self._world.size)
        indices, counts = torch.stack(headers).T.tolist()
        if max(indices) == _FINISHED:
            return None
        requests = zip((self.tables[each] for each in indices), self._swap(wanted, counts), strict=True)
        answers = [self._bytes_of(table, ids) for table, ids in requests]
        row_bytes = self.tables[index].width * self.tables[index].weight.element_size()
        return torch.cat(self._swap(answers, [len(each) * row_bytes for each in wanted]))

    def _bytes_of(self, table: Table, ids: Tensor) -> Tensor:
        """Rows travel in the type that they are stored in."""
        rows = self._store_of[table].lookup(table, Lookup(ids))
        return rows.to(table.weight.dtype).cpu().view(-1).view(torch.uint8)

    def _swap(self, outgoing: Sequence[Tensor], lengths: list[int]) -> tuple[Tensor, ...]:
        sent = torch.cat(list(outgoing))
        received = sent.new_empty(sum(lengths), *sent.shape[1:])
        dist.all_to_all_single(received, sent, lengths, [len(each) for each in outgoing], group=self._group)
        return received.split(lengths)
