"""The order of an epoch. It depends on the seed, the epoch, the storage layout and the buffer's size alone.

An order gives each process a run of `loads`, arrays of samples to read together, and says how many of them
belong to each batch.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trainkit.base.world import share

_STREAMS = (384, 192, 96, 48, 24)  # these deal out evenly to most numbers of processes


@dataclass(frozen=True)
class Cursor:
    """Where one process is to read from."""

    batch_size: int
    epoch: int = 0
    start: int = 0  # in batches
    rank: int = 0
    world: int = 1


@dataclass(frozen=True)
class Exact:
    """Every sample anywhere, or in file order without a seed. Each process takes a run of each batch."""

    samples: int
    seed: int | None

    def counts(self, at: Cursor) -> Iterator[int]:
        for first in range(at.start * at.batch_size, self.samples, at.batch_size):
            yield len(share(min(at.batch_size, self.samples - first), at.rank, at.world))

    def loads(self, at: Cursor, batches: int = 1) -> Iterator[np.ndarray]:
        shuffled = None if self.seed is None else np.random.default_rng([self.seed, at.epoch]).permutation(self.samples)
        for first in range(at.start * at.batch_size, self.samples, batches * at.batch_size):
            stop = min(first + batches * at.batch_size, self.samples)
            load = np.arange(first, stop) if shuffled is None else shuffled[first:stop]
            if at.world > 1:
                whole = np.split(load, range(at.batch_size, len(load), at.batch_size))
                load = np.concatenate([np.array_split(batch, at.world)[at.rank] for batch in whole])
            yield load


@dataclass(frozen=True)
class Streams:
    """Blocks in random order, cut into equal streams. Each is shuffled a window at a time, and they take turns.

    So a batch draws on many places in the data, and a process that owns some streams reads only their blocks.
    """

    bounds: np.ndarray  # of the blocks
    streams: int
    window: int  # samples of each stream in memory at once
    seed: int

    def _owners(self, positions: np.ndarray, world: int) -> np.ndarray:
        return positions % self.streams % world if world <= self.streams else positions % world

    def counts(self, at: Cursor) -> Iterator[int]:
        samples = int(self.bounds[-1])
        for first in range(at.start * at.batch_size, samples, at.batch_size):
            stop = min(first + at.batch_size, samples)
            yield (
                stop - first
                if at.world == 1
                else int((self._owners(np.arange(first, stop), at.world) == at.rank).sum())
            )

    def loads(self, at: Cursor, batches: int = 1) -> Iterator[np.ndarray]:
        samples, each_round = int(self.bounds[-1]), self.streams * self.window
        blocks = np.random.default_rng([self.seed, at.epoch]).permutation(len(self.bounds) - 1)
        ends = np.cumsum(np.diff(self.bounds)[blocks])
        shifts = self.bounds[blocks + 1] - ends
        resume = at.start * at.batch_size
        for turn in range(resume // each_round, -(-samples // each_round)):
            load = np.empty(min(each_round, samples - turn * each_round), np.int64)
            for stream in range(self.streams):
                window = share(samples, stream, self.streams)[turn * self.window :][: self.window]
                places = np.arange(window.start, window.stop)
                places += shifts[np.searchsorted(ends, places, "right")]
                load[stream :: self.streams] = np.random.default_rng([self.seed, at.epoch, turn, stream]).permutation(
                    places
                )
            first = max(resume, turn * each_round)
            load = load[first - turn * each_round :]
            yield (
                load if at.world == 1 else load[self._owners(np.arange(first, first + len(load)), at.world) == at.rank]
            )


def by_blocks(starts: np.ndarray, chunk_rows: int, buffer_rows: int, subset: np.ndarray | None, seed: int) -> Streams:
    """`starts` bounds the files. Half of the buffer is read while the other half is used."""
    streams = next((each for each in _STREAMS if buffer_rows // 2 // each >= 4 * chunk_rows), _STREAMS[-1])
    window = max(1, buffer_rows // 2 // streams)
    block = max(1, window // 2 // chunk_rows) * chunk_rows if chunk_rows <= window else window
    bounds = np.concatenate([*(np.arange(a, b, block) for a, b in itertools.pairwise(starts)), starts[-1:]])
    return Streams(bounds if subset is None else np.unique(np.searchsorted(subset, bounds)), streams, window, seed)


def choose(samples: int, fraction: float, seed: int, purpose: int) -> np.ndarray:
    """A mask over a random share of the samples, which has at least one."""
    mask = np.zeros(samples, bool)
    mask[: max(1, round(samples * fraction))] = True
    np.random.default_rng([seed, 0, 0, 0, purpose]).shuffle(mask)
    return mask
