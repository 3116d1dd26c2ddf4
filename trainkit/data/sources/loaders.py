"""A DataLoader as data. Its batches are whole ones, which the processes share."""

import dataclasses
import itertools
import logging
from collections.abc import Generator, Iterator
from typing import Any

from torch.utils import data

from trainkit.base import randomness
from trainkit.base.world import share
from trainkit.config.data_schema import DataConfig
from trainkit.data.sampling.order import Cursor
from trainkit.data.sources.datasets import DatasetSource, is_indexed, open_dataset
from trainkit.data.sources.source import Reading, Source
from trainkit.errors import TrainkitError

log = logging.getLogger(__name__)


def open_loader(loader: data.DataLoader[Any], reading: Reading) -> Source:
    reading = _with_settings_of(loader, reading)
    if not _has_own_order(loader):
        return open_dataset(loader.dataset, reading)
    if reading.purpose.every_row:
        log.warning(f"{reading.key} has a sampler of its own, so the predictions are in that one's order.")
    return SampledSource(loader, reading)


def _with_settings_of(loader: data.DataLoader[Any], reading: Reading) -> Reading:
    key, config, collates = reading.key, reading.config, loader.collate_fn is not data.default_collate
    if loader.batch_sampler is None:
        raise TrainkitError(
            f"{key} is a DataLoader with batch_size=None, whose batches cannot be shared out. Give it a batch_size "
            "or a batch_sampler; a dataset with __getitems__ is still asked for many samples at once."
        )
    if any(isinstance(each, data.DistributedSampler) and each.num_replicas > 1 for each in _samplers(loader)):
        raise TrainkitError(
            f"{key} has a DistributedSampler, but trainkit shares each batch among the processes itself. "
            "Remove it, and give the batch_size of all processes together."
        )
    if collates and config.collate:
        raise TrainkitError(f"{key} is a DataLoader with a collate_fn, and data.collate is set too. Remove one.")
    shuffles = isinstance(loader.sampler, data.RandomSampler)
    if config.batch_size not in (DataConfig.batch_size, loader.batch_size) or (shuffles and not config.shuffle):
        log.warning(
            f"{key} is a DataLoader, whose own batch size and shuffling apply, not data.batch_size or data.shuffle."
        )
    return dataclasses.replace(
        reading,
        batch_size=loader.batch_size or reading.batch_size,
        shuffle=shuffles and key == "data.train",
        workers=config.workers or loader.num_workers,
        collate=loader.collate_fn if collates else reading.collate,
        loader=loader,
        drop_last=loader.drop_last,
    )


def _samplers(loader: data.DataLoader[Any]) -> list[Any]:
    return [loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)]


def _has_own_order(loader: data.DataLoader[Any]) -> bool:
    """Whether the loader's sampler does anything but go through all samples once, in order or shuffled."""
    sampler = loader.sampler
    if not is_indexed(loader.dataset):
        return False
    if loader.batch_size is None:
        return True
    if type(sampler) is data.RandomSampler and not (sampler.generator or sampler.replacement):
        return len(sampler) != len(loader.dataset)  # type: ignore[arg-type]
    return type(sampler) is not data.SequentialSampler


class _Keys(data.Dataset[Any]):
    def __getitem__(self, key: Any) -> Any:
        return key


class SampledSource(DatasetSource):
    """The loader's sampler says what is in each batch. After a resume, it is taken through the earlier epochs."""

    def __init__(self, loader: data.DataLoader[Any], reading: Reading) -> None:
        super().__init__(loader.dataset, reading)
        self._samplers, self._epoch = _samplers(loader), -1
        self._rest: Iterator[list[Any]] = iter(())
        # A loader draws from its generator before its sampler does, and so does this one.
        self._keys = data.DataLoader(
            _Keys(), batch_sampler=loader.batch_sampler, generator=loader.generator, collate_fn=list
        )
        self._is_random = type(loader.sampler) is data.RandomSampler and not loader.num_workers
        if not hasattr(loader.sampler if loader.batch_size else loader.batch_sampler, "__len__"):
            raise TrainkitError(f"{reading.key}: its sampler has no length, and so may never end. Give it a __len__.")
        sizes = list(map(len, self._drawn_for(0)))
        self.samples, self._steps = sum(sizes), len(sizes)
        self.reading = dataclasses.replace(reading, batch_size=loader.batch_size or max(sizes, default=1))

    @property
    def steps(self) -> int:
        return self._steps

    def _drawn_for(self, epoch: int) -> list[list[Any]]:
        while self._epoch < epoch:
            self._epoch += 1
            with randomness.preserved():
                if self.asks_past_the_end:
                    next(self._rest, None)
            for sampler in (each for each in self._samplers if hasattr(each, "set_epoch")):
                sampler.set_epoch(self._epoch)
            with randomness.seeded(self.reading.seed, self._epoch, 0, 0, 1):
                self._rest = iter(self._keys)
                self._drawn = list(itertools.islice(self._rest, len(self._keys) if self._is_random else None))
        return self._drawn

    def _batches(self, at: Cursor, parts: int) -> Generator[Any, None, None]:
        wholes = self._drawn_for(at.epoch)[at.start :]
        if at.batch_size < self.reading.batch_size:  # for a probe
            wholes = [each[: at.batch_size] for each in wholes]
        own = ([whole[index] for index in share(len(whole), at.rank, at.world)] for whole in wholes)
        return self._read(own, at, parts)

    def require_picking(self, setting: str) -> int:
        raise TrainkitError(
            f"{self.reading.key} is a DataLoader whose own sampler or generator picks the samples, so it cannot be "
            f"used with {setting}. Give its dataset instead, or a loader for each split."
        )
