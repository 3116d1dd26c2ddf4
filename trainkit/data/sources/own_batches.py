"""A DataLoader that makes its batches in its own way: it has an `__iter__` of its own, or `batch_size=None`."""

import contextlib
import copy
import dataclasses
import functools
import math
import os
import signal
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from trainkit.base.nested import tensors
from trainkit.base.signals import STOP_SIGNALS
from trainkit.data.sources.batching import Share
from trainkit.data.sources.cutting import Layout
from trainkit.data.sources.samples import MakeBatch
from trainkit.data.sources.source import Batch, MicroBatch, Reading
from trainkit.data.sources.streams import StreamReader, StreamSource
from trainkit.errors import TrainkitError


def samplers_of(loader: DataLoader[Any]) -> list[Any]:
    outer = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return [outer, getattr(outer, "sampler", None)]


def tell_samplers(loader: DataLoader[Any], epoch: int) -> None:
    for sampler in samplers_of(loader):
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)


class OwnBatchesSource(StreamSource):
    """The loader runs as it is, with its own workers, and is read as a stream of whole batches."""

    def __init__(self, loader: DataLoader[Any], reading: Reading) -> None:
        config = reading.config
        given = {"data.fields": config.fields, "data.collate": config.collate, "data.workers": config.workers}
        for key, value in (given | {"predict.keep": reading.purpose.kept}).items():
            if value:
                raise TrainkitError(
                    f"{key} cannot be applied, because {reading.key} is {_described(loader)}. Remove the key, or give "
                    "the loader's dataset."
                )
        super().__init__(loader, dataclasses.replace(reading, workers=0, drop_last=False))
        self._process = os.getpid()

    @property
    def samples(self) -> int | None:  # type: ignore[override]
        return None

    @property
    def steps(self) -> int | None:
        with contextlib.suppress(TypeError):  # its dataset has no length
            return None if self.reading.config.sharded else len(self.dataset)
        return None

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["order"] == 1:
            raise TrainkitError(
                f"checkpoint.load: the release that stored this run did not call {type(self.dataset).__name__}'s "
                "__iter__. To go on as it was trained, give a plain DataLoader. Or start from its weights with "
                "checkpoint.weights."
            )
        super().load_state_dict(state)

    def _set_epoch(self, epoch: int) -> None:
        tell_samplers(self.dataset, epoch)
        for each in (self.dataset, self.dataset.dataset) if self._trains else ():
            if hasattr(each, "set_epoch") and hasattr(each, "__iter__"):
                each.set_epoch(epoch)

    def _batcher(self, share: Share) -> MakeBatch:
        return _Cutter(self.dataset, self.reading, share)

    def _reader(self, make: MakeBatch, size: int, workers: int) -> StreamReader:
        return _LoaderReader(make_batch=make, rank=0, process=self._process, **self._reader_options(0))

    def peek(self, rows: int, parts: int = 1, count: int = 1) -> list[Batch]:
        wholes = super().peek(self.reading.batch_size, 1, count)
        cutter = _Cutter(self.dataset, self.reading, Share(parts=parts))
        return [cutter.cut(whole.fields, rows) for (whole,) in wholes]


@dataclass(eq=False)
class _LoaderReader(StreamReader):
    process: int = 0  # that the loader's workers belong to

    def _opened(self) -> Iterator[Any]:
        loader = self.dataset
        if os.getpid() != self.process and loader.persistent_workers:  # a probe must not use the run's workers
            loader = copy.copy(loader)
            vars(loader)["persistent_workers"] = False
        given = loader.worker_init_fn
        loader.worker_init_fn = functools.partial(_start_worker, given)
        try:
            yield from loader
        finally:
            loader.worker_init_fn = given


def _start_worker(given: Callable[[int], None] | None, worker: int) -> None:
    """The loader ends its workers itself, with SIGTERM if need be. They outlast the other stop signals."""
    for number in set(STOP_SIGNALS) - {signal.SIGTERM}:
        signal.signal(number, signal.SIG_IGN)
    if given:
        given(worker)


@dataclass(frozen=True)
class _Cutter:
    loader: DataLoader[Any]
    reading: Reading
    share: Share

    def __call__(self, batches: list[Any]) -> Batch:
        (whole,) = batches
        if whole is None:
            return []
        return self.cut(self.reading.transform(whole) if self.reading.transform else whole)

    def cut(self, whole: Any, most: float = math.inf) -> Batch:
        layout = Layout.along_first_axes(whole)
        rows = layout.rows(whole)
        if rows and rows <= (self.loader.batch_size or 0) and (rows > most or not self.share.is_all):
            slices = self.share.slices(int(min(rows, most)))
            return [MicroBatch(layout.cut(whole, own), own.stop - own.start) for own in slices]
        if not self.share.is_all:
            raise TrainkitError(
                f"{self.reading.key} is {_described(self.loader)}, and they cannot be shared among processes or "
                "micro-batches. That needs a batch_size, and tensors that all start with a row for each sample. Give "
                "it those, or let each process load its own batches and set data.sharded=true."
            )
        lengths = [len(each) for each in tensors(whole) if each.dim()]
        return [MicroBatch(whole, rows or next(iter(lengths), 1))]


def _described(loader: DataLoader[Any]) -> str:
    how = "with batch_size=None" if loader.batch_sampler is None else "whose __iter__ is its own"
    return f"a {type(loader).__name__} {how}, which makes its own batches"
