"""A torch Dataset as a source."""

import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset

from trainkit.base import randomness
from trainkit.data.sampling.order import Cursor, Exact, balanced
from trainkit.data.sources.prefetch import ahead
from trainkit.data.sources.samples import Batcher, SampleSource, checksum, item_of
from trainkit.data.sources.source import Batch, MicroBatch, Reading, Source, micro_slices
from trainkit.data.sources.streams import StreamSource
from trainkit.data.sources.workers import in_workers
from trainkit.errors import TrainkitError

_GATHERED = 2 << 20  # bytes


def open_dataset(dataset: Any, reading: Reading) -> Source:
    if is_indexed(dataset):
        return DatasetSource(dataset, reading)
    if isinstance(dataset, Iterable) and not isinstance(dataset, Generator):
        return StreamSource(dataset, reading)
    raise TrainkitError(
        f"{reading.key} is a {type(dataset).__name__}, which cannot be read once an epoch. Give a torch Dataset."
    )


def is_indexed(dataset: Any) -> bool:
    return hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)


class DatasetSource(SampleSource):
    def __init__(self, dataset: Any, reading: Reading) -> None:
        super().__init__(dataset, reading, len(dataset))
        self._is_tensors = type(dataset) is TensorDataset and not reading.config.fields

    def subset(self, mask: np.ndarray, reading: Reading) -> Source:
        return DatasetSource(Subset(self.dataset, np.flatnonzero(mask).tolist()), reading)

    def groups(self, setting: str) -> np.ndarray:
        key = self.reading.config.keys_of(self.reading.purpose.grouping[setting])[0]
        with randomness.seeded(self.reading.seed):
            items = [np.ravel(item_of(self.dataset[index], key, setting)) for index in range(len(self.dataset))]
        if any(len(each) != 1 for each in items):
            raise TrainkitError(
                f"{setting} names something with several values for each sample. Name one with a single."
            )
        return np.unique(np.concatenate(items), return_inverse=True)[1]

    def fingerprint(self) -> str:
        return checksum(self.dataset.tensors) if self._is_tensors else super().fingerprint()

    def _batches(self, at: Cursor, parts: int) -> Generator[Batch, None, None]:
        reading = self.reading
        order = Exact(self.samples or 0, reading.seed if reading.shuffle else None)
        needs_samples = reading.collate or reading.transform or reading.drop_last or reading.purpose.kept
        is_plain = self._is_tensors and parts == 1 and not needs_samples and self.classes is None
        if is_plain and (arrays := _arrays_of(self.dataset)):
            yield from _gathered(arrays, order, at)
            return
        drawn = None if self.classes is None else balanced(self.classes, reading.seed, at.epoch)
        loads = ((each if drawn is None else drawn[each]).tolist() for each in order.loads(at))
        count = order.samples // at.batch_size - at.start if reading.drop_last else None
        yield from self._read(itertools.islice(loads, count), at, parts)

    def _read(self, loads: Iterable[list[Any]], at: Cursor, parts: int) -> Generator[Batch, None, None]:
        batcher, numbered = _IndexBatcher(self.dataset, self.reading, at, parts), enumerate(loads, at.start)
        workers = self._workers(at)
        yield from in_workers(batcher, workers, numbered) if workers else map(batcher.__getitem__, numbered)


class _IndexBatcher(Batcher, Dataset[Batch]):
    def __getitem__(self, item: tuple[int, list[Any]]) -> Batch:
        """The batch with a given number, made of the samples with the given keys."""
        (index, keys), reading = item, self.reading
        get_many = getattr(self.dataset, "__getitems__", None)
        with reading.seeded(self.at, index):
            if not get_many or reading.loader is None or reading.config.fields:
                return self.micro_batches([self.dataset[key] for key in keys])
            return [
                reading.micro_batch(self.collate(get_many(own)), len(own), self.kept(self.dataset[key] for key in own))
                for own in (keys[rows] for rows in micro_slices(len(keys), self.parts))
            ]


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
        return [each.numpy() for each in dataset.tensors]
    return []
