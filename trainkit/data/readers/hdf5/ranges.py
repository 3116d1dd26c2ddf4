"""Which bytes of a file hold some rows of a dataset, so that they can be fetched before they are read."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import h5py
import numpy as np

from trainkit.data.storage import storage_of
from trainkit.data.stores.columns import Box, Fetch, Handles, Spans

Reopen = Callable[[Handles], h5py.Dataset]


class ChunkIndex:
    """Where a dataset's chunks are. It is read when it is first needed."""

    def __init__(self, dataset: h5py.Dataset, reopen: Reopen) -> None:
        self._shape, self._reopen = dataset.chunks, reopen
        self._grid = tuple(-(-length // each) for length, each in zip(dataset.shape, dataset.chunks, strict=True))
        self._places: np.ndarray | None = None

    @classmethod
    def of(cls, dataset: h5py.Dataset, reopen: Reopen) -> "ChunkIndex | None":
        is_known = dataset.chunks and hasattr(dataset.id, "chunk_iter") and not dataset.file.userblock_size
        return cls(dataset, reopen) if is_known else None

    def places(self, handles: Handles) -> np.ndarray:
        """The offset, size and mask of skipped filters of each chunk; zeros for one that was never written."""
        if self._places is None:
            found: list[tuple[int, ...]] = []
            places = np.zeros((*self._grid, 3), np.int64)

            def store() -> None:
                table = np.array(found, np.int64).reshape(-1, 3 + len(self._shape))
                places[tuple((table[:, 3:] // self._shape).T)] = table[:, :3]
                found.clear()

            def note(chunk: Any) -> None:
                found.append((chunk.byte_offset, chunk.size, chunk.filter_mask, *chunk.chunk_offset))
                if len(found) == 4096:
                    store()

            self._reopen(handles).id.chunk_iter(note)
            store()
            self._places = places
        return self._places

    def within(self, handles: Handles, corner: Sequence[int], shape: Sequence[int]) -> np.ndarray:
        """The places of the chunks that a box touches."""
        return self.places(handles)[tuple(map(touched, corner, shape, self._shape))]


def touched(start: int, length: int, chunk: int) -> slice:
    """Along one axis: the numbers of the chunks that a span touches."""
    return slice(start // chunk, (start + length - 1) // chunk + 1)


def fetcher(dataset: h5py.Dataset, index: ChunkIndex | None, path: str, single: bool) -> Fetch | None:
    """`Column.fetch` for a dataset. `single` is for one that is one row as a whole."""
    storage, shape = storage_of(path), dataset.shape
    if not storage.lookahead or not math.prod(shape):
        return None
    offset, item_bytes = dataset.id.get_offset(), dataset.id.get_storage_size() // math.prod(shape)
    if not index and offset is None:
        return None

    def ranges(handles: Handles, start: int, stop: int, box: Box) -> list[tuple[int, int]]:
        spans = [*(slice(0, length) for length in shape[: len(shape) - len(box)]), *box]
        spans = spans if single else [slice(start, stop), *spans[1:]]
        corner, extent = [span.start for span in spans], [span.stop - span.start for span in spans]
        if index:
            chunks = index.within(handles, corner, extent).reshape(-1, 3).tolist()
            return [(place, place + size) for place, size, _ in chunks if size]
        cut = len(shape) - len(box) if box else 0  # a range for each channel of a box
        firsts = np.ix_(*(range(span.start, span.stop) for span in spans[:cut]), *([at] for at in corner[cut:]))
        length = 1 + np.ravel_multi_index([0] * cut + [side - 1 for side in extent[cut:]], shape) if shape else 1
        places = offset + item_bytes * (np.ravel_multi_index(firsts, shape).ravel() if shape else np.zeros(1, int))
        return [(place, place + item_bytes * int(length)) for place in places.tolist()]

    def fetch(handles: Handles, spans: Spans, box: Box) -> int:
        return storage.fetch(path, [each for start, stop in spans for each in ranges(handles, start, stop, box)])

    return fetch
