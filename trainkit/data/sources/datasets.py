"""Batches from any torch Dataset, indexed or iterable."""

import contextlib
import functools
import itertools
import signal
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
    get_worker_info,
)

from trainkit.base import randomness
from trainkit.base.nested import tensors
from trainkit.base.signals import STOP_SIGNALS
from trainkit.base.world import share
from trainkit.config.kinds import Key
from trainkit.data.sampling.order import Cursor, Exact, balanced
from trainkit.data.sources.prefetch import ahead
from trainkit.data.sources.source import Batch, MicroBatch, Reading, Source
from trainkit.errors import TrainkitError, one_line, suggest
from trainkit.internals import pytorch

_GATHERED = 2 << 20  # bytes


def is_indexed(dataset: Any) -> bool:
    return hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)


def item_of(sample: Any, key: Key, setting: str) -> Any:
    try:
        return sample[key]
    except (KeyError, IndexError, TypeError):
        known = sample if isinstance(sample, Mapping) else range(len(sample) if isinstance(sample, Sequence) else 0)
        raise TrainkitError(f"{setting}: the Dataset's samples have no {key}. {suggest(key, known, 'keys')}") from None


class DatasetSource(Source):
    runs_user_code = True

    def __init__(self, dataset: Any, reading: Reading, given: Any = None, columns: Mapping[str, Key] = {}) -> None:
        """`given` is the dataset before data.fields applied to it, and `columns` are keys into its samples."""
        self.dataset, self.reading, self.given, self._columns = dataset, reading, given, columns
        self.samples = len(dataset) if hasattr(dataset, "__len__") else None
        if self.samples == 0:
            raise TrainkitError(f"{reading.key}: the dataset is empty. Give one with samples in it.")

    def subset(self, mask: np.ndarray, reading: Reading) -> "DatasetSource":
        chosen = np.flatnonzero(mask).tolist()
        return DatasetSource(Subset(self.dataset, chosen), reading, Subset(self.given, chosen), self._columns)

    def groups(self, key: str) -> np.ndarray:
        with randomness.seeded(self.reading.seed):
            items = [np.ravel(item_of(self.given[i], self._columns[key], key)) for i in range(len(self.given))]
        if any(len(each) != 1 for each in items):
            raise TrainkitError(f"{key} names something with several values for each sample. Name one with a single.")
        return np.unique(np.concatenate(items), return_inverse=True)[1]

    def fingerprint(self) -> str:
        """A checksum of tensors in memory, or else of a few samples, unless those differ each time they are read."""
        if type(self.dataset) is TensorDataset:
            return _checksum(self.dataset.tensors)
        first, second = (_checksum(tensors(self.peek(4))) for _ in range(2))
        return first if first == second else "random"

    def _batches(self, at: Cursor, parts: int) -> Generator[Batch, None, None]:
        reading = self.reading
        order = Exact(self.samples or 0, reading.seed if reading.shuffle else None)
        is_plain = (
            parts == 1 and not (reading.collate or reading.transform or reading.drop_last) and self.classes is None
        )
        if is_plain and (arrays := _arrays_of(self.dataset)):
            yield from _gathered(arrays, order, at)
        elif is_indexed(self.dataset):
            drawn = None if self.classes is None else balanced(self.classes, reading.seed, at.epoch)
            loads = ((each if drawn is None else drawn[each]).tolist() for each in order.loads(at))
            count = order.samples // at.batch_size - at.start if reading.drop_last else None
            yield from self._read(itertools.islice(loads, count), at, parts)
        else:
            streamed = _Streamed(self.dataset, reading, at, parts)
            # A second worker would repeat the stream.
            yield from _in_workers(streamed, 1, None) if self._workers(at) else streamed

    def _read(self, loads: Iterable[list[Any]], at: Cursor, parts: int) -> Generator[Batch, None, None]:
        indexed, numbered = _Indexed(self.dataset, self.reading, at, parts), enumerate(loads, at.start)
        workers = self._workers(at)
        yield from _in_workers(indexed, workers, numbered) if workers else map(indexed.__getitem__, numbered)

    def _workers(self, at: Cursor) -> int:
        """The number of worker processes, which is zero in a probe."""
        return self.reading.workers if at.batch_size == self.reading.batch_size else 0


def _checksum(values: Sequence[torch.Tensor]) -> str:
    digest = xxhash.xxh3_64()
    for each in values:
        digest.update(each.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _gathered(columns: Sequence[np.ndarray], order: Exact, at: Cursor) -> Iterator[Batch]:
    """Tensors in memory are indexed many batches at a time, not sample by sample."""
    at_once = max(1, _GATHERED // max(1, at.batch_size * sum(each[:1].nbytes for each in columns)))
    counts = order.counts(at)
    for slabs in ahead(lambda load: [each.take(load, axis=0) for each in columns], order.loads(at, at_once)):
        sizes = list(itertools.islice(counts, at_once))
        # Each batch gets a version of its own, so a model may change one in place.
        runs = (torch.from_numpy(each).unsafe_split_with_sizes(sizes) for each in slabs)
        for size, *fields in zip(sizes, *runs, strict=True):
            yield [MicroBatch(fields, size)] if size else []


def _arrays_of(dataset: Any) -> list[np.ndarray]:
    with contextlib.suppress(TypeError, RuntimeError):  # on a device, or of a type that NumPy lacks
        return [each.numpy() for each in dataset.tensors] if type(dataset) is TensorDataset else []
    return []


def _in_workers(dataset: Any, workers: int, sampler: Any) -> Iterator[Batch]:
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=sampler,
        num_workers=workers,
        collate_fn=_as_it_is,
        worker_init_fn=functools.partial(_start_worker, dataset.reading),
        generator=torch.Generator(),  # or it would draw its seed from dropout's
    )
    with pytorch.iterating(loader) as batches:
        yield from batches


def _as_it_is(batch: Batch) -> Batch:
    return batch


def _start_worker(reading: Reading, worker: int) -> None:
    """Make a worker ignore stop signals: the trainer finishes its step and saves, and then stops the workers."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if reading.start_worker:
        info: Any = get_worker_info()
        object.__setattr__(info, "dataset", info.dataset.dataset)  # the user's, which such functions set up
        reading.start_worker(worker)


class _Reader:
    def __init__(self, dataset: Any, reading: Reading, at: Cursor, parts: int) -> None:
        self.dataset = dataset
        self.reading = reading
        self.at = at
        self.parts = parts

    def collate(self, samples: list[Any]) -> Any:
        try:
            return default_collate(samples)
        except (RuntimeError, TypeError) as error:
            raise TrainkitError(
                f"{self.reading.key}: the samples cannot be stacked ({one_line(error)}). "
                "Give them one shape, or set data.collate to a function that pads them."
            ) from None


class _Indexed(_Reader, Dataset[Batch]):
    def __getitem__(self, item: tuple[int, list[Any]]) -> Batch:
        index, keys = item
        with self.reading.seeded(self.at, index):
            if not getattr(self.dataset, "__getitems__", None) or not self.reading.is_loaders:
                return self.reading.micro_batches([self.dataset[key] for key in keys], self.parts, self.collate)
            collate = self.reading.collate or self.collate
            runs = [
                keys[run.start : run.stop] for part in range(self.parts) if (run := share(len(keys), part, self.parts))
            ]
            return [self.reading.micro_batch(collate(self.dataset.__getitems__(run)), len(run)) for run in runs]


class _Streamed(_Reader, IterableDataset[Batch]):
    """Every process reads the whole stream and keeps its share. Resuming reads up to the place again."""

    def __iter__(self) -> Iterator[Batch]:
        at, stream = self.at, None
        for index in itertools.count():
            with self.reading.seeded(Cursor(at.batch_size, at.epoch), index):
                stream = stream or iter(self.dataset)
                samples = list(itertools.islice(stream, at.batch_size))
            if len(samples) < (at.batch_size if self.reading.drop_last else 1):
                return
            if index >= at.start:
                own = share(len(samples), at.rank, at.world)
                with self.reading.seeded(at, index):
                    batch = self.reading.micro_batches(samples[own.start : own.stop], self.parts, self.collate)
                yield batch
