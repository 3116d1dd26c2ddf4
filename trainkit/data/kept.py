"""`predict.keep`: columns of the input, read again as they are stored, to be written beside the results."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from trainkit.config.data_schema import FieldConfig
from trainkit.config.kinds import Key
from trainkit.data.files import File, data_files
from trainkit.data.ids import words
from trainkit.data.readers.tabular.blocks import Request
from trainkit.data.readers.tabular.formats import blocks
from trainkit.data.sampling.windows import WindowStore
from trainkit.data.sources.arrays import ArraySource
from trainkit.data.sources.datasets import DatasetSource, is_indexed, item_of
from trainkit.data.splits import Splits
from trainkit.data.stores.columns import Skipped
from trainkit.data.stores.opening import Purpose, open_store
from trainkit.data.stores.parts import PartStore
from trainkit.errors import TrainkitError

_AT_ONCE = 4096


class Kept:
    def __init__(self, splits: Splits, columns: dict[str, list[Key]]) -> None:
        """`columns` has the keys for each name in the output. A window keeps its first row's values."""
        source, rows = splits.get("test"), splits.rows("test")
        for name, keys in columns.items():
            if len(keys) > 1:
                raise TrainkitError(f"predict.keep: {name} is made of several columns. Name those instead.")
        if splits.skipped.allowed:
            raise TrainkitError("predict.keep needs every row of the data. Set data.on_error=fail.")
        self._keys = {name: keys[0] for name, keys in columns.items()}
        if isinstance(rows, ArraySource) and isinstance(source, ArraySource):
            windows = source.store if isinstance(source.store, WindowStore) else None
            self._tables = self._of_files(
                splits, rows, windows.first_rows(source.in_store()) if windows else rows.in_store()
            )
        else:
            assert isinstance(rows, DatasetSource)
            self._tables = self._of_dataset(rows.given)
        self._rest = next(self._tables)  # a missing column shows now

    def take(self, count: int) -> dict[str, Any]:
        while len(self._rest) < count:
            self._rest = pa.concat_tables([self._rest, next(self._tables)], promote_options="permissive")
        taken, self._rest = self._rest[:count], self._rest[count:]
        return {name: taken[name].combine_chunks() for name in taken.column_names}

    def _of_dataset(self, dataset: Any) -> Iterator[Any]:
        for sample in map(dataset.__getitem__, range(len(dataset))) if is_indexed(dataset) else dataset:
            items = {name: item_of(sample, key, "predict.keep") for name, key in self._keys.items()}
            yield pa.table({name: [np.asarray(each).tolist()] for name, each in items.items()})

    def _of_files(self, splits: Splits, rows: ArraySource, wanted: np.ndarray) -> Iterator[Any]:
        assert isinstance(rows.store, PartStore)
        files, are_hdf5 = data_files(splits.files["test"], "data.test", warn=False)
        config, is_new = rows.store.config, rows.chosen is None
        own = {f"predict.keep.{name}": FieldConfig(key, category=True) for name, key in self._keys.items()}
        config = dataclasses.replace(config, fields=config.fields | own)
        purpose = splits.of_test if is_new else Purpose()
        if are_hdf5:
            return self._of_hdf5(
                open_store(files, "data.test", purpose, config, splits.encoding, Skipped(False)), wanted
            )
        request = Request(
            config.fields, config.csv, Skipped(False), lambda _: None, purpose.every_row, purpose.optional, True
        )
        return self._of_tables(files, request, wanted)

    def _of_tables(self, files: list[File], request: Request, wanted: np.ndarray) -> Iterator[Any]:
        first = 0
        for block in (block for file in files for block in blocks(file, request)):
            arrays = {name: block.cells[f"predict.keep.{name}"][0][1] for name in self._keys}
            low, high = wanted.searchsorted([first, first + len(block.lines)])
            yield pa.table(arrays).take(wanted[low:high] - first)
            first += len(block.lines)

    def _of_hdf5(self, store: PartStore, wanted: np.ndarray) -> Iterator[Any]:
        def array(here: slice, values: np.ndarray, labels: words.Labels | None) -> Any:
            if len(values) != here.stop - here.start:
                raise TrainkitError("predict.keep: a key has several values for each sample. Name ones with a single.")
            if labels:
                return labels.with_empty().take(labels.places(values))
            return pa.array(values.astype(values.dtype.newbyteorder("=")))

        for start in range(0, len(wanted), _AT_ONCE):
            runs = {name: store.stored(wanted[start : start + _AT_ONCE], f"predict.keep.{name}") for name in self._keys}
            yield pa.table({name: pa.concat_arrays([array(*run) for run in each]) for name, each in runs.items()})
