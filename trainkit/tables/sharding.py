"""Tables split by row over the processes: ids go to their owner, rows come back, gradients return.

Lookups happen in rounds, in which each process may ask for rows of any table and serves what it is asked. One
that has finished its forward pass goes on serving, so processes need not use the same tables in the same order.
"""

import functools
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from trainkit.base.world import World
from trainkit.tables.table import Table, Use

_FINISHED = -1


class Exchange:
    def __init__(self, tables: Sequence[Table], world: World) -> None:
        self.tables, self.world = tables, world
        self.group = dist.new_group(backend="gloo", timeout=world.timeout)
        self.starts = [torch.tensor([world.share(t.rows, rank).start for rank in range(world.size)]) for t in tables]
        for index, table in enumerate(tables):
            table.fetch = functools.partial(self._fetch, index)

    def serve(self) -> None:
        """Answer the others until all have finished their forward pass."""
        while self._round(_FINISHED, [torch.empty(0, dtype=torch.int64)] * self.world.size) is not None:
            pass

    def return_gradients(self, merged: Sequence[Use | None]) -> None:
        """Leave each table with the gradients of its own rows, averaged over the processes as DDP's are."""
        empty = torch.empty(0, dtype=torch.int64)
        ids, grads, counts = [], [], []
        for index, (table, use) in enumerate(zip(self.tables, merged, strict=True)):
            order = empty if use is None else use.ids.argsort()
            ids.append(self._by_owner(index, empty if use is None else use.ids[order]))
            grad = torch.empty(0, table.width) if use is None or use.grad is None else use.grad.cpu()[order]
            grads.append((grad.to(table.dtype) / self.world.size).split([len(each) for each in ids[-1]]))
            counts.append([len(each) if use else -1 for each in ids[-1]])
        arriving = self._swap(list(torch.tensor(counts).T), [len(self.tables)] * self.world.size)
        for index, table in enumerate(self.tables):
            lengths = [int(each[index]) for each in arriving]
            table.uses = []
            if max(lengths) >= 0:  # some process used it
                lengths = [max(length, 0) for length in lengths]
                rows = torch.cat(self._swap(ids[index], lengths))
                table.uses = [Use(rows, grad=torch.cat(self._swap(grads[index], lengths)).to(table.weight.device))]

    def _fetch(self, index: int, ids: Tensor) -> Tensor:
        table, rows = self.tables[index], self._round(index, self._by_owner(index, ids))
        assert rows is not None
        return rows.view(table.weight.dtype).view(len(ids), table.width).to(table.weight.device)

    def _by_owner(self, index: int, sorted_ids: Tensor) -> list[Tensor]:
        starts = self.starts[index]
        pieces = sorted_ids.tensor_split(torch.searchsorted(sorted_ids, starts[1:]))
        return [piece - start for piece, start in zip(pieces, starts, strict=True)]

    def _round(self, index: int, wanted: list[Tensor]) -> Tensor | None:
        """Returns the bytes of the wanted rows, or None when no process wants anything more."""
        headers = self._swap([torch.tensor([index, len(each)]) for each in wanted], [2] * self.world.size)
        indices, counts = torch.stack(headers).T.tolist()
        if max(indices) == _FINISHED:
            return None
        requests = self._swap(wanted, counts)
        answers = [
            self.tables[i].lookup(ids).cpu().view(-1).view(torch.uint8)
            for i, ids in zip(indices, requests, strict=True)
        ]
        row_bytes = self.tables[index].width * self.tables[index].weight.element_size()
        return torch.cat(self._swap(answers, [len(each) * row_bytes for each in wanted]))

    def _swap(self, outgoing: Sequence[Tensor], lengths: list[int]) -> tuple[Tensor, ...]:
        sent = torch.cat(list(outgoing))
        received = sent.new_empty(sum(lengths), *sent.shape[1:])
        dist.all_to_all_single(received, sent, lengths, [len(each) for each in outgoing], group=self.group)
        return received.split(lengths)
