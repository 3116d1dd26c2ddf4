"""From rows or whole arrays to the samples of a batch: windows, patches and balanced classes."""

import logging

import numpy as np

from trainkit.config.kinds import Key
from trainkit.data.sampling.patches import GridPatches, RandomPatches
from trainkit.data.sampling.windows import WindowStore
from trainkit.data.sources.arrays import ArraySource
from trainkit.data.sources.source import Source
from trainkit.data.stores.parts import PartStore, RowStore, Store
from trainkit.errors import TrainkitError

log = logging.getLogger(__name__)


def cut(source: ArraySource, grouped_by: list[str], overlapping: bool) -> ArraySource:
    """Apply data.window or data.patch. Windows stay within a group, and `overlapping` patches are for stitching."""
    base, reading = source.store, source.reading
    assert isinstance(base, PartStore)
    store: Store
    if base.config.window.length:
        assert isinstance(base, RowStore)
        changes = [source.in_store()[1:][np.diff(source.groups(key)) != 0] for key in grouped_by]
        breaks = np.concatenate([np.empty(0, np.int64), *changes])
        store = WindowStore(base, source.chosen, breaks, base.config.window, reading.key)
    elif base.config.patch.size and reading.key == "data.train":
        store = RandomPatches(base, source.in_store(), base.config.patch, reading.seed)
    elif base.config.patch.size:
        store = GridPatches(base, source.in_store(), base.config.patch, overlapping)
    else:
        return source
    return ArraySource(store, reading, source.buffer)


def balance(source: Source, name: Key) -> None:
    source.classes = source.groups("data.balance")
    counts = np.unique_counts(source.classes).counts
    if len(counts) in (1, len(source.classes)):
        found = "only one value" if len(counts) == 1 else "another value for each sample"
        raise TrainkitError(f"data.balance={name} has {found} in data.train. Name a field of classes.")
    sizes = f"{counts.min():,} to {counts.max():,}"
    log.info(f"data.balance: drawing {len(counts):,} classes of {sizes} samples equally often.")
