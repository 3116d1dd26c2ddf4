"""Putting the results for overlapping patches back together, as one array for each input."""

import os
from collections.abc import Iterator

import numpy as np

from trainkit.data.sampling.patches import GridPatches
from trainkit.data.stores.columns import Rows, count_of, objects, within
from trainkit.data.stores.parts import FileStore, PartStore
from trainkit.errors import TrainkitError


class Stitcher:
    """Where patches overlap, the result is their mean."""

    def __init__(self, store: GridPatches) -> None:
        self._store, self._done = store, 0
        self._sums: Rows = {}
        self._counts = np.zeros(0)

    def add(self, rows: Rows) -> Iterator[Rows]:
        """Takes the results of the next patches, and yields those of each input that they complete."""
        store, axes = self._store, len(self._store.size)
        for name, values in rows.items():
            if values.shape[1:][-axes:] != store.size or values.dtype.kind != "f":
                raise TrainkitError(
                    f"The model's {name} is {values.dtype}{list(values.shape[1:])} for each patch, which cannot be "
                    f"stitched. Let it return scores that end in the axes of data.patch.size, {list(store.size)}."
                )
        for index in range(count_of(rows)):
            whole = int(store.whole_of(np.array(self._done)))
            shape = store.shapes[whole]
            if self._done == store.firsts[whole]:
                self._counts = np.zeros(shape, np.float32)
                self._sums = {name: np.zeros((*e.shape[1:-axes], *shape), e.dtype) for name, e in rows.items()}
            box = store.box(self._done, shape)
            self._counts[box] += 1
            for name, values in rows.items():
                within(self._sums[name], box)[:] += within(values[index], (slice(e.stop - e.start) for e in box))
            self._done += 1
            if self._done == store.firsts[whole + 1]:
                yield {name: objects([each / self._counts]) for name, each in self._sums.items()}


def names_of(store: PartStore, samples: np.ndarray) -> list[str]:
    """For one file a sample, its path from the folder that holds them all, without the suffix. Otherwise its number."""
    if not isinstance(store, FileStore):
        return list(map(str, samples.tolist()))
    paths = [os.path.abspath(store.paths[sample]) for sample in samples]
    root = os.path.commonpath(list(map(os.path.dirname, paths)))
    names = [os.path.splitext(os.path.relpath(path, root))[0].replace(os.sep, "_") for path in paths]
    return names if len(set(names)) == len(names) else [f"{index}_{name}" for index, name in enumerate(names)]
