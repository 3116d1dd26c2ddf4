"""What does not change is stored once for a run, in checkpoints/shared/, under a digest of its contents."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from trainkit.checkpoint.manifest import SHARED
from trainkit.checkpoint.store import Store
from trainkit.checkpoint.tensorfile import Stream

_SMALLEST = 4096  # bytes of frozen weights that are worth a file


class Shared:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._used: dict[str, Mapping[str, Tensor | Stream]] = {}
        self._vocabularies: dict[object, str] = {}
        self._frozen_file, self._frozen = "", dict[str, str]()  # and the digest of each weight in it

    def vocabulary(self, owner: object, arrays: Callable[[], Mapping[str, np.ndarray]]) -> str:
        if not self._exists(self._vocabularies.get(owner, "")):
            parts = arrays()
            digests = {name: _digest(_stream(each)) for name, each in parts.items()}
            self._vocabularies[owner] = self._put({name: _stream(each) for name, each in parts.items()}, digests)
        self._used.setdefault(self._vocabularies[owner], {})
        return self._vocabularies[owner]

    def split(self, weights: dict[str, Tensor]) -> tuple[str | None, dict[str, Tensor]]:
        """Returns the shared file of frozen weights, and the weights that are not in it.

        Each save reads the frozen ones again, since the user's code may have changed one.
        """
        frozen = {
            name: each for name, each in weights.items() if isinstance(each, nn.Parameter) and not each.requires_grad
        }
        if sum(each.nbytes for each in frozen.values()) < _SMALLEST:
            return None, weights
        digests = {name: _digest(Stream.of(each)) for name, each in frozen.items()}
        if not self._exists(self._frozen_file) or not self._frozen.keys() <= weights.keys():
            self._frozen_file, self._frozen = self._put(frozen, digests), digests
        self._used.setdefault(self._frozen_file, {})
        unchanged = {name for name, digest in digests.items() if self._frozen.get(name) == digest}
        return self._frozen_file, {name: each for name, each in weights.items() if name not in unchanged}

    def take_used(self) -> dict[str, Mapping[str, Tensor | Stream]]:
        """The files that were named since the last call, each with its tensors if it is still to be written."""
        used, self._used = self._used, {}
        return used

    def _exists(self, file: str) -> bool:
        return file in self._used or self._store.has(file)

    def _put(self, tensors: Mapping[str, Tensor | Stream], digests: dict[str, str]) -> str:
        file = f"../{SHARED}/{xxhash.xxh3_128_hexdigest(repr(digests).encode())}.safetensors"
        if not self._exists(file):
            self._used[file] = tensors
        return file


def _stream(array: np.ndarray) -> Stream:
    """An array as tensors, copied a slice at a time, since torch cannot wrap Arrow's read-only memory."""
    slices = (torch.tensor(array[start : start + 2**20]) for start in range(0, len(array), 2**20))
    return Stream(torch.tensor(array[:0]).dtype, array.shape, slices)


def _digest(stream: Stream) -> str:
    digest = xxhash.xxh3_128(repr((stream.dtype, stream.shape)).encode())
    for piece in stream.pieces():
        digest.update(piece.data)
    return digest.hexdigest()
