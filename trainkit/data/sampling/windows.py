"""`data.window`: each sample is some consecutive rows. Windows are cut from the rows only as batches are made."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from trainkit.config.data_schema import WindowConfig
from trainkit.data.sampling.order import spanned
from trainkit.data.stores.columns import GOOD, Rows
from trainkit.data.stores.parts import PartStore
from trainkit.data.stores.store import Held, Store
from trainkit.errors import TrainkitError

log = logging.getLogger(__name__)


class WindowStore(Store):
    can_seek = False

    def __init__(
        self, base: PartStore, chosen: np.ndarray | None, breaks: np.ndarray, config: WindowConfig, key: str
    ) -> None:
        """Windows lie within the `chosen` rows, and none reaches across one of the `breaks`."""
        assert config.length
        self.base, self.encoding, self.skipped = base, base.encoding, base.skipped
        self._length, self._stride = config.length, min(config.stride, base.samples)
        self._steps = {name: range(*field.config.steps or [config.length]) for name, field in base.fields.items()}
        self.fields = {}
        for name, field in base.fields.items():
            if field.kind != "number":
                raise TrainkitError(
                    f"data.window: {name} holds text or lists, which cannot be stacked into windows. "
                    f"Leave it out of data.fields, or set data.fields.{name}.category=true."
                )
            self.fields[name] = replace(field, shape=(len(self._steps[name]), *field.shape))
        self._firsts, lengths = _series(chosen, base.samples, np.union1d(base.breaks(), breaks))
        self.starts: np.ndarray = np.cumsum([0, *np.maximum(0, (lengths - self._length) // self._stride + 1)])
        self.samples, self.chunk_rows = int(self.starts[-1]), max(1, base.chunk_rows // self._stride)
        if len(short := np.flatnonzero(lengths < self._length)):
            ((part, _),) = base.runs(self._firsts[short[:1]])
            cause, example = f"{key}: data.window.length={self._length} is longer than", f"{lengths[short[0]]} rows"
            example += f" in {part.file}" if part else ""
            if not self.samples:
                raise TrainkitError(f"{cause} any unbroken run of its rows, such as {example}. Shorten the window.")
            log.warning(f"{cause} {len(short)} of its files or runs of rows, such as {example}. They give no sample.")

    def first_rows(self, samples: np.ndarray) -> np.ndarray:
        series = self.starts.searchsorted(samples, "right") - 1
        return self._firsts[series] + (samples - self.starts[series]) * self._stride

    @property
    def held_bytes(self) -> int:
        return min(self.row_bytes, self.base.row_bytes * min(self._stride, self._length))

    def read(self, samples: np.ndarray, names: Collection[str] | None = None, threads: int = 1) -> Rows:
        distinct, places = np.unique(samples, return_inverse=True)
        rows = self.hold(distinct, threads)(places)
        return {name: each for name, each in rows.items() if names is None or name in names or name == GOOD}

    def hold(self, samples: np.ndarray, threads: int = 1) -> Held:
        firsts = self.first_rows(samples)
        own = np.minimum(np.diff(firsts, append=firsts[-1:] + self._length), self._length)  # rows before the next one's
        rows, held_at = self.base.read(spanned(firsts, own), None, threads), np.cumsum(own) - own
        steps = {
            name: np.arange(run.start, run.stop) for name, run in (self._steps | {GOOD: range(self._length)}).items()
        }

        def take(places: np.ndarray) -> Rows:
            windows = {name: values.take(held_at[places, None] + steps[name], axis=0) for name, values in rows.items()}
            return windows | {GOOD: windows[GOOD].all(1)} if GOOD in windows else windows

        return take

    def files(self) -> Iterator[str]:
        return self.base.files()

    def groups(self, samples: np.ndarray, setting: str) -> np.ndarray:
        """A window counts as its last row."""
        return self.base.groups(self.first_rows(samples) + self._length - 1, setting)

    def kept(self, samples: np.ndarray) -> Iterator[dict[str, Any]]:
        """A window keeps its first row's cells."""
        return self.base.kept(self.first_rows(samples))


def _series(chosen: np.ndarray | None, rows: int, breaks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first row and the length of each unbroken run."""
    if chosen is None:
        bounds = np.union1d(breaks, [0, rows])
        return bounds[:-1], np.diff(bounds)
    bounds = np.union1d(chosen.searchsorted(breaks), [0, *(np.flatnonzero(np.diff(chosen) > 1) + 1), len(chosen)])
    return chosen[bounds[:-1]], np.diff(bounds)
