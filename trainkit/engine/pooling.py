"""A value over a whole split, from its terms in each micro-batch: what one batch of all the samples would give."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from trainkit.base.world import World
from trainkit.tasks.terms import Key, Reading, Terms, irregularity, read_later

_UNREAD = 200  # micro-batches whose values may wait on their devices


@dataclass
class _Pool:
    sums: dict[object, float] = field(default_factory=lambda: defaultdict(float))
    functions: dict[Key, tuple[Reading, "_Pool"]] = field(default_factory=dict)
    forms: dict[tuple[Key, ...], list[Reading]] = field(default_factory=dict)  # an example of each set of means

    def add(self, readings: list[Reading], rows: int, batch_rows: int, weight: float) -> None:
        """Everything but a mean or a sum counts by `weight`."""
        sums, means = self.sums, [each for each in readings if each.kind == "mean"]
        self.forms.setdefault(tuple(each.key for each in means), means)
        sums["rows"] += rows
        sums["weight"] += weight
        if weight:
            sums["batches"] += sum(each.amount for each in readings) * weight
        sums["unmatched"] += len({(each.key[0], each.over) for each in means}) > len({each.key[0] for each in means})
        for each in readings:
            if each.kind == "mean":
                sums["above", each.key] += each.over and each.amount * each.over
                sums["below", each.key] += each.over
            elif each.kind in ("sum", "bare sum"):
                sums[each.kind] += each.amount
                sums["sums of batches"] += each.amount * batch_rows
                sums["stock sums"] += each.kind == "sum"
            elif each.kind == "function":
                self.functions.setdefault(each.key, (each, _Pool()))[1].add(each.inner, rows, batch_rows, weight)
            else:
                sums["others"] += weight and each.amount * weight

    def merge(self, other: "_Pool") -> None:
        for name, value in other.sums.items():
            self.sums[name] += value
        self.forms |= other.forms
        for key, (reading, inner) in other.functions.items():
            self.functions.setdefault(key, (reading, _Pool()))[1].merge(inner)

    def value(self) -> float:
        sums, keys = self.sums, {key for form in self.forms for key in form}
        if sums["unmatched"] or irregularity(list(self.forms.values())):  # as for a loop over the rows
            return sums["batches"] / sums["weight"] if sums["weight"] else math.nan
        counted = sorted(key for key in keys if sums["below", key])
        if (keys and not counted) or not (keys or sums["weight"]):
            return math.nan
        value = sum(sums["above", key] / sums["below", key] for key in counted)
        is_for_each_row = sums["stock sums"] and not keys
        value += (sums["sum"] + sums["bare sum"] if is_for_each_row else sums["sums of batches"]) / sums["rows"]
        for reading, inner in self.functions.values():
            function = getattr(torch.tensor(inner.value(), dtype=torch.float64), reading.key[0].operator)
            value += reading.coefficient * float(function(*reading.arguments[0], **reading.arguments[1]))
        return value + sums["others"] / (sums["weight"] or 1)


class Pools:
    """Named values."""

    def __init__(self) -> None:
        self._pools: dict[str, _Pool] = defaultdict(_Pool)
        self._unread: list[tuple[dict[str, Callable[[], list[Reading]]], int, int]] = []

    def add(self, values: dict[str, Terms], rows: int, batch_rows: int) -> None:
        """The values of a micro-batch. One that does not say what it is a mean over counts as the loss does."""
        self._unread.append(({name: read_later(terms) for name, terms in values.items()}, rows, batch_rows))
        if len(self._unread) > _UNREAD:
            self._fold()

    def _fold(self) -> None:
        for pending, rows, batch_rows in self._unread:
            values = {name: read() for name, read in pending.items()}
            counts = [each.over for each in values.get("loss", ()) if each.kind == "mean"]
            for name, readings in values.items():
                weight = counts[0] if len(counts) == 1 and name != "loss" else rows
                self._pools[name].add(readings, rows, batch_rows, weight)
        self._unread = []

    def read(self, world: World) -> dict[str, float]:
        """Every process calls this."""
        self._fold()
        merged: dict[str, _Pool] = defaultdict(_Pool)
        for name, pool in (item for pools in world.gather(self._pools) for item in pools.items()):
            merged[name].merge(pool)
        return {name: pool.value() for name, pool in merged.items()}
