"""The interface for reading samples by their number."""

import abc
import collections
import functools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from trainkit.data.encoding import Encoding
from trainkit.data.stores.columns import GOOD, Rows, Skipped
from trainkit.data.stores.fields import Field
from trainkit.data.stores.recycling import Recycler

if TYPE_CHECKING:
    from trainkit.data.sampling.stitching import Stitcher

Held = Callable[[np.ndarray], Rows]  # from places among some samples to their values
LONGEST_READ = 16 << 20  # bytes


class Store(abc.ABC):
    samples: int
    fields: dict[str, Field]
    encoding: Encoding
    skipped: Skipped
    chunk_rows = 1
    can_seek = True  # reading one sample costs little more than reading it among its neighbours
    lookahead = 0  # bytes to `fetch` before they are read; 0 for files on a disk
    starts: np.ndarray | None = None  # of the runs of samples that are stored together; None if each is by itself

    @abc.abstractmethod
    def read(self, samples: np.ndarray, names: Collection[str] | None = None, threads: int = 1) -> Rows: ...

    @abc.abstractmethod
    def groups(self, samples: np.ndarray, setting: str) -> np.ndarray:
        """As `Source.groups`."""

    @abc.abstractmethod
    def files(self) -> Iterator[str]:
        """The files that reading opens."""

    @abc.abstractmethod
    def kept(self, samples: np.ndarray) -> Iterator[dict[str, Any]]:
        """The columns of predict.keep as Arrow arrays, for a run of the samples at a time."""

    @functools.cached_property
    def row_bytes(self) -> int:
        return max(1, sum(field.row_bytes for field in self.fields.values()))

    @property
    def held_bytes(self) -> int:
        """What `hold` needs for each sample."""
        return self.row_bytes

    def hold(self, samples: np.ndarray, threads: int = 1) -> Held:
        """Read samples, which are in rising order, to be taken in any other."""
        rows = self.read(samples, None, threads)

        def take(name: str, places: np.ndarray) -> np.ndarray:
            out = self._memory[name].empty((len(places), *rows[name].shape[1:]), rows[name].dtype)
            return rows[name].take(places, 0, out, "clip")  # the default mode would copy them twice

        return lambda places: {name: take(name, places) for name in rows}

    @functools.cached_property
    def _memory(self) -> dict[str, Recycler]:
        return collections.defaultdict(Recycler)

    def fetch(self, samples: np.ndarray, names: Collection[str] | None = None) -> int:
        """Start to get the bytes of samples that will soon be read. Returns how many they are."""
        return 0

    def prepare(self, loads: Iterable[np.ndarray]) -> int:
        """Get ready to read the next loads, where that is cheaper for many at once. Returns how many, at least 1."""
        return sys.maxsize

    def in_epoch(self, epoch: int) -> "Store":
        return self

    def stitcher(self) -> "Stitcher | None":
        return None

    def shapes(self, samples: np.ndarray, name: str) -> np.ndarray:
        """The shape of a padded field in each sample, or zeros for a sample that is skipped."""
        names = None if self.skipped.allowed else [name]  # any field may be the reason to skip
        step = max(1, LONGEST_READ // self.row_bytes)
        reads = (self.read(samples[first : first + step], names) for first in range(0, len(samples), step))
        return np.concatenate([self.fields[name].shapes_of(rows[name], rows.get(GOOD)) for rows in reads])
