"""A digest of each row of a shard, by which a save finds the rows that have changed, whatever code changed them."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import torch
from torch import Tensor

from trainkit.base import jit, mapped
from trainkit.base.shards import Shard
from trainkit.checkpoint.tensorfile import rows_at_once


def _add_products(words: np.ndarray, keys: np.ndarray, sums: np.ndarray) -> None:
    for row in range(words.shape[0]):
        total = np.uint64(0)
        for column in range(words.shape[1]):
            total += np.uint64(words[row, column]) * np.uint64(keys[column])
        sums[row] += total


_add = jit.cached(functools.partial(numba.njit, nogil=True), _add_products)


@functools.cache
def _keys(part: int, count: int) -> np.ndarray:
    return np.random.default_rng(part).integers(1, 2**32, count, np.uint32)


def _words(rows: Tensor) -> np.ndarray:
    octets = rows.cpu().contiguous().view(len(rows), -1).view(torch.uint8).numpy()
    return octets.view(np.uint16 if octets.shape[1] % 4 else np.uint32)


def row_digests(shard: Shard) -> np.ndarray:
    """32 bits for each row with its state, so a change goes unseen about once in 2^31 times.

    It is the sum of the row's words times random keys, a universal hash that runs at the speed of memory.
    """
    parts = [mapped.on_host(each) for each in shard.parts.values()]
    digests = np.zeros(len(shard.rows), np.uint32)
    step = min(rows_at_once(shard.values.shape, shard.values.dtype), 1 << 16)

    def fill(start: int) -> None:
        sums = np.zeros(min(step, len(digests) - start), np.uint64)
        for index, part in enumerate(parts):
            words = _words(part[start : start + step])
            _add(words, _keys(index, words.shape[1]), sums)
        digests[start : start + step] = (sums * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32)

    starts = range(0, len(digests) * bool(shard.values.numel()), step)
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        list((threads.map if all(part.is_cpu for part in parts) else map)(fill, starts))
    return digests
