"""Putting the results for overlapping patches back together, as one array for each input."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from trainkit.data.stores.columns import Rows, count_of, objects, within
from trainkit.errors import TrainkitError

if TYPE_CHECKING:
    from trainkit.data.sampling.patches import GridPatches


class Stitcher:
    """Where patches overlap, the result is their mean."""

    def __init__(self, store: "GridPatches") -> None:
        self._store, self._done = store, 0
        self.names = store.base.names(store.wholes)  # of the inputs
        self._sums: Rows = {}
        self._counts = np.zeros(0)

    def add(self, rows: Rows) -> Iterator[tuple[int, Rows]]:
        """Add the next patches' results. For each that completes an input, yield its row and the input's results."""
        store, axes = self._store, len(self._store.size)
        for name, values in rows.items():
            if values.shape[1:][-axes:] != store.size or values.dtype.kind != "f":
                raise TrainkitError(
                    f"The model's {name} is {values.dtype}{list(values.shape[1:])} for each patch, which cannot be "
                    f"stitched. Let it return scores that end in the axes of data.patch.size, {list(store.size)}."
                )
        for index in range(count_of(rows)):
            whole = int(store.whole_of(np.array(self._done)))
            shape = store.whole_shapes[whole]
            if self._done == store.firsts[whole]:
                self._counts = np.zeros(shape, np.float32)
                self._sums = {name: np.zeros((*e.shape[1:-axes], *shape), e.dtype) for name, e in rows.items()}
            box = store.box(self._done, shape)
            self._counts[box] += 1
            for name, values in rows.items():
                within(self._sums[name], box)[:] += within(values[index], (slice(e.stop - e.start) for e in box))
            self._done += 1
            if self._done == store.firsts[whole + 1]:
                yield index, {name: objects([each / self._counts]) for name, each in self._sums.items()}
