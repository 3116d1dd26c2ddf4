"""The ids of a group's tables in one sort. No shape depends on their values, so the host never waits."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trainkit.base.transfers import send
from trainkit.tables.group import Group
from trainkit.tables.table import Lookup, Table

FAN_IN = 32  # a row's gradients are added in a tree, each node of which adds up to this many, in input order


@dataclass(frozen=True)
class Runs:
    """A step's ids, sorted by row. Each tensor has a place for every id, and a row's first place stands for it."""

    lengths: dict[Table, int]  # each table's places, which are side by side too
    keys: Tensor  # at a row's first place its key, and elsewhere -1
    ids: Tensor  # likewise, its id
    is_offloaded: Tensor
    before: Tensor  # the places of the run before this one
    left: Tensor  # this place and those after it, or 0 for padding
    bags: Tensor  # counted through all lookups


def sort(group: Group, lookups: Mapping[Table, Sequence[Lookup]]) -> Runs:
    listed = [(table, lookup) for table in group.tables for lookup in lookups.get(table, ())]
    facts = [
        (len(lookup.ids), lookup.bags, group.first[table], table.rows, lookup.padding, table in group.offloaded)
        for table, lookup in listed
    ]
    counts, bag_counts, *of_lookup = send(torch.tensor(facts).T, group.device)
    ids = torch.cat([lookup.ids for _, lookup in listed])
    lookup_of = torch.repeat_interleave(counts, output_size=len(ids))
    first, rows, padding, is_offloaded = (each[lookup_of] for each in of_lookup)

    has_row = (ids >= 0) & (ids < rows) & (ids != padding)
    narrowest = torch.int32 if group.keys < 2**31 else torch.int64  # which sorts in half the time
    keys, order = (first + ids.where(has_row, rows)).to(narrowest).sort(stable=True)
    places = torch.arange(len(ids), device=group.device)
    before = places - torch.searchsorted(keys, keys)
    left = (torch.searchsorted(keys, keys, right=True) - places) * has_row[order]
    is_first, keys = (before == 0) & (left > 0), keys.long()

    bags = order
    if any(lookup.offsets is not None for _, lookup in listed):
        starts = _bag_starts([lookup for _, lookup in listed], counts, bag_counts)
        bags = (torch.searchsorted(starts, order, right=True) - 1).clamp(min=0)
    lengths = {table: sum(len(each.ids) for each in lookups[table]) for table in group.tables if table in lookups}
    return Runs(
        lengths, keys.where(is_first, -1), (keys - first).where(is_first, -1), is_offloaded.bool(), before, left, bags
    )


def _bag_starts(lookups: Sequence[Lookup], counts: Tensor, bag_counts: Tensor) -> Tensor:
    singles = torch.arange(max(each.bags for each in lookups), device=counts.device)
    starts = torch.cat([singles[: each.bags] if each.offsets is None else each.offsets for each in lookups])
    return starts + (counts.cumsum(0) - counts).repeat_interleave(bag_counts, output_size=len(starts))


def strides(runs: Runs) -> list[int]:
    """For each level of the tree of sums, the distance between the places that it adds."""
    longest = max(2, *runs.lengths.values())
    return list(itertools.takewhile(lambda stride: stride < longest, (FAN_IN**level for level in itertools.count())))
