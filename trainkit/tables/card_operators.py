"""The card's kernels in torch operators, for machines without Triton. These make the host wait for the card."""

import torch
import torch.nn.functional as F
from torch import Tensor

from trainkit.tables import rounding, rules
from trainkit.tables.group import BAD_ID, BAD_OFFSETS, Group
from trainkit.tables.runs import FAN_IN, Runs, strides
from trainkit.tables.table import Lookup, Table


class _Rows:
    """Some rows of a table, each of which is in the cache or at home."""

    def __init__(self, group: Group, table: Table, ids: Tensor) -> None:
        keys, cache = ids + group.first[table], group.cache
        slots = keys % cache.slots
        is_cached = cache.keys[slots] == keys
        cached, at_home = _places(is_cached), _places(~is_cached)
        self._count = len(ids)
        self._sources = [(cache.parts, slots[cached], cached), (_parts(table), ids[at_home], at_home)]

    def read(self, name: str) -> Tensor:
        like = self._sources[0][0][name]
        values = like.new_empty(self._count, *like.shape[1:])
        for parts, rows, places in self._sources:
            values.index_copy_(0, places, parts[name].index_select(0, rows))
        return values

    def write(self, name: str, values: Tensor) -> None:
        for parts, rows, places in self._sources:
            parts[name].index_copy_(0, rows, values[places])


def _parts(table: Table) -> dict[str, Tensor]:
    return {"weight": table.weight.data, **table.state}


def _places(mask: Tensor) -> Tensor:
    return mask.nonzero().squeeze(1)


def _own_places(group: Group, table: Table, keys: Tensor) -> Tensor:
    return _places((keys >= group.first[table]) & (keys < group.first[table] + len(table.own)))


def pool(group: Group, table: Table, lookup: Lookup) -> Tensor:
    ids, offsets, fault = lookup.ids, lookup.offsets, group.fault_of[table]
    counts = ids != lookup.skipped if lookup.skipped >= 0 else torch.ones_like(ids, dtype=torch.bool)
    is_inside = (ids >= 0) & (ids < len(table.own))
    if len(outside := ids[counts & ~is_inside]):
        fault.copy_(F.pad(outside[:1], (1, 0), value=BAD_ID))
    places = _places(counts & is_inside)
    rows = _Rows(group, table, ids[places]).read("weight").float()
    if offsets is None:
        return rows if len(rows) == len(ids) else rows.new_zeros(len(ids), group.width).index_copy_(0, places, rows)
    if len(offsets) and ((offsets[0] != 0) | (F.pad(offsets, (0, 1), value=len(ids)).diff() < 0).any()):
        fault.fill_(BAD_OFFSETS)
        return rows.new_zeros(lookup.bags, group.width)
    return _sums(rows, torch.arange(len(rows), device=rows.device), torch.searchsorted(places, offsets))


def _sums(values: Tensor, rows: Tensor, starts: Tensor) -> Tensor:
    """In a fixed order, which `index_add_` on a card does not have."""
    if not len(rows) or not len(starts):
        return values.new_zeros(len(starts), values.shape[1])
    return F.embedding_bag(rows, values, starts, mode="sum")


def add_up(runs: Runs, grads: Tensor) -> Tensor:
    places = _places(runs.left > 0)
    rows = runs.bags[places]
    for stride in strides(runs):
        starts = _places(runs.before[places] % (stride * FAN_IN) == 0)
        grads, places = _sums(grads, rows, starts), places[starts]
        rows = torch.arange(len(places), device=places.device)
    return grads.new_zeros(len(runs.keys), grads.shape[1]).index_copy_(0, places, grads)


def update(group: Group, keys: Tensor, sums: Tensor, rates: Tensor, scale: Tensor) -> None:
    for table, rate in zip(group.tables, rates[1:], strict=True):
        if len(places := _own_places(group, table, keys)):
            ids = keys[places] - group.first[table]
            rows = _Rows(group, table, ids)
            state = {name: rows.read(name) for name in table.state}
            every = torch.arange(len(places), device=places.device)
            change = rules.direction(group.rule, state, every, sums[places] * scale)
            weight = rounding.rounded(rows.read("weight") - rate * change, group.dtype, table.step_key(), ids)
            for name, values in {"weight": weight, **state}.items():
                rows.write(name, values)


def move(group: Group, keys: Tensor, into_cache: bool) -> None:
    for table in group.offloaded:
        home = _parts(table)
        # A few at a time, since the card may have no room for a second cache.
        for some in keys[_own_places(group, table, keys)].split(max(1024, group.cache.slots // 16)):
            ids, slots = some - group.first[table], some % group.cache.slots
            for name, cached in group.cache.parts.items():
                if name not in home:  # a frozen table has no state yet
                    cached.index_fill_(0, slots, 0)
                elif into_cache:
                    cached.index_copy_(0, slots, home[name].index_select(0, ids))
                else:
                    home[name].index_copy_(0, ids, cached.index_select(0, slots))
