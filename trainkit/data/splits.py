"""Opening the training, validation and test data, and fitting the encoding to the first."""

import logging
import math
import os
from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from trainkit.base import randomness
from trainkit.config.schema import DataConfig
from trainkit.config.targets import Targets, call
from trainkit.data.arrays import ArraySource
from trainkit.data.columns import Skipped, list_files
from trainkit.data.datasets import DatasetSource, is_indexed
from trainkit.data.order import choose
from trainkit.data.source import Reading, Source
from trainkit.data.stores import open_store
from trainkit.data.vocabularies import Encoding, Vocabulary
from trainkit.errors import TrainkitError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Draw:
    """How data.train is divided. A split that is no fraction of it has 0."""

    seed: int
    fraction: float
    val: float
    test: float

    @classmethod
    def of(cls, data: Mapping[str, Any], seed: int) -> "Draw":
        val, test = (data[name] if isinstance(data[name], float) else 0.0 for name in ("val", "test"))
        return cls(seed, data["fraction"], val, test)

    def describe(self) -> str:
        return " ".join(f"data.{name}={getattr(self, name) or 'null'}" for name in ("fraction", "val", "test"))


class Splits:
    """Opens each split when it is first asked for."""

    def __init__(
        self,
        config: DataConfig,
        seed: int,
        saved: Encoding | None = None,
        given: Mapping[str, Any] | None = None,
        draw: Draw | None = None,
    ) -> None:
        self.config, self.seed, self.given = config, seed, given or {}
        self.draw = draw or Draw.of(vars(config), seed)
        self.encoding, self._fitted = saved or Encoding(), saved is not None
        self.skipped = Skipped(config.on_error == "skip")
        self._sources: dict[str, Source] = {}

    def has(self, name: str) -> bool:
        return name in self.given or getattr(self.config, name) is not None

    def get(self, name: str) -> Source:
        if name not in self._sources:
            if name == "train" or self._fraction(name):
                self._open_training()
            else:
                self.fitted()
                self._sources[name] = self._announced(self._open(name))
        return self._sources[name]

    def fitted(self) -> Encoding:
        if not self._fitted and self.has("train"):
            self.get("train")
        return self.encoding

    def _fraction(self, name: str) -> float:
        value = getattr(self.config, name)
        return value if isinstance(value, float) and name not in self.given else 0.0

    def _reading(self, name: str) -> Reading:
        config = self.config
        collate, transform = (
            spec and Targets().function(spec, f"data.{key}")
            for key in ("collate", "transform")
            for spec in [getattr(config, key)]
        )
        shuffle = config.shuffle and name == "train"
        return Reading(f"data.{name}", config.batch_size, self.seed, shuffle, config.workers, collate, transform)

    def _open_training(self) -> None:
        source = self._open("train")
        draw = self.draw
        if draw.fraction < 1:
            source = source.subset(choose(_count(source, "data.fraction"), draw.fraction, draw.seed, 1), source.reading)
        whole = source.samples or 0
        for purpose, (name, fraction) in enumerate((("test", draw.test), ("val", draw.val)), 2):
            if fraction and name not in self.given:
                left = _count(source, f"data.{name}")
                held_out = choose(left, fraction * whole / left, draw.seed, purpose)
                if held_out.all():
                    raise TrainkitError(f"data.{name}={fraction} leaves none of {whole} samples to train on. Lower it.")
                if self._fraction(name):
                    self._sources[name] = source.subset(held_out, self._reading(name))
                source = source.subset(~held_out, source.reading)
        if isinstance(source, ArraySource):
            _fit(source, self.encoding)
        self._sources["train"], self._fitted = self._announced(source), True

    def _open(self, name: str) -> Source:
        key, reading = f"data.{name}", self._reading(name)
        if not self.has(name):
            raise TrainkitError(f"{key} is not set. Give a file, folder, glob or Dataset, as in {key}=table.csv.")
        value = self.given.get(name, getattr(self.config, name))
        with randomness.seeded(self.draw.seed, ("train", "val", "test").index(name)):
            if name not in self.given and isinstance(value, dict):
                value = Targets().create(value, key)
            if isinstance(value, str | os.PathLike) or (
                isinstance(value, list) and value and isinstance(value[0], str)
            ):
                files = list_files(value if isinstance(value, list) else os.fspath(value), key)
                if not self.config.reader:
                    store = open_store(files, key, self.config, self.encoding, self.skipped)
                    return ArraySource(store, reading, self.config.shuffle_buffer)
                value = call(Targets().function(self.config.reader, "data.reader"), "data.reader", files)
        if isinstance(value, DataLoader):
            raise TrainkitError(f"{key} is a DataLoader. Give its dataset, and set data.batch_size and data.collate.")
        if not is_indexed(value) and (not isinstance(value, Iterable) or isinstance(value, Generator)):
            raise TrainkitError(
                f"{key} is a {type(value).__name__}, which cannot be read once an epoch. Give a torch Dataset."
            )
        return DatasetSource(value, reading)

    def _announced(self, source: Source) -> Source:
        count = "a stream of" if source.samples is None else f"{source.samples:,}"
        if isinstance(source, ArraySource):
            fields = source.store.fields.values()
            for field in fields:
                if field.is_category and field.name not in self.encoding.vocabularies:
                    raise TrainkitError(
                        f"data.fields.{field.name} is a category, but has no vocabulary. "
                        "Set data.train, or checkpoint.load to a run that had this field."
                    )
            kinds = (
                f"{f.name} {f.dtype}{list(f.shape) or ''}" if f.kind == "number" else f"{f.name} {f.kind}"
                for f in fields
            )
            log.info(f"{source.reading.key}: {count} samples of {', '.join(kinds)}")
        else:
            log.info(f"{source.reading.key}: {count} samples")
        return source


def _count(source: Source, key: str) -> int:
    if source.samples is None or (isinstance(source, DatasetSource) and not is_indexed(source.dataset)):
        raise TrainkitError(
            f"{key} is a fraction, but data.train is a stream, which cannot be split. Give separate datasets."
        )
    return source.samples


def _fit(source: ArraySource, encoding: Encoding) -> None:
    """Learn whatever the encoding still lacks. What came from a checkpoint stays as it is."""
    fields = source.store.fields
    numeric = {name: field for name, field in fields.items() if field.kind != "text" and not field.is_category}
    encoding.widths |= {name: math.prod(field.shape) for name, field in numeric.items()}
    encoding.floats = [name for name, field in numeric.items() if field.dtype.kind == "f"]
    categories = [name for name, field in fields.items() if field.is_category and name not in encoding.vocabularies]
    scaled = [name for name, field in numeric.items() if field.config.standardize and name not in encoding.statistics]
    if not categories and not scaled:
        return
    encoding.vocabularies |= {name: Vocabulary(growing=True) for name in categories}
    moments = {name: _Moments() for name in scaled}
    for rows in source.scan(categories + scaled):
        for name in scaled:
            if len(values := rows[name]):
                by_column = fields[name].kind == "number" and len(fields[name].shape) == 1
                moments[name].add(
                    values
                    if by_column
                    else (np.concatenate(values) if values.dtype == object else values).reshape(-1, 1)
                )
    encoding.vocabularies |= {name: encoding.vocabularies[name].sorted() for name in categories}
    encoding.statistics |= {name: each.result() for name, each in moments.items()}


class _Moments:
    """Mean and deviation by column, summed around the first row so that large offsets cost no precision."""

    def __init__(self) -> None:
        self.count = 0
        self.origin = self.sum = self.squares = np.zeros(1)

    def add(self, values: np.ndarray) -> None:
        if not self.count:
            self.origin = values[0].astype(np.float64)
        shifted = values - self.origin
        self.count = self.count + len(values)
        self.sum = self.sum + shifted.sum(0)
        self.squares = self.squares + (shifted**2).sum(0)

    def result(self) -> dict[str, list[float]]:
        mean = self.sum / max(self.count, 1)
        deviation = np.sqrt(np.maximum(self.squares / max(self.count, 1) - mean**2, 0))
        return {"mean": (self.origin + mean).tolist(), "std": np.where(deviation > 0, deviation, 1).tolist()}
