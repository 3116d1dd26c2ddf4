"""An indexed torch Dataset as a source."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset, TensorDataset

from trainkit.base import randomness
from trainkit.data.sampling.order import Cursor, Exact, balanced
from trainkit.data.sources.batching import Batcher, Share
from trainkit.data.sources.generators import Generators
from trainkit.data.sources.prefetch import ahead
from trainkit.data.sources.samples import MakeBatch, SampleSource, checksum, innermost
from trainkit.data.sources.selected import item_of
from trainkit.data.sources.shuffle import Computed, by_length
from trainkit.data.sources.source import Batch, MicroBatch, Reading, Source
from trainkit.data.sources.streams import StreamSource
from trainkit.data.sources.workers import Reader, Reply, Request
from trainkit.errors import TrainkitError
from trainkit.internals.loaders import is_hugging_face

_GATHERED = 2 << 20  # bytes
_MOST_INDEXED = 1 << 24  # samples that are shuffled with an index, of 8 bytes each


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
        super().__init__(dataset, reading)
        self._is_tensors = type(dataset) is TensorDataset and not reading.config.fields
        self._samples_in_epoch: int | None = None

    @property
    def samples(self) -> int:  # type: ignore[override]
        return len(self.dataset)  # which may change between epochs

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
        return np.concatenate(items)

    def related(self) -> np.ndarray | None:
        return _offered(self.dataset, "hold_out_together")

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"samples": self._samples_in_epoch}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._samples_in_epoch = state.get("samples")

    @property
    def _has_fingerprint_of_version_1(self) -> bool:
        is_indexed = self._is_tensors or self.samples <= _MOST_INDEXED
        return is_indexed and super()._has_fingerprint_of_version_1 and not is_hugging_face(innermost(self.dataset))

    def fingerprint(self) -> str:
        return checksum(self.dataset.tensors) if self._is_tensors else super().fingerprint()

    def _batches(self, at: Cursor, parts: int) -> Generator[Batch, None, None]:
        self._check_length(at)
        if parts == 1 and (arrays := self._arrays()):
            yield from _gathered(arrays, self._order(), at)
            return
        self._begin_pass(at)
        reads_all = self._reads_whole_batches
        loads = self._loads(dataclasses.replace(at, rank=0, world=1) if reads_all else at)
        if at.start:
            self._held.restore(self._place.generators)
            self._place = dataclasses.replace(self._place, turn=at.start)
        share = self._share(at, parts, reads_all)
        reader = self._reader(self._batcher(share), 0 if reads_all else at.rank, self._workers)
        requests = (Request(at.epoch, turn, keys) for turn, keys in enumerate(loads, at.start))
        with contextlib.closing(self._replies(reader, requests, at, share)) as replies:
            for reply in replies:
                yield reply.batch

    def _check_length(self, at: Cursor) -> None:
        if at.start and self._samples_in_epoch not in (None, self.samples):
            raise TrainkitError(
                f"{self.reading.key} had {self._samples_in_epoch:,} samples at the start of epoch {at.epoch}, and has "
                f"{self.samples:,} now, so that epoch cannot be resumed. Set its length from the epoch's number, or "
                "keep it in the state_dict of the callback that changes it."
            )
        self._samples_in_epoch = self.samples

    def _arrays(self) -> list[np.ndarray]:
        """The dataset's tensors, if whole batches can be taken from those."""
        reading = self.reading
        needs_samples = reading.collate or reading.transform or reading.drop_last or reading.purpose.kept
        return (
            []
            if needs_samples or self._held or self.classes is not None or not self._is_tensors
            else _arrays_of(self.dataset)
        )

    @functools.cached_property
    def _reads_whole_batches(self) -> bool:
        """Whether every process must read all samples, because what becomes of one may depend on the others."""
        if self.order_version == 1 or self.reading.config.sharded:
            return False
        sees_the_batch = self.reading.collate or self.reading.config.transform or self._keyed is not None
        return bool(sees_the_batch or self._uses_torchs_seeds or self._holds_generators())

    def _order(self) -> Exact:
        if self.reading.shuffle and self.order_version > 1 and self.samples > _MOST_INDEXED:
            return Computed(self.samples, self.reading.seed)
        return Exact(self.samples, self.reading.seed if self.reading.shuffle else None)

    def _loads(self, at: Cursor) -> Iterable[list[Any]]:
        """The keys of the samples that a process reads for each batch."""
        if self.reading.loader is not None and self.reading.loader.generator and self.order_version > 1:
            self._draw_seeds()
        return self._ordered(at)

    def _ordered(self, at: Cursor) -> Iterable[list[Any]]:
        order = self._order()
        drawn = None if self.classes is None else balanced(self.classes, self.reading.seed, at.epoch)
        if self.reading.shuffle and (lengths := _offered(self.dataset, "batch_by_length")) is not None:
            drawn = by_length(np.arange(len(lengths)) if drawn is None else drawn, lengths, self.reading.seed, at)
            order = Exact(order.samples, None)
        loads = ((each if drawn is None else drawn[each]).tolist() for each in order.loads(at))
        return itertools.islice(loads, order.samples // at.batch_size - at.start if self.reading.drop_last else None)

    def _first_loads(self, at: Cursor) -> Iterable[list[Any]]:
        return self._ordered(at)

    @contextlib.contextmanager
    def _first_requests(self, at: Cursor, make: MakeBatch, workers: int) -> Iterator[tuple[Reader, Iterator[Request]]]:
        requests = (Request(0, turn, keys) for turn, keys in enumerate(self._first_loads(at)))
        yield self._reader(make, 0, workers), requests

    @property
    def _keyed(self) -> Any:
        """The dataset, if a loader would give its collate function whatever `__getitems__` returns."""
        inner = innermost(self.dataset)
        is_asked = self.reading.loader is not None and not self.reading.config.fields and not is_hugging_face(inner)
        return self.dataset if is_asked and getattr(inner, "__getitems__", None) else None

    def _batcher(self, share: Share) -> MakeBatch:
        batcher = super()._batcher(share)
        assert isinstance(batcher, Batcher)
        batcher.keyed = self._keyed
        return batcher

    def _reader(self, make: MakeBatch, rank: int, workers: int) -> Reader:
        loader = self.reading.loader
        return _IndexReader(
            make_batch=make,
            rank=rank,
            passes_keys=self._keyed is not None,
            seeds_held=self.order_version > 1 and (loader is None or not loader.num_workers),
            **self._reader_options(workers),
        )


@dataclass(eq=False)
class _IndexReader(Reader):
    passes_keys: bool = False
    seeds_held: bool = False  # in workers that the user did not ask a loader for, and so could not seed

    def _begin(self, request: Request, held: Generators, saved: dict[str, Any]) -> None:
        if self.workers and self.seeds_held:  # or every worker would draw the same numbers, in every epoch
            held.seed(self.reading.seed, request.epoch, self.worker, self.rank)
        super()._begin(request, held, saved)

    def _read(self, request: Request) -> Reply:
        with self._seeded(request.epoch, request.turn, self.rank):
            return Reply(self.make_batch(self._samples(request.keys or [])), {})

    def _samples(self, keys: list[Any]) -> list[Any]:
        dataset = self.dataset
        if self.passes_keys or not keys:
            return keys
        return dataset.__getitems__(keys) if is_hugging_face(innermost(dataset)) else [dataset[key] for key in keys]


def _offered(dataset: Any, attribute: str) -> np.ndarray | None:
    """The number for each sample that a Dataset offers under this name, also through a Subset."""
    if isinstance(dataset, Subset):
        values = _offered(dataset.dataset, attribute)
        return None if values is None else values[dataset.indices]
    values = getattr(dataset, attribute, None)
    return None if values is None else np.asarray(values)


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
