"""Weighted means of named scalars. They stay on their devices until they are read."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from trainkit.base.world import World


class Means:
    def __init__(self) -> None:
        self._sums: dict[tuple[str, object], Any] = {}  # by name and device
        self._weights: dict[str, float] = {}

    def add(self, scalars: Mapping[str, Tensor | float], factor: float, weight: float) -> None:
        """Each mean is the sum of its values times their `factor`, over the sum of their `weight`."""
        for name, value in scalars.items():
            device = value.device if isinstance(value, Tensor) else None
            if isinstance(value, Tensor):
                value = value.detach().float() * factor
                value = value if value.device.type == "mps" else value.double()
            else:
                value *= factor
            self._sums[name, device] = self._sums.get((name, device), 0) + value
            self._weights[name] = self._weights.get(name, 0) + weight

    def read(self, world: World) -> dict[str, float]:
        """The means over all processes, each of which must call this."""
        sums: Any = Counter()
        weights: Any = Counter()
        for own, counted in world.gather(
            ([(name, float(each)) for (name, _), each in self._sums.items()], self._weights)
        ):
            weights.update(counted)
            for name, value in own:
                sums[name] += value
        return {name: sums[name] / weight for name, weight in weights.items() if weight}
