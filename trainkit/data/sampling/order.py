"""The order of an epoch. It depends on the seed, the epoch, the storage layout and the buffer's size alone.

An order gives each process a run of loads, arrays of samples to read together, and says how many of them
belong to each batch.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from trainkit.base.world import share

ORDER_VERSION = 1  # checkpoints record it; raise it if any seed would give another order
Windows = np.ndarray  # a row of starts and a row of stops, in the shuffled sequence of blocks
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
    """A full shuffle, or file order if there is no seed. Each process takes a consecutive part of each batch."""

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
    version: int  # of the order
    _drawn: dict[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)  # by epoch

    @functools.cached_property
    def _edges(self) -> np.ndarray:
        """Where each stream starts in the shuffled sequence of blocks, and where the last one stops."""
        samples = int(self.bounds[-1])
        return np.array([*(share(samples, each, self.streams).start for each in range(self.streams)), samples])

    def _blocks(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The shuffled sequence of blocks, and where each of them ends in it."""
        if epoch not in self._drawn:
            blocks = np.random.default_rng([self.seed, epoch]).permutation(len(self.bounds) - 1)
            self._drawn[epoch] = blocks, np.cumsum(np.diff(self.bounds)[blocks])
        return self._drawn[epoch]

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

    def turns(self, at: Cursor) -> range:
        each = self.streams * self.window
        return range(at.start * at.batch_size // each, -(-int(self.bounds[-1]) // each))

    def load(self, at: Cursor, turn: int) -> tuple[np.ndarray, np.ndarray]:
        """The samples that a process reads for one window of each stream, in rising order, and their places in turn."""
        windows = np.minimum(self._edges[:-1] + self.window * np.array([[turn], [turn + 1]]), self._edges[1:])
        shuffled = self._shuffled_apart if self.version == 1 else self._shuffled_together
        samples, places = shuffled(windows, at.epoch, turn)
        first = turn * self.streams * self.window
        passed = max(0, at.start * at.batch_size - first)
        places = places[passed:]
        if at.world > 1:
            places = places[self._owners(np.arange(first + passed, first + len(samples)), at.world) == at.rank]
        if len(places) == len(samples):
            return samples, places
        is_used = np.zeros(len(samples), bool)
        is_used[places] = True
        return samples[is_used], (is_used.cumsum() - 1)[places]

    def loads(self, at: Cursor, batches: int = 1) -> Iterator[np.ndarray]:
        """The samples of each turn, however many batches that is."""
        return (samples[places] for samples, places in (self.load(at, turn) for turn in self.turns(at)))

    def _shuffled_together(self, windows: Windows, epoch: int, turn: int) -> tuple[np.ndarray, np.ndarray]:
        """All windows share one permutation, and each is first rotated by a random amount of its own.

        Any two places then get their samples with the same odds as if each window were shuffled by itself.
        """
        firsts, stops = windows
        generator, common = np.random.default_rng([self.seed, epoch, turn, 0, 5]), int(stops[-1] - firsts[-1])
        cuts = firsts + generator.integers(max(common, 1), size=self.streams)
        rotated = np.stack([[cuts, firsts + common], [firsts, cuts]], axis=2).reshape(2, -1)
        samples, places = self._located(np.hstack([rotated, [firsts + common, stops]]), epoch)
        table = places[: self.streams * common].reshape(self.streams, common)
        table.reshape(common, self.streams)[:] = table.take(generator.permutation(common), axis=1).T
        return samples, places

    def _shuffled_apart(self, windows: Windows, epoch: int, turn: int) -> tuple[np.ndarray, np.ndarray]:
        """Version 1, with a permutation for each window."""
        samples, places = self._located(windows, epoch)
        lengths = (windows[1] - windows[0]).tolist()
        shuffled, done = np.empty((self.streams, lengths[0]), np.int64), 0
        for stream, length in enumerate(lengths):
            own = shuffled[stream, :length]
            own[:], done = places[done : done + length], done + length
            np.random.default_rng([self.seed, epoch, turn, stream]).shuffle(own)
        return samples, shuffled.T.reshape(-1)[: len(samples)]

    def _located(self, windows: Windows, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The samples of some windows in rising order, and the places among them of one window after another."""
        starts, lengths = self._spans(windows, epoch)
        by_start = starts.argsort()
        held_at = np.empty_like(starts)
        held_at[by_start] = np.cumsum(lengths[by_start]) - lengths[by_start]
        return spanned(starts[by_start], lengths[by_start]), spanned(held_at, lengths)

    def _spans(self, windows: Windows, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Windows of the shuffled sequence of blocks, as the starts and lengths of runs of samples."""
        blocks, ends = self._blocks(epoch)
        firsts, stops = windows[:, windows[0] < windows[1]]
        low, last = ends.searchsorted(np.array([firsts, stops - 1]), "right")
        high = last + 1
        touched, window = spanned(low, high - low), np.arange(len(low)).repeat(high - low)
        shifts = self.bounds[blocks[touched] + 1] - ends[touched]
        starts = np.maximum(self.bounds[blocks[touched]], firsts[window] + shifts)
        return starts, np.minimum(ends[touched], stops[window]) + shifts - starts


def spanned(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """All numbers of some runs, one run after another."""
    numbers = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    numbers += np.arange(len(numbers))
    return numbers


def by_blocks(
    starts: np.ndarray, chunk_rows: int, buffer_rows: int, subset: np.ndarray | None, seed: int, version: int
) -> Streams:
    """The order for data beyond the buffer, half of which is read while the other is used. `starts` bounds files."""
    streams = next((each for each in _STREAMS if buffer_rows // 2 // each >= 4 * chunk_rows), _STREAMS[-1])
    window = max(1, buffer_rows // 2 // streams)
    block = max(1, window // 2 // chunk_rows) * chunk_rows if chunk_rows <= window else window
    bounds = np.concatenate([*(np.arange(a, b, block) for a, b in itertools.pairwise(starts)), starts[-1:]])
    bounds = bounds if subset is None else np.unique(np.searchsorted(subset, bounds))
    return Streams(bounds, streams, window, seed, version)


def choose(samples: int, fraction: float, seed: int, purpose: int) -> np.ndarray:
    """A mask over a random share of the samples, which has at least one."""
    mask = np.zeros(samples, bool)
    mask[: max(1, round(samples * fraction))] = True
    np.random.default_rng([seed, 0, 0, 0, purpose]).shuffle(mask)
    return mask


def balanced(classes: np.ndarray, seed: int, epoch: int) -> np.ndarray:
    """As many samples as there are, in rising order, with equally many of each class.

    None is repeated before all of its class have been drawn. A large class is gone through over several epochs.
    """
    members = np.split(classes.argsort(kind="stable"), np.cumsum(np.unique_counts(classes).counts)[:-1])
    drawn = []
    for index, own in enumerate(members):
        count = len(share(len(classes), index, len(members)))
        order = np.random.default_rng([seed, 0, 0, 1, index]).permutation(own)
        drawn.append(order.take(np.arange(epoch * count, (epoch + 1) * count) % len(own)))
    return np.sort(np.concatenate(drawn))
