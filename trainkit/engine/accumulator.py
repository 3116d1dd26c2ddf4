"""Logged values, combined over micro-batches, batches and processes. They stay on their devices until they are read."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from trainkit.base.world import World

_UNREAD = 1000  # values that may wait on their devices


@dataclass
class Tally:
    reduction: str  # mean, sum, max, min, or ratio: the sum of the values over the sum of their weights
    entries: list[Any] = field(default_factory=list)  # pairs of a value and its weight
    batch: int = 0  # only the values of the latest one count

    def fold(self) -> "Tally":
        """Reduce the entries to one."""
        values, weights = [float(value) for value, _ in self.entries], [float(weight) for _, weight in self.entries]
        if self.reduction == "mean":  # a mean over nothing is NaN, and counts for nothing
            total = sum(value * weight for value, weight in zip(values, weights, strict=True) if weight)
            value = total / sum(weights) if sum(weights) else math.nan
        else:
            value = {"max": max, "min": min}.get(self.reduction, sum)(values)  # type: ignore[operator]
        self.entries = [(value, sum(weights))]
        return self


class Accumulator:
    def __init__(self) -> None:
        self.tallies: dict[str, Tally] = {}

    def add(self, name: str, value: Tensor | float, weight: Tensor | float, reduction: str, batch: int = 0) -> None:
        if name not in self.tallies or self.tallies[name].batch != batch:
            self.tallies[name] = Tally(reduction, batch=batch)
        tally = self.tallies[name]
        tally.entries.append((value, weight))
        if len(tally.entries) > _UNREAD:
            tally.fold()

    def add_mean(self, name: str, value: Tensor | float, count: Tensor | float) -> None:
        self.add(name, value.detach() if isinstance(value, Tensor) else value, count, "mean")

    def add_scaled(self, scalars: Mapping[str, Tensor | float], factor: float, weight: float) -> None:
        """Each result is the sum of its values times their `factor`, over the sum of their `weight`."""
        for name, value in scalars.items():
            self.add(name, (value.detach().float() if isinstance(value, Tensor) else value) * factor, weight, "ratio")

    def gathered(self, world: World) -> dict[str, Tally]:
        """The tallies of all processes together, with one entry each. Every process calls this, or `read`."""
        merged: dict[str, Tally] = {}
        for tallies in world.gather({name: copy.copy(each).fold() for name, each in self.tallies.items()}):
            for name, tally in tallies.items():
                if name not in merged or merged[name].batch < tally.batch:
                    merged[name] = tally
                elif merged[name].batch == tally.batch:
                    merged[name].entries += tally.entries
        return {name: each.fold() for name, each in merged.items()}

    def read(self, world: World) -> dict[str, float]:
        values = {}
        for name, tally in self.gathered(world).items():
            ((value, weight),) = tally.entries
            values[name] = value / weight if tally.reduction == "ratio" else value
        return values
