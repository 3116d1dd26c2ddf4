"""The samples of files that trainkit reads itself: HDF5, CSV, JSON Lines and Parquet."""

import dataclasses
from typing import Any

import numpy as np

from trainkit.config.data_schema import FieldConfig
from trainkit.data import fitting
from trainkit.data.encoding import Encoding
from trainkit.data.files import File
from trainkit.data.sampling.patches import GridPatches, RandomPatches
from trainkit.data.sampling.series import find_series, require_time_order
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
    for setting, column in (dict(purpose.series) | dict(purpose.grouping)).items():
        if column in config.fields or column != "file":
            fields[setting] = FieldConfig(config.keys_of(column), category=True)
    fields |= {KEPT + name: FieldConfig(key, category=True) for name, key in purpose.kept.items()}
    store = open_store(files, reading.key, purpose, dataclasses.replace(config, fields=fields), encoding, skipped)
    if purpose.ends_in and encoding.rules.refuses:
        require_time_order(store, f"{purpose.ends_in}={{last:...}}")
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

    def named_groups(self, setting: str) -> tuple[Any, np.ndarray]:
        return self.store.named_groups(self.in_store(), setting)

    def cut(self) -> Source:
        reading, config = self.reading, self.store.config
        store: Store
        if config.window.length:
            store = self._windows()
        elif config.patch.size and reading.key == "data.train":
            store = RandomPatches(self.store, self.in_store(), config.patch, reading.seed)
        elif config.patch.size:
            is_stitched = reading.purpose.every_row or self.store.encoding.rules.stitches_scores
            store = GridPatches(self.store, self.in_store(), config.patch, is_stitched)
        else:
            return self
        return ArraySource(store, reading)

    def _windows(self) -> WindowStore:
        store, purpose = self.store, self.reading.purpose
        bounds = [setting for setting in purpose.grouping if setting.endswith(".by")]
        bounds += [
            setting for setting, column in purpose.series.items() if setting in store.columns or column == "file"
        ]
        series = find_series(store, self.chosen, bounds, store.config.window)
        forecasts = purpose.every_row and store.encoding.rules.forecasts
        inputs = [name for name in store.fields if name not in purpose.unread] if forecasts else None
        return WindowStore(store, series, store.config.window, self.reading.key, inputs)
