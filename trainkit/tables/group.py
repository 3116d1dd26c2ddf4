"""Tables of one width and type on one card, seen as one long table. A row's key is its number in that."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from trainkit.base.mapped import is_mapped
from trainkit.base.transfers import send
from trainkit.errors import TrainkitError
from trainkit.tables.cache import RowCache
from trainkit.tables.table import Table

BAD_ID, BAD_OFFSETS = 1, 2


class Group:
    def __init__(self, tables: Sequence[Table], cache_bytes: int) -> None:
        self.tables, self.device = tables, tables[0].weight.device
        self.width, self.dtype, self.rule = tables[0].width, tables[0].weight.dtype, tables[0].rule
        # Each table is followed by a spare key for the ids that have no row.
        # A shard has keys for the whole table, since it also adds up the gradients that go to other processes.
        *firsts, self.keys = itertools.accumulate((table.rows + 1 for table in tables), initial=0)
        self.first = dict(zip(tables, firsts, strict=True))
        self.offloaded = [table for table in tables if is_mapped(table.weight)]
        self.cache = RowCache(cache_bytes, self.rule, self.width, self.dtype, self.device)
        self.faults = torch.zeros(len(tables), 2, dtype=torch.int64, device=self.device)  # a kind, and the id
        self.fault_of = dict(zip(tables, self.faults, strict=True))
        self._firsts = send(torch.tensor(firsts), self.device)
        self._entries: list[list[int]] = []

    def owners(self, keys: Tensor) -> Tensor:
        """The table that each key belongs to, counted from 1 so that 0 can mean no row."""
        return torch.searchsorted(self._firsts, keys, right=True)

    def step_keys(self) -> Tensor:
        """For each owner, the key of this step's stochastic rounding."""
        return send(torch.tensor([0, *(table.step_key() for table in self.tables)]), self.device)

    def directory(self) -> Tensor:
        """For each owner: its first key, and the addresses of its weight and of two parts of state, or 0."""
        entries = [[0, 0, 0, 0], *map(self._entry, self.tables)]
        if entries != self._entries:
            self._entries, self._directory = entries, send(torch.tensor(entries), self.device)
        return self._directory

    def _entry(self, table: Table) -> list[int]:
        weight = table.weight
        form = weight.device, weight.dtype, weight.shape, weight.is_contiguous()
        if form != (self.device, self.dtype, (len(table.own), self.width), True):
            raise TrainkitError(
                f"{table.name} was moved, cast or resized during the run. Change its values in place, or take "
                f"{table.path} out of tables.modules."
            )
        return [self.first[table], weight.data_ptr(), *(each.data_ptr() for each in table.state.values()), 0, 0][:4]
