"""Two more ways to shuffle a Dataset: without an index, and into batches of like lengths."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trainkit.data.sampling.order import Cursor, Exact

_ROUNDS = 8
_AT_ONCE = 1 << 14  # places
_SORTED_TOGETHER = 50  # batches


@dataclass(frozen=True)
class Computed(Exact):
    """A shuffle that needs no index: the sample at each place is computed from the place."""

    def loads(self, at: Cursor, batches: int = 1) -> Iterator[np.ndarray]:
        keys = np.random.SeedSequence([self.seed or 0, at.epoch]).generate_state(_ROUNDS, np.uint64)
        size = batches * at.batch_size
        stride = max(1, _AT_ONCE // size) * size
        for first in range(at.start * at.batch_size, self.samples, stride):
            shuffled = permuted(np.arange(first, min(first + stride, self.samples)), self.samples, keys)
            for load in np.split(shuffled, range(size, len(shuffled), size)):
                whole = np.split(load, range(at.batch_size, len(load), at.batch_size))
                yield np.concatenate([np.array_split(batch, at.world)[at.rank] for batch in whole])


def permuted(places: np.ndarray, samples: int, keys: np.ndarray) -> np.ndarray:
    """A Feistel network permutes the numbers below a power of four. Results beyond `samples` go through it again."""
    half = ((samples - 1).bit_length() + 1) // 2 or 1
    values, beyond = places.astype(np.uint64), np.arange(len(places))
    while len(beyond):
        left, right = values[beyond] >> half, values[beyond] & ((1 << half) - 1)
        for key in keys:
            left, right = right, left ^ (_mixed(right + key) >> (64 - half))
        values[beyond] = left << half | right
        beyond = beyond[values[beyond] >= samples]
    return values.astype(np.int64)


def _mixed(values: np.ndarray) -> np.ndarray:
    """The hash of SplitMix64."""
    values = (values ^ values >> 30) * 0xBF58476D1CE4E5B9
    return (values ^ values >> 27) * 0x94D049BB133111EB


def by_length(samples: np.ndarray, lengths: np.ndarray, seed: int, at: Cursor) -> np.ndarray:
    """An epoch's order, in which each batch has samples of like lengths. The batches come in random order."""
    generator = np.random.default_rng([seed, at.epoch])
    full, rest = np.split(generator.permutation(samples), [len(samples) - len(samples) % at.batch_size])
    pools = np.arange(len(full)) // (_SORTED_TOGETHER * at.batch_size)
    batches = full[np.lexsort((lengths[full], pools))].reshape(-1, at.batch_size)
    return np.concatenate([generator.permutation(batches).ravel(), rest])
