"""Data that fits the shuffle buffer, read once and then gathered in any order."""

import mmap

import numpy as np

from trainkit.data.stores import Rows, RowStore
from trainkit.errors import TrainkitError


class Resident:
    """Fields that can be mapped cost no private memory, and all processes share them."""

    def __init__(self, store: RowStore, chosen: np.ndarray | None, threads: int) -> None:
        self.store, self.chosen = store, chosen
        may_map = chosen is None or 2 * len(chosen) > store.samples
        self.mapped = {name: values for name in store.fields if may_map and (values := store.mapped(name)) is not None}
        rest = [name for name in store.fields if name not in self.mapped]
        self.copied = store.read(np.arange(store.samples) if chosen is None else chosen, rest, threads)

    def take(self, places: np.ndarray) -> Rows:
        rows = places if self.chosen is None or not self.mapped else self.chosen[places]
        taken = {name: self._whole(values).take(rows, axis=0) for name, values in self.mapped.items()}
        taken |= {name: values.take(places, axis=0) for name, values in self.copied.items()}
        return {name: taken.pop(name) for name in self.store.fields} | taken

    def _whole(self, values: np.ndarray) -> np.ndarray:
        """Reading a mapping past the end of its file would kill the process."""
        pages = values.base
        while isinstance(pages, np.ndarray):
            pages = pages.base
        if isinstance(pages, mmap.mmap) and pages.size() < len(pages):
            raise TrainkitError(f"{self.store.parts[0].file} was truncated during the run. Restore it, and resume.")
        return values
