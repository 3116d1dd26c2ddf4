"""Putting the results for overlapping patches back together, as one array for each input."""

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

import numpy as np

from trainkit.data.stores.columns import Rows, count_of, within
from trainkit.errors import TrainkitError

if TYPE_CHECKING:
    from trainkit.data.sampling.patches import GridPatches


class Stitcher:
    """Takes the patches in their order. Where they overlap, the result is their mean."""

    def __init__(self, store: "GridPatches") -> None:
        self._store, self._done, self.size = store, 0, store.size
        self.names = store.base.names(store.wholes)  # of the inputs
        self._sums: Rows = {}
        self._counts = np.zeros(0)

    @property
    def first_patches(self) -> int:
        """How many patches complete the first input."""
        firsts = self._store.firsts
        return int(firsts[(firsts > 0).argmax()])

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Whether an array of this shape has a patch in each row."""
        return tuple(shape[1:][-len(self.size) :]) == self.size

    def require_scores(self, rows: Rows) -> None:
        for name, values in rows.items():
            if not self.fits(values.shape) or values.dtype.kind != "f":
                raise TrainkitError(
                    f"The model's {name} is {values.dtype}{list(values.shape[1:])} for each patch, which cannot be "
                    f"stitched. Let it return scores that end in the axes of data.patch.size, {list(self.size)}."
                )

    def add(self, rows: Rows, exact: Collection[str] = ()) -> Iterator[tuple[int, Rows]]:
        """Add the next patches. For each that completes an input, yield its row and the input's arrays.

        Those named in `exact`, such as a target, are not averaged: a later patch replaces an earlier one.
        """
        store, axes = self._store, len(self.size)
        for index in range(count_of(rows)):
            whole = int(store.whole_of(np.array(self._done)))
            shape = store.whole_shapes[whole]
            if self._done == store.firsts[whole]:
                self._counts = np.zeros(shape, np.float32)
                self._sums = {name: np.zeros((*e.shape[1:-axes], *shape), e.dtype) for name, e in rows.items()}
            box = store.box(self._done, shape)
            self._counts[box] += 1
            for name, values in rows.items():
                place = within(self._sums[name], box)
                patch = within(values[index], (slice(each.stop - each.start) for each in box))
                place[:] = patch if name in exact else place + patch
            self._done += 1
            if self._done == store.firsts[whole + 1]:
                yield index, {name: each if name in exact else each / self._counts for name, each in self._sums.items()}
