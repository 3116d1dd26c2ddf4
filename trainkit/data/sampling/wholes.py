"""What a patch needs to know of the whole sample that it is cut from. Each is read once, a slab at a time."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from trainkit.data.files import unchanged
from trainkit.data.stores.columns import BadData, Box, Column, Handles, Part, fetch_rows, within
from trainkit.data.stores.parts import PartStore, unreadable
from trainkit.data.stores.scaling import Moments, Scale

_SLAB = 1 << 22  # numbers
_REMEMBERED = 1 << 15  # answers of each kind
_PLACES = 256  # that are kept of a sample's foreground


class Wholes:
    def __init__(self, store: PartStore, axes: int) -> None:
        self._store, self._axes = store, axes
        self.scale = functools.lru_cache(_REMEMBERED)(self._scale)
        self.foreground = functools.lru_cache(_REMEMBERED)(self._foreground)

    def _scale(self, sample: int, name: str) -> Scale:
        moments, blocks = Moments(), self._store.fields[name].blocks()
        for _, values in self._slabs(sample, name):
            moments.add(values.reshape(1, blocks, -1))
        return moments.scale()

    def _foreground(self, sample: int, name: str) -> np.ndarray:
        """A fair draw of the places at which a mask is not zero, as indices into its flattened last axes."""
        generator = np.random.default_rng([sample, 3])
        places, lots = np.empty(0, np.int64), np.empty(0)
        for first, values in self._slabs(sample, name):
            found = first + np.flatnonzero(np.nan_to_num(values).any(0))
            places, lots = np.append(places, found), np.append(lots, generator.random(len(found)))
            kept = lots.argsort()[:_PLACES]
            places, lots = places[kept], lots[kept]
        return places

    def require_sound(self, sample: int, name: str) -> None:
        """Raise if any part of a sample is bad."""
        for _ in self._slabs(sample, name):
            pass

    def _slabs(self, sample: int, name: str) -> Iterator[tuple[int, np.ndarray]]:
        """Each slab's first place, and its values before standardizing, as [channels, places]."""
        ((part, rows),) = self._store.runs(np.array([sample]))
        assert part
        unscaled, row = self._store.unscaled([name]), int(rows[0])
        columns, shape = part.columns[name], unscaled.fields[name].shape_in(part)
        length, *rest = columns[0].shape[-self._axes :]
        channels, plane = math.prod(shape) // (length * math.prod(rest)), math.prod(rest)
        step = max(1, _SLAB // (channels * plane))
        for start in range(0, length, step):
            box = (slice(start, min(start + step, length)), *(slice(0, each) for each in rest))
            values = np.empty((1, channels, (box[0].stop - start) * plane))
            read_into(unscaled, part, row, name, box, values)
            yield start * plane, values[0]


def read_into(
    store: PartStore, part: Part, row: int, name: str, box: Box, out: np.ndarray, scale: Scale | None = None
) -> None:
    """Convert a box of one field of one sample into `out`."""
    columns = part.columns[name]
    with unchanged(part.stamps), Handles() as handles:
        if store.lookahead:
            fetch_box(columns, handles, row, box)
        try:
            raws = [_read_box(column, handles, row, box)[None] for column in columns]
        except OSError as error:
            raise unreadable(part, name, error) from None
    for reason, fix in store.fields[name].numbers(raws, columns, store.encoding, out, scale).values():
        raise BadData(part.file, reason, fix, store.row_number(part, row))


def fetch_box(columns: list[Column], handles: Handles, row: int, box: Box) -> int:
    """Start to get what `read_into` will read."""
    return sum(fetch_rows([column], handles, [(row, row + 1)], box if column.read_box else ()) for column in columns)


def _read_box(column: Column, handles: Handles, row: int, box: Box) -> np.ndarray:
    if column.read_box:
        return column.read_box(handles, row, box)
    return within(column.read(handles, row, row + 1)[0], box)
