"""Opening the training, validation and test data."""

import dataclasses
import logging
import os
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader

from trainkit.base import randomness
from trainkit.config.data import Holdout
from trainkit.config.data_schema import DataConfig, FieldConfig
from trainkit.config.kinds import Key
from trainkit.config.targets import Targets, call
from trainkit.data import fitting
from trainkit.data.encoding import Encoding
from trainkit.data.files import File, list_files, warn_of_order
from trainkit.data.sampling import cutting
from trainkit.data.sampling.holdouts import Draw, held_out
from trainkit.data.sampling.order import choose
from trainkit.data.sources import loaders
from trainkit.data.sources.arrays import ArraySource
from trainkit.data.sources.datasets import DatasetSource, is_indexed
from trainkit.data.sources.selected import with_fields
from trainkit.data.sources.source import Reading, Source
from trainkit.data.stores.columns import Skipped
from trainkit.data.stores.opening import Purpose, open_store
from trainkit.errors import TrainkitError, listing, suggest

log = logging.getLogger(__name__)

Start = Literal["fresh", "load", "weights", "extend"]  # where the encoding comes from


class Splits:
    """Opens each split when it is first asked for."""

    def __init__(
        self,
        config: DataConfig,
        seed: int,
        saved: Encoding | None = None,
        given: Mapping[str, Any] | None = None,
        draw: Draw | None = None,
        start: Start = "load",
    ) -> None:
        self.config, self.seed, self.given = config, seed, dict(given or {})
        self.draw = draw or Draw.of(vars(config), seed)
        self.encoding, self._start = saved or Encoding(), start if saved else "fresh"
        self.skipped = Skipped(config.on_error == "skip")
        self.files: dict[str, list[File]] = {}  # of each split that is open
        self.offered: set[str] = set()  # among `given`, those that a Lightning object has, and nobody asked for
        self.loaders: dict[str, DataLoader[Any]] = {}  # of each split that is open and is one
        self.of_test = Purpose()
        self._inherited = list(self.encoding.coders)
        self._rows: dict[str, Source] = {}  # before windows or patches are cut from them
        self._sources: dict[str, Source] = {}
        fitting.take_from_config(config.fields, self.encoding, self._start == "extend")

    def for_predicting(self, unread: list[Any], optional: list[Any]) -> "Splits":
        """Splits that read data.test without its target, and skip no row, since results are matched by order."""
        splits, data = self, self.config
        if not self._holdout("test"):
            fields = {name: field for name, field in data.fields.items() if name not in unread}
            patch = dataclasses.replace(data.patch, fields=[name for name in data.patch.fields if name not in unread])
            data = dataclasses.replace(data, fields=fields, patch=patch, on_error="fail")
            splits = Splits(data, self.seed, self.fitted(), self.given, self.draw)
        splits.of_test = Purpose(every_row=True, optional=tuple(name for name in optional if name in data.fields))
        return splits

    def has(self, name: str) -> bool:
        return name in self.given or getattr(self.config, name) is not None

    def get(self, name: str) -> Source:
        if name not in self._sources:
            self._sources[name] = source = self._sampled(name, self.rows(name))
            self._announce(source, self.rows(name))
        return self._sources[name]

    def rows(self, name: str) -> Source:
        if name not in self._rows and (name == "train" or self._holdout(name)):
            self._open_training()
        elif name not in self._rows:
            self.fitted()
            self._rows[name] = self._open(name)
        return self._rows[name]

    def opened(self) -> list[Source]:
        """The splits that have been opened so far."""
        return list(self._rows.values())

    def fitted(self) -> Encoding:
        if self._start not in ("load", "weights") and self.has("train"):
            self.get("train")
        return self.encoding

    def values(self, name: str) -> torch.Tensor:
        """A field of all training samples."""
        source = self.rows("train")
        fields = source.store.fields if isinstance(source, ArraySource) else {}
        if name not in (known := [each for each, field in fields.items() if field.kind == "number"]):
            raise TrainkitError(f"${{values:{name}}} names no field of numbers in files. {suggest(name, known)}")
        assert isinstance(source, ArraySource)
        return torch.cat([torch.tensor(rows[name]) for rows in source.scan([name])])

    def _holdout(self, name: str) -> Holdout | None:
        return None if name in self.given else Holdout.of(getattr(self.config, name), f"data.{name}")

    def _reading(self, name: str) -> Reading:
        config, trains = self.config, name == "train"

        def function(key: str) -> Any:
            return getattr(config, key) and Targets().function(getattr(config, key), f"data.{key}")

        collate, transform = function("collate"), _chained(function("transform"), trains and function("augment"))
        shuffle = config.shuffle and trains
        reading = Reading(
            f"data.{name}",
            config,
            config.batch_size,
            self.seed,
            shuffle,
            config.workers,
            collate,
            transform,
            tuple(file.path for file in self.files.get(name, [])),
        )
        if (loader := self.loaders.get("train" if self._holdout(name) else name)) is not None:
            reading = loaders.reading_of(loader, reading, config)
        return dataclasses.replace(reading, drop_last=False) if self._holdout(name) else reading

    def _open_training(self) -> None:
        source, draw = self._open("train"), self.draw
        if not self.config.window.length:
            source = self._fraction_of(source)
        whole, files = source.samples or 0, self.files.get("train", [])
        for name, holdout in (("test", draw.test), ("val", draw.val)):
            if not holdout or name in self.given:
                continue
            _require_length(source, f"data.{name}")
            if self.config.window.length and holdout.by is None and not holdout.last:
                raise TrainkitError(
                    f"data.{name}={holdout} holds out rows at random, and the windows around them would be trained "
                    f"on. Use data.{name}={{last:{holdout}}}, or {{fraction:{holdout},by:file}}."
                )
            origin = listing((file.path for file in files), 3) if files else "data.train"
            mask = held_out(source, holdout, whole, draw.seed, name, origin)
            if self._holdout(name):
                self._rows[name], self.files[name] = source.subset(mask, self._reading(name)), files
            source = source.subset(~mask, source.reading)
        if isinstance(source, ArraySource):
            fitting.fit(source, self.encoding, self._start == "extend")
            coders = self.encoding.coders  # ${vocab:} gives them in the order of the fields
            self.encoding.coders = {
                n: coders[n] for n in (*self._inherited, *source.store.fields, *coders) if n in coders
            }
        self._rows["train"] = source

    def _fraction_of(self, source: Source) -> Source:
        if self.draw.fraction == 1:
            return source
        _require_length(source, "data.fraction")
        return source.subset(choose(source.samples or 0, self.draw.fraction, self.draw.seed, 1), source.reading)

    def _columns_of_settings(self) -> dict[str, Key]:
        """The fields or columns by which data.train is grouped or balanced."""
        holdouts = {name: each for name in ("val", "test") if (each := getattr(self.draw, name))}
        named = {f"data.{name}.by": each.by for name, each in holdouts.items()} | {"data.balance": self.config.balance}
        return {key: column for key, column in named.items() if column is not None}

    def _open(self, name: str) -> Source:
        key, config = f"data.{name}", self.config
        if not self.has(name):
            raise TrainkitError(f"{key} is not set. Give a file, folder, glob or Dataset, as in {key}=table.csv.")
        value = self.given.get(name, getattr(config, name))
        with randomness.seeded(self.draw.seed, ("train", "val", "test").index(name)):
            if name not in self.given and isinstance(value, dict):
                value = Targets().create(value, key)
            paths = value if isinstance(value, list) else [value]
            if paths and isinstance(paths[0], str | os.PathLike):
                self.files[name] = files = list_files(list(map(os.fspath, paths)), key, config.file_order)
                if self._is_in_order(name) and config.file_order == "name":
                    warn_of_order(files, key)
                if not config.reader:
                    return self._of_files(name, files)
                value = call(Targets().function(config.reader, "data.reader"), "data.reader", [f.path for f in files])
        return self._of_dataset(name, value)

    def _is_in_order(self, name: str) -> bool:
        ends_are_held_out = any(each and each.last for each in (self.draw.val, self.draw.test))
        return (not self.config.shuffle or ends_are_held_out) if name == "train" else self._purpose(name).every_row

    def _purpose(self, name: str) -> Purpose:
        return self.of_test if name == "test" else Purpose()

    def _of_files(self, name: str, files: list[File]) -> ArraySource:
        fields = dict(self.config.fields)
        for key, column in self._columns_of_settings().items() if name == "train" else ():
            if column in fields or column != "file":
                fields[key] = FieldConfig(self._keys_of(column), category=True)
        config = dataclasses.replace(self.config, fields=fields)
        store = open_store(files, f"data.{name}", self._purpose(name), config, self.encoding, self.skipped)
        return ArraySource(store, self._reading(name), config.shuffle_buffer)

    def _keys_of(self, column: Key) -> list[Key]:
        """The columns that a setting names. A field's name stands for that field's columns."""
        field = self.config.fields.get(str(column))
        return field.keys(str(column)) if field else [column]

    def _of_dataset(self, name: str, dataset: Any) -> Source:
        key, config = f"data.{name}", self.config
        if isinstance(dataset, DataLoader):
            self.loaders[name], dataset = dataset, dataset.dataset
        if not is_indexed(dataset) and (not isinstance(dataset, Iterable) or isinstance(dataset, Generator)):
            raise TrainkitError(
                f"{key} is a {type(dataset).__name__}, which cannot be read once an epoch. Give a torch Dataset."
            )
        if config.window.length or config.patch.size:
            raise TrainkitError(
                f"data.window and data.patch cut samples from files, but {key} is a Dataset. Cut them there instead."
            )
        columns = {setting: self._keys_of(column)[0] for setting, column in self._columns_of_settings().items()}
        selected = with_fields(dataset, config.fields, key, self._purpose(name).optional)
        if name in self.loaders and loaders.has_own_order(self.loaders[name]):
            if self._purpose(name).every_row:
                log.warning(f"{key} has a sampler of its own, so the predictions are in that one's order.")
            return loaders.SampledSource(self.loaders[name], selected, self._reading(name))
        return DatasetSource(selected, self._reading(name), dataset, columns)

    def _sampled(self, name: str, source: Source) -> Source:
        if isinstance(source, ArraySource):
            is_own = name == "train" or self._holdout(name)
            grouped_by = [key for key in self._columns_of_settings() if key.endswith(".by") and is_own]
            source = cutting.cut(source, grouped_by, overlapping=self._purpose(name).every_row)
        if name != "train":
            return source
        if isinstance(source, ArraySource):
            fitting.note_widths(source.store, self.encoding)
        if self.config.window.length:
            source = self._fraction_of(source)
        if self.config.balance is not None:
            _require_length(source, "data.balance")
            cutting.balance(source, self.config.balance)
        return source

    def _announce(self, source: Source, rows: Source) -> None:
        key, count = source.reading.key, "a stream of" if source.samples is None else f"{source.samples:,}"
        if not isinstance(source, ArraySource) or not isinstance(rows, ArraySource):
            log.info(f"{key}: {count} samples")
            return
        kinds = []
        for name, field in source.store.fields.items():
            if field.is_category and name not in self.encoding.coders:
                raise TrainkitError(
                    f"data.fields.{name} is a category, but has no vocabulary. "
                    "Set data.train, or checkpoint.load to a run that had this field."
                )
            is_number = field.kind == "number"
            kinds.append(f"{name} {field.dtype}{list(field.shape) or ''}" if is_number else f"{name} {field.kind}")
        log.info(f"{key}: {count} samples of {listing(kinds, 40)}")
        if self.encoding.vocabularies:
            from trainkit.data.ids import unseen

            unseen.report(rows, from_weights=key == "data.train" and self._start == "weights")


def _chained(first: Any, second: Any) -> Callable[[Any], Any] | None:
    return (lambda batch: second(first(batch))) if first and second else first or second or None


def _require_length(source: Source, key: str) -> None:
    if source.samples is None or (isinstance(source, DatasetSource) and not is_indexed(source.dataset)):
        raise TrainkitError(
            f"{key} picks samples, but data.train is a stream, which cannot be split. Give separate datasets."
        )
