"""Large arrays whose memory is used again. Fresh pages cost more to touch than the data costs to read."""

import collections
import math
import weakref

import numpy as np

_LARGE = 1 << 20  # bytes


class Recycler:
    def __init__(self) -> None:
        self._free: collections.deque[np.ndarray] = collections.deque(maxlen=4)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Memory comes back only when the array and all views of it, tensors included, are gone."""
        length = math.prod(shape) * dtype.itemsize
        if length < _LARGE or dtype.hasobject:
            return np.empty(shape, dtype)
        try:
            memory = self._free.pop()
        except IndexError:
            memory = np.empty(0, np.uint8)
        if not length <= len(memory) <= 4 * length:
            memory = np.empty(length, np.uint8)
        flat = np.frombuffer(memory.data[:length], dtype)
        weakref.finalize(flat, self._free.append, memory)
        return flat.reshape(shape)
