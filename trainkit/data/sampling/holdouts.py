"""Dividing data.train into training, validation and test samples."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainkit.config.data import Holdout
from trainkit.data.sampling.order import choose
from trainkit.data.sources.source import Source
from trainkit.errors import TrainkitError, listing


@dataclass(frozen=True)
class Draw:
    """How data.train is divided. A split that is no part of it has None."""

    seed: int
    fraction: float
    val: Holdout | None
    test: Holdout | None

    @classmethod
    def of(cls, data: Mapping[str, Any], seed: int) -> "Draw":
        return cls(seed, data["fraction"], *(Holdout.of(data[name], f"data.{name}") for name in ("val", "test")))

    def describe(self) -> str:
        return " ".join(f"data.{name}={getattr(self, name) or 'null'}" for name in ("fraction", "val", "test"))


def held_out(source: Source, holdout: Holdout, whole: int, seed: int, name: str) -> np.ndarray:
    """A mask of the samples to hold out. The share is of `whole`, the count before any other split was taken."""
    samples = source.require_picking(f"data.{name}")
    share, purpose = holdout.share * whole / samples, {"test": 2, "val": 3}[name]
    if holdout.by is not None:
        mask = _whole_groups(source.groups(f"data.{name}.by"), share, np.random.default_rng([seed, 0, 0, 0, purpose]))
        if not mask.any():
            origin = listing(source.reading.paths or ["data.train"], 3)
            raise TrainkitError(
                f"data.{name}.by={holdout.by} has only one value in {origin}, so no group can be held out. "
                "Name a column that tells groups apart, or give data with more of them."
            )
    elif holdout.last:
        mask = np.arange(samples) >= samples - max(1, round(samples * share))
    else:
        mask = choose(samples, share, seed, purpose)
    if mask.all():
        raise TrainkitError(f"data.{name}={holdout} leaves none of {whole} samples to train on. Lower it.")
    return mask


def _whole_groups(groups: np.ndarray, share: float, generator: np.random.Generator) -> np.ndarray:
    """Groups in random order, as many as come closest to the share of the samples: at least one, and not all."""
    _, numbers, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order, is_held = generator.permutation(len(sizes)), np.zeros(len(sizes), bool)
    if len(sizes) > 1:
        is_held[order[: np.abs(np.cumsum(sizes[order])[:-1] - share * len(groups)).argmin() + 1]] = True
    return is_held[numbers]
