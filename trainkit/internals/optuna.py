"""A repair of Optuna's grid sampler under Hydra's sweeper."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def grid_that_never_stops() -> Iterator[None]:
    """The sampler stops its study after the last point, which raises under Hydra if that trial failed.

    The sweeper counts the points itself, so the stop is not needed. It takes no subclass for a grid.
    """
    from optuna import samplers

    sampler: Any = samplers.GridSampler
    after_trial = sampler.after_trial
    sampler.after_trial = lambda *_: None
    try:
        yield
    finally:
        sampler.after_trial = after_trial
