"""`data.window`: each sample is some consecutive rows. Windows are cut from the rows only as batches are made."""

import logging
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from trainkit.config.data_schema import WindowConfig
from trainkit.data.sampling.order import spanned
from trainkit.data.sampling.series import Series
from trainkit.data.stores.columns import GOOD, Rows
from trainkit.data.stores.parts import PartStore
from trainkit.data.stores.scaling import Scale
from trainkit.data.stores.store import Held, Store
from trainkit.errors import TrainkitError

log = logging.getLogger(__name__)


class WindowStore(Store):
    can_seek = False

    def __init__(
        self, base: PartStore, series: Series, config: WindowConfig, key: str, inputs: Collection[str] | None = None
    ) -> None:
        """With `inputs`, windows hold only those fields, end where they do, and reach each series' newest row."""
        assert config.length
        fields = {name: field for name, field in base.fields.items() if inputs is None or name in inputs}
        self._steps = {name: range(*field.config.steps or [config.length]) for name, field in fields.items()}
        self._length = max(run.stop for run in self._steps.values()) if inputs else config.length
        self._series, self._stride = series, min(config.stride, base.samples)
        self._own_scale = {name: field for name, field in fields.items() if field.config.standardize == "sample"}
        self.base, self.encoding, self.skipped = base.unscaled(self._own_scale), base.encoding, base.skipped
        self.fields, self.lookahead = {}, base.lookahead
        for name, field in fields.items():
            if field.kind != "number":
                raise TrainkitError(
                    f"data.window: {name} holds text or lists, which cannot be stacked into windows. "
                    f"Leave it out of data.fields, or set data.fields.{name}.category=true."
                )
            self.fields[name] = replace(field, shape=(len(self._steps[name]), *field.shape))
        room = series.lengths - self._length
        strides = -(-room // self._stride) if inputs else room // self._stride
        self.starts: np.ndarray = np.cumsum([0, *np.where(room < 0, 0, strides + 1)])
        self.samples, self.chunk_rows = int(self.starts[-1]), max(1, base.chunk_rows // self._stride)
        if len(short := np.flatnonzero(room < 0)):
            ((part, _),) = base.runs(series.rows(series.firsts[short[:1]]))
            cause = f"{key}: data.window.length={config.length} is longer than"
            example = f"{series.lengths[short[0]]} rows" + (f" in {part.file}" if part else "")
            fix = "Shorten the window"
            if part and part.period and part.period.breaks and not config.irregular:
                fix += ", or set data.window.irregular=true if windows may reach over the gaps in its times"
            if not self.samples:
                raise TrainkitError(f"{cause} any unbroken run of its rows, such as {example}. {fix}.")
            log.warning(
                f"{cause} {len(short)} of its files or runs of rows, such as {example}. They give no sample. {fix}."
            )

    def _firsts(self, samples: np.ndarray) -> np.ndarray:
        """The position in the series at which each window starts."""
        own = self.starts.searchsorted(samples, "right") - 1
        offsets = np.minimum((samples - self.starts[own]) * self._stride, self._series.lengths[own] - self._length)
        return self._series.firsts[own] + offsets

    @property
    def held_bytes(self) -> int:
        return min(self.row_bytes, self.base.row_bytes * min(self._stride, self._length))

    def read(self, samples: np.ndarray, names: Collection[str] | None = None, threads: int = 1) -> Rows:
        distinct, places = np.unique(samples, return_inverse=True)
        rows = self.hold(distinct, threads)(places)
        return {name: each for name, each in rows.items() if names is None or name in names or name == GOOD}

    def _positions(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The positions that windows in rising order cover, and where each window starts among them."""
        firsts = self._firsts(samples)
        own = np.minimum(np.diff(firsts, append=firsts[-1:] + self._length), self._length)  # rows before the next one's
        return spanned(firsts, own), np.cumsum(own) - own

    def _rows(self, samples: np.ndarray) -> np.ndarray:
        return np.unique(self._series.rows(self._positions(np.unique(samples))[0]))

    def fetch(self, samples: np.ndarray, names: Collection[str] | None = None) -> int:
        return self.base.fetch(self._rows(samples), self.fields)

    def prepare(self, loads: Iterable[np.ndarray]) -> int:
        return self.base.prepare(map(self._rows, loads))

    def hold(self, samples: np.ndarray, threads: int = 1) -> Held:
        positions, held_at = self._positions(samples)
        rows = self._read_rows(positions, threads)
        steps = {
            name: np.arange(run.start, run.stop) for name, run in (self._steps | {GOOD: range(self._length)}).items()
        }

        def take(places: np.ndarray) -> Rows:
            windows = {name: values.take(held_at[places, None] + steps[name], axis=0) for name, values in rows.items()}
            windows |= {name: self._standardized(name, windows[name]) for name in self._own_scale}
            return windows | {GOOD: windows[GOOD].all(1)} if GOOD in windows else windows

        return take

    def _read_rows(self, positions: np.ndarray, threads: int) -> Rows:
        if self._series.order is None:
            return self.base.read(positions, self.fields, threads)
        rising, places = np.unique(self._series.rows(positions), return_inverse=True)
        return {name: values[places] for name, values in self.base.read(rising, self.fields, threads).items()}

    def _standardized(self, name: str, windows: np.ndarray) -> np.ndarray:
        """Each window by its own statistics: over its steps, for each key or column."""
        field = self._own_scale[name]
        blocks = field.blocks()
        values = windows.reshape(*windows.shape[:2], blocks, windows[:1, :1].size // blocks)
        return Scale.of(values, (1, 3)).apply(values, field.config.fill).reshape(windows.shape).astype(field.dtype)

    def files(self) -> Iterator[str]:
        return self.base.files()

    def groups(self, samples: np.ndarray, setting: str) -> np.ndarray:
        """A window counts as its last row."""
        rows, places = np.unique(self._series.rows(self._firsts(samples) + self._length - 1), return_inverse=True)
        return self.base.groups(rows, setting)[places]

    def kept(self, samples: np.ndarray) -> Iterator[dict[str, Any]]:
        """A window keeps its first row's cells."""
        return self.base.kept(self._series.rows(self._firsts(samples)))
