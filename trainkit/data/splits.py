"""Opening the training, validation and test data."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch

from trainkit.base import randomness
from trainkit.config.data import Holdout
from trainkit.config.data_schema import DataConfig
from trainkit.config.kinds import Key
from trainkit.config.targets import Targets
from trainkit.data import fitting
from trainkit.data.encoding import Encoding
from trainkit.data.sampling.holdouts import Divider, Draw
from trainkit.data.sampling.order import choose
from trainkit.data.sources.opening import open_source
from trainkit.data.sources.source import Reading, Source
from trainkit.data.storage import BUCKET
from trainkit.data.stores.columns import Skipped
from trainkit.data.stores.opening import Purpose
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
        binary: Mapping[str, str] | None = None,
    ) -> None:
        self.encoding, self._start = saved or Encoding(), start if saved else "fresh"
        if binary is not None:
            self.encoding.binary = dict(binary)
        division = self.encoding.division
        self.config = dataclasses.replace(config, file_order=config.file_order or division.file_order)
        self.seed, self.given, self.draw = seed, dict(given or {}), draw or Draw.of(vars(config), seed)
        if division.seed is not None:
            self.draw = self.draw.with_seed(division.seed)
        if self.encoding.rules.keeps_series:
            division.series |= self._grouping()
        self.skipped = Skipped(config.on_error == "skip")
        self.offered: set[str] = set()  # among `given`, those that a Lightning object has, and nobody asked for
        self.of_test = Purpose()
        self._inherited = list(self.encoding.coders)
        self._rows: dict[str, Source] = {}  # before windows or patches are cut from them
        self._sources: dict[str, Source] = {}
        BUCKET.use_cache(config)
        fitting.take_from_config(config.fields, self.encoding, self._start == "extend")

    def for_predicting(self, unread: list[Any], optional: list[Any], keep: Sequence[Key]) -> "Splits":
        """Splits that read data.test without its target, and skip no row, since results are matched by order."""
        data, kept = self.config, {str(name): self._kept_key(name) for name in keep}
        if not self._holdout("test"):
            fields = {name: field for name, field in data.fields.items() if name not in unread}
            patch = dataclasses.replace(data.patch, fields=[name for name in data.patch.fields if name not in unread])
            data = dataclasses.replace(data, fields=fields, patch=patch, on_error="fail")
            splits = Splits(data, self.seed, self.fitted(), self.given, self.draw)
        elif kept and self.skipped.allowed:
            raise TrainkitError("predict.keep needs every row of the data. Set data.on_error=fail.")
        else:
            splits = Splits(data, self.seed, self.encoding, self.given, self.draw, self._start)
        optional = [name for name in optional if name in data.fields]
        splits.of_test = Purpose(every_row=True, optional=tuple(optional), unread=tuple(unread), kept=kept)
        return splits

    def _kept_key(self, name: Key) -> Key:
        key, *others = self.config.keys_of(name)
        if others:
            raise TrainkitError(f"predict.keep: {name} is made of several columns. Name those instead.")
        return key

    @property
    def loaders(self) -> dict[str, Any]:
        """The DataLoader of each open split that was given as one, and otherwise None."""
        return {name: source.reading.loader for name, source in self._rows.items() if not self._holdout(name)}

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

    def close(self) -> None:
        """End any workers that the open splits keep."""
        for source in self.opened():
            source.close()

    def fitted(self) -> Encoding:
        if self._start not in ("load", "weights") and self.has("train"):
            self.get("train")
        return self.encoding

    def values(self, name: str) -> torch.Tensor:
        """A field of all training samples."""
        source = self.rows("train")
        if name not in (known := [each for each, field in source.fields.items() if field.kind == "number"]):
            raise TrainkitError(f"${{values:{name}}} names no field of numbers in files. {suggest(name, known)}")
        return torch.cat([torch.tensor(rows[name]) for rows in source.scan([name])])

    def _holdout(self, name: str) -> Holdout | None:
        return None if name in self.given else Holdout.of(getattr(self.config, name), f"data.{name}")

    def _purpose(self, name: str) -> Purpose:
        """data.train is opened with the columns that the splits held out of it need."""
        purpose, window = self.of_test if name == "test" else Purpose(), self.config.window
        grouping = {} if window.by is None else {"data.window.by": window.by}
        if name != "train" and not self._holdout(name):
            series = self.encoding.division.series if window.length else {}
            return dataclasses.replace(purpose, grouping=grouping, series=series)
        grouping |= self._grouping() | ({} if self.config.balance is None else {"data.balance": self.config.balance})
        return dataclasses.replace(
            purpose,
            ends_in=next((f"data.{split}" for split, holdout in self.draw.holdouts.items() if holdout.last), None),
            grouping=grouping,
            kept=self.of_test.kept if self._holdout("test") else {},
        )

    def _grouping(self) -> dict[str, Key]:
        return {f"data.{name}.by": each.by for name, each in self.draw.holdouts.items() if each.by is not None}

    def _reading(self, name: str) -> Reading:
        config, trains = self.config, name == "train"

        def function(key: str) -> Any:
            return getattr(config, key) and Targets().function(getattr(config, key), f"data.{key}")

        return Reading(
            f"data.{name}",
            config,
            self._purpose(name),
            config.batch_size,
            self.seed,
            shuffle=config.shuffle and trains,
            workers=config.workers,
            collate=function("collate"),
            transform=_chained(function("transform"), trains and function("augment")),
        )

    def _held_out_reading(self, name: str, train: Reading) -> Reading:
        """A split that is held out of a DataLoader has that one's batch size, workers and collate function."""
        own = self._reading(name)
        return dataclasses.replace(
            own,
            batch_size=train.batch_size,
            workers=train.workers,
            collate=own.collate or train.collate,
            paths=train.paths,
            loader=train.loader,
        )

    def _open(self, name: str) -> Source:
        key = f"data.{name}"
        if not self.has(name):
            raise TrainkitError(f"{key} is not set. Give a file, folder, glob or Dataset, as in {key}=table.csv.")
        value = self.given.get(name, getattr(self.config, name))
        reading = self._reading(name)
        with randomness.seeded(self.draw.seed, ("train", "val", "test").index(name)):
            if name not in self.given and isinstance(value, dict):
                value = Targets().create(value, key)
            return open_source(value, reading, self.encoding, self.skipped)

    def _open_training(self) -> None:
        source, draw = self._open("train"), self.draw
        if not self.config.window.length:
            source = self._fraction_of(source)
        whole = source.samples or 0
        for name in (name for name in draw.holdouts if name not in self.given):
            mask = Divider(name, draw, self.encoding.division, self._start == "extend").held_out(source, whole)
            for split in (split for split in ("val", "test") if draw.part_for(split, self._holdout(split)) == name):
                self._rows[split] = source.subset(mask, self._held_out_reading(split, source.reading))
            source = source.subset(~mask, source.reading)
        self.encoding.division.draws_by_size = False  # what was drawn so has now been noted
        source.fit(self._start == "extend")
        coders = self.encoding.coders  # ${vocab:} gives them in the order of the fields
        self.encoding.coders = {
            name: coders[name] for name in (*self._inherited, *source.fields, *coders) if name in coders
        }
        self._rows["train"] = source

    def _fraction_of(self, source: Source) -> Source:
        if self.draw.fraction == 1:
            return source
        samples = source.require_picking("data.fraction")
        return source.subset(choose(samples, self.draw.fraction, self.draw.seed, 1), source.reading)

    def _sampled(self, name: str, rows: Source) -> Source:
        source = rows.cut()
        if name != "train":
            return source
        fitting.note_widths(source.fields, self.encoding)
        if self.config.window.length:
            source = self._fraction_of(source)
        if self.config.balance is not None:
            _balance(source, self.config.balance)
        return source

    def _announce(self, source: Source, rows: Source) -> None:
        key, count = source.reading.key, "a stream of" if source.samples is None else f"{source.samples:,}"
        kinds = []
        for name, field in source.fields.items():
            if field.is_category and name not in self.encoding.coders:
                raise TrainkitError(
                    f"data.fields.{name} is a category, but has no vocabulary. "
                    "Set data.train, or checkpoint.load to a run that had this field."
                )
            if field.config.standardize is True and not field.is_category and name not in self.encoding.statistics:
                raise TrainkitError(
                    f"data.fields.{name} is standardized, but has no statistics. "
                    "Set data.train, or checkpoint.load to a run that standardized this field."
                )
            is_number = field.kind == "number"
            kinds.append(f"{name} {field.dtype}{list(field.shape) or ''}" if is_number else f"{name} {field.kind}")
        log.info(f"{key}: {count} samples" + (f" of {listing(kinds, 40)}" if kinds else ""))
        rows.report_unseen(from_weights=key == "data.train" and self._start == "weights")


def _chained(first: Any, second: Any) -> Callable[[Any], Any] | None:
    return (lambda batch: second(first(batch))) if first and second else first or second or None


def _balance(source: Source, column: Key) -> None:
    samples = source.require_picking("data.balance")
    source.classes = source.groups("data.balance")
    counts = np.unique_counts(source.classes).counts
    if len(counts) in (1, samples):
        found = "only one value" if len(counts) == 1 else "another value for each sample"
        raise TrainkitError(f"data.balance={column} has {found} in data.train. Name a field of classes.")
    sizes = f"{counts.min():,} to {counts.max():,}"
    log.info(f"data.balance: drawing {len(counts):,} classes of {sizes} samples equally often.")
