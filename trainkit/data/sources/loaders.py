"""A DataLoader as data. Its batches are whole ones, which the processes share."""

import contextlib
import copy
import dataclasses
import itertools
import logging
from collections.abc import Generator, Iterable, Sized
from typing import Any

import numpy as np
import torch
from torch.utils import data

from trainkit.base import randomness
from trainkit.base.world import share
from trainkit.config.data_schema import DataConfig
from trainkit.data.sampling.order import Cursor
from trainkit.data.sources.datasets import DatasetSource, is_indexed, open_dataset
from trainkit.data.sources.own_batches import OwnBatchesSource, samplers_of, tell_samplers
from trainkit.data.sources.source import Batch, Reading, Source
from trainkit.data.versions import Rules
from trainkit.errors import TrainkitError

log = logging.getLogger(__name__)


def open_loader(loader: data.DataLoader[Any], reading: Reading, rules: Rules) -> Source:
    if reading.key == "data.train":
        _check_settings(loader, reading.config, rules)
    reading = _with_settings_of(loader, reading)
    if loader.batch_sampler is None or type(loader).__iter__ is not data.DataLoader.__iter__:
        return OwnBatchesSource(loader, reading)
    return LoaderSource(loader, reading) if is_indexed(loader.dataset) else open_dataset(loader.dataset, reading)


def _check_settings(loader: data.DataLoader[Any], config: DataConfig, rules: Rules) -> None:
    if rules.refuses and config.batch_size not in (DataConfig.batch_size, loader.batch_size):
        raise TrainkitError(
            f"data.batch_size is {config.batch_size}, but data.train is a DataLoader, which makes its own batches. "
            f"Give that size to the loader, or set data.batch_size={loader.batch_size or DataConfig.batch_size}."
        )
    if isinstance(loader.sampler, data.RandomSampler) and not config.shuffle:
        log.warning("data.train is a DataLoader that shuffles, whatever data.shuffle says. Give it shuffle=False.")


def _with_settings_of(loader: data.DataLoader[Any], reading: Reading) -> Reading:
    key, config, collates = (
        reading.key,
        reading.config,
        loader.collate_fn not in (data.default_collate, data.default_convert),
    )
    if any(isinstance(each, data.DistributedSampler) and each.num_replicas > 1 for each in samplers_of(loader)):
        raise TrainkitError(
            f"{key} has a DistributedSampler, but trainkit shares each batch among the processes itself. "
            "Remove it, and give the batch_size of all processes together."
        )
    if collates and config.collate:
        raise TrainkitError(f"{key} is a DataLoader with a collate_fn, and data.collate is set too. Remove one.")
    shuffles = isinstance(loader.sampler, data.RandomSampler)
    return dataclasses.replace(
        reading,
        batch_size=loader.batch_size or reading.batch_size,
        shuffle=shuffles and key == "data.train",
        workers=config.workers or loader.num_workers,
        collate=loader.collate_fn if collates else reading.collate,
        loader=loader,
        drop_last=loader.drop_last,
    )


class LoaderSource(DatasetSource):
    """A loader of an indexed Dataset. Its sampler is looked at in every epoch, since the user's code may change it."""

    def __init__(self, loader: data.DataLoader[Any], reading: Reading) -> None:
        self._loader: Any = loader
        self._is_standard = type(loader.batch_sampler) is data.BatchSampler
        self._first_sizes: list[int] = []  # of the first epoch's batches, if only drawing them tells
        self._epochs_drawn = 0
        self.reading = reading
        outer, inner = samplers_of(loader)
        if not isinstance(inner if self._is_standard else outer, Sized):
            raise TrainkitError(f"{reading.key}: its sampler has no length, and so may never end. Give it a __len__.")
        super().__init__(loader.dataset, reading)
        if reading.purpose.every_row and self._has_own_order and not reading.purpose.kept:
            self._require_input_order()
        if not self._is_standard:
            self._first_sizes = list(map(len, self._rehearsed()))
            self.reading = dataclasses.replace(reading, batch_size=max(self._first_sizes, default=1))

    def _require_input_order(self) -> None:
        if list(itertools.chain.from_iterable(self._rehearsed())) != list(range(len(self.dataset))):
            raise TrainkitError(
                f"{self.reading.key} is a DataLoader whose sampler or generator reorders, repeats or leaves out "
                "samples, so the predictions would not match the rows of its dataset. Give a plain loader, of a "
                "torch.utils.data.Subset if need be, or name a field that identifies each sample in predict.keep."
            )

    @property
    def _has_own_order(self) -> bool:
        """Whether its samplers do anything but go through all samples once, in order or shuffled."""
        batches = self._loader.batch_sampler
        if not self._is_standard or batches.batch_size != self.reading.batch_size:
            return True
        sampler = batches.sampler
        is_shuffle = type(sampler) is data.RandomSampler and not (sampler.generator or sampler.replacement)
        is_plain = (is_shuffle or type(sampler) is data.SequentialSampler) and sampler is self._loader.sampler
        return not is_plain or len(sampler) != len(self._loader.dataset)

    @property
    def samples(self) -> int:  # type: ignore[override]
        batches = self._loader.batch_sampler
        if not self._is_standard:
            return sum(self._first_sizes) or len(self.dataset)
        drawn = len(batches.sampler)
        return drawn - drawn % batches.batch_size if batches.drop_last and self._has_own_order else drawn

    @property
    def steps(self) -> int:
        return len(self._loader.batch_sampler)

    def require_picking(self, setting: str) -> int:
        if self._has_own_order:
            raise TrainkitError(
                f"{self.reading.key} is a DataLoader whose own sampler or generator picks the samples, so it cannot be "
                f"used with {setting}. Give its dataset instead, or a loader for each split."
            )
        return self.samples

    def batches(self, epoch: int, start: int, rank: int, world: int, parts: int = 1) -> Generator[Batch, None, None]:
        if self._epochs_drawn < epoch and self._has_own_order:
            self._catch_up(epoch)
        tell_samplers(self._loader, epoch)
        return super().batches(epoch, start, rank, world, parts)

    def _catch_up(self, epoch: int) -> None:
        """After a resume, take the sampler through the earlier epochs, as it may count them."""
        with self._held.preserved() if self._is_restored else contextlib.nullcontext():
            for earlier in range(self._epochs_drawn, epoch):
                tell_samplers(self._loader, earlier)
                self._drawn(self._loader, earlier, is_rehearsal=True)

    def _arrays(self) -> list[np.ndarray]:
        return [] if self._has_own_order else super()._arrays()

    def _loads(self, at: Cursor) -> Iterable[list[Any]]:
        if not self._has_own_order:
            return super()._loads(at)
        wholes, self._epochs_drawn = self._drawn(self._loader, at.epoch)[at.start :], at.epoch + 1
        return ([whole[index] for index in share(len(whole), at.rank, at.world)] for whole in wholes)

    def _first_loads(self, at: Cursor) -> Iterable[list[Any]]:
        if not self._has_own_order:
            return super()._first_loads(at)
        return (whole[: at.batch_size] for whole in self._rehearsed())

    def _rehearsed(self) -> list[list[Any]]:
        """The first epoch's keys, from a copy of the sampler."""
        loader = copy.copy(self._loader)
        with contextlib.suppress(TypeError):  # it holds something that cannot be copied
            parts = {name: getattr(loader, name) for name in ("batch_sampler", "generator")}
            vars(loader).update(copy.deepcopy(parts, {id(loader.dataset): loader.dataset}))
        tell_samplers(loader, 0)
        with self._held.preserved():
            return self._drawn(loader, 0, is_rehearsal=True)

    def _drawn(self, loader: Any, epoch: int, is_rehearsal: bool = False) -> list[list[Any]]:
        """The keys of each batch of an epoch. The loader's generator is drawn from in the order that torch does."""
        with randomness.seeded(self.reading.seed, epoch, 0, 0, 1):
            batches = iter(loader.batch_sampler)
            if is_rehearsal:
                torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
            else:
                self._draw_seeds()
            stops_at_length = not (self.asks_past_the_end or loader.num_workers) and self._is_standard
            return list(map(list, itertools.islice(batches, len(loader.batch_sampler) if stops_at_length else None)))
