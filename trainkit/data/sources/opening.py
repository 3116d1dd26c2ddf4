"""Choosing the kind of source for what data.train, data.val or data.test gives."""

import dataclasses
import os
from typing import Any

from torch.utils.data import DataLoader

from trainkit.config.targets import Targets, call
from trainkit.data.encoding import Encoding
from trainkit.data.files import list_files, on_disk
from trainkit.data.sources.datasets import open_dataset
from trainkit.data.sources.files import open_files
from trainkit.data.sources.loaders import open_loader
from trainkit.data.sources.source import Reading, Source
from trainkit.data.stores.columns import Skipped
from trainkit.errors import TrainkitError


def open_source(value: Any, reading: Reading, encoding: Encoding, skipped: Skipped) -> Source:
    config, patterns = reading.config, value if isinstance(value, list) else [value]
    if patterns and isinstance(patterns[0], str | os.PathLike):
        files = list_files(list(map(os.fspath, patterns)), reading.key, config.file_order)
        reading = dataclasses.replace(reading, paths=tuple(file.path for file in files))
        if not config.reader and config.sharded and reading.key == "data.train":
            raise TrainkitError(
                "data.sharded is for streams, Datasets and DataLoaders, and data.train names files, of which each "
                "process already reads its own share. Remove it."
            )
        if not config.reader:
            return open_files(files, reading, encoding, skipped)
        value = call(Targets().function(config.reader, "data.reader"), "data.reader", on_disk(reading.paths))
    if isinstance(value, DataLoader):
        return open_loader(value, reading, encoding.rules)
    return open_dataset(value, reading)
