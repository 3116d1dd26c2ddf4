"""The samples of files that trainkit reads itself: HDF5, CSV, JSON Lines and Parquet."""

import dataclasses

import numpy as np

from trainkit.config.data_schema import FieldConfig
from trainkit.data import fitting
from trainkit.data.encoding import Encoding
from trainkit.data.files import File
from trainkit.data.sampling.patches import GridPatches, RandomPatches
from trainkit.data.sampling.windows import WindowStore
from trainkit.data.sources.arrays import ArraySource
from trainkit.data.sources.source import Reading, Source
from trainkit.data.stores.columns import KEPT, Skipped
from trainkit.data.stores.opening import open_store
from trainkit.data.stores.parts import PartStore
from trainkit.data.stores.store import Store


def open_files(files: list[File], reading: Reading, encoding: Encoding, skipped: Skipped) -> Source:
    """The columns that other settings name are read as further fields, which no batch has."""
    config, purpose = reading.config, reading.purpose
    fields = dict(config.fields)
    for setting, column in purpose.grouping.items():
        if column in config.fields or column != "file":
            fields[setting] = FieldConfig(config.keys_of(column), category=True)
    fields |= {KEPT + name: FieldConfig(key, category=True) for name, key in purpose.kept.items()}
    store = open_store(files, reading.key, purpose, dataclasses.replace(config, fields=fields), encoding, skipped)
    return FileSource(store, reading)


class FileSource(ArraySource):
    """Rows, or whole files, before any windows or patches are cut from them."""

    store: PartStore

    def fit(self, extending: bool) -> None:
        fitting.fit(self, self.store, extending)

    def report_unseen(self, from_weights: bool) -> None:
        if self.store.encoding.vocabularies:
            from trainkit.data.ids import unseen

            unseen.report(self, self.store, from_weights)

    def cut(self) -> Source:
        reading, config = self.reading, self.store.config
        store: Store
        if config.window.length:
            store = WindowStore(self.store, self.chosen, self._group_starts(), config.window, reading.key)
        elif config.patch.size and reading.key == "data.train":
            store = RandomPatches(self.store, self.in_store(), config.patch, reading.seed)
        elif config.patch.size:
            store = GridPatches(self.store, self.in_store(), config.patch, overlapping=reading.purpose.every_row)
        else:
            return self
        return ArraySource(store, reading)

    def _group_starts(self) -> np.ndarray:
        """The rows at which a split's `by` changes its value."""
        settings = [setting for setting in self.reading.purpose.grouping if setting.endswith(".by")]
        starts = [self.in_store()[1:][np.diff(self.groups(setting)) != 0] for setting in settings]
        return np.concatenate([np.empty(0, np.int64), *starts])
