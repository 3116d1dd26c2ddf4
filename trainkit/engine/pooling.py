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
    functions: dict[Key, tuple[Reading, list["_Pool"]]] = field(default_factory=dict)
    extremes: dict[Key, Reading] = field(default_factory=dict)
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
                sums[each.kind] += each.amount * (1 if each.kind == "sum" else batch_rows)
            elif each.kind in ("max", "min"):
                self._keep_extreme(each)
            elif each.kind == "function":
                for pool, inner in zip(self._arguments_of(each), each.inner, strict=True):
                    pool.add(inner, rows, batch_rows, weight)
            else:
                sums["others"] += weight and each.amount * weight

    def _arguments_of(self, function: Reading) -> list["_Pool"]:
        return self.functions.setdefault(function.key, (function, [_Pool() for _ in function.inner]))[1]

    def _keep_extreme(self, new: Reading) -> None:
        wants_more = (new.kind == "max") == (new.coefficient > 0)
        if new.key not in self.extremes or (new.amount > self.extremes[new.key].amount) == wants_more:
            self.extremes[new.key] = new

    def merge(self, other: "_Pool") -> None:
        for name, value in other.sums.items():
            self.sums[name] += value
        self.forms |= other.forms
        for each in other.extremes.values():
            self._keep_extreme(each)
        for reading, others in other.functions.values():
            for pool, inner in zip(self._arguments_of(reading), others, strict=True):
                pool.merge(inner)

    def value(self, totals: bool = False) -> float:
        """Without `totals`, a sum is given for each row. An untested one is its mean over the batches."""
        sums, keys = self.sums, {key for form in self.forms for key in form}
        if sums["unmatched"] or irregularity(list(self.forms.values())):  # as for a loop over the rows
            return sums["batches"] / sums["weight"] if sums["weight"] else math.nan
        counted = sorted(key for key in keys if sums["below", key])
        if (keys and not counted) or not (keys or sums["weight"]):
            return math.nan
        value = sum(sums["above", key] / sums["below", key] for key in counted)
        value += sums["sum"] / (1 if totals else sums["rows"]) + sums["bare sum"] / sums["rows"]
        value += sum(each.amount for each in self.extremes.values())
        for reading, inner in self.functions.values():
            first, *others = (torch.tensor(each.value(totals=True), dtype=torch.float64) for each in inner)
            function = getattr(first, reading.key[0].operator)
            value += reading.coefficient * float(function(*others, *reading.arguments[0], **reading.arguments[1]))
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

    def read(self, world: World, totals: bool = False) -> dict[str, float]:
        """Every process calls this."""
        self._fold()
        merged: dict[str, _Pool] = defaultdict(_Pool)
        for name, pool in (item for pools in world.gather(self._pools) for item in pools.items()):
            merged[name].merge(pool)
        return {name: pool.value(totals) for name, pool in merged.items()}
