"""An iterable Dataset as a source. Every process reads the whole stream and keeps its share."""

import itertools
from collections.abc import Generator, Iterator
from typing import Any

from torch.utils.data import IterableDataset

from trainkit.base.world import share
from trainkit.data.sampling.order import Cursor
from trainkit.data.sources.samples import Batcher, SampleSource
from trainkit.data.sources.source import Batch, Reading
from trainkit.data.sources.workers import in_workers
from trainkit.errors import TrainkitError


class StreamSource(SampleSource):
    def __init__(self, dataset: Any, reading: Reading) -> None:
        has_length = hasattr(dataset, "__len__") and not reading.config.fields
        super().__init__(dataset, reading, len(dataset) if has_length else None)

    def require_picking(self, setting: str) -> int:
        raise TrainkitError(
            f"{setting} picks samples, but {self.reading.key} is a stream, which cannot be split. "
            "Give separate datasets."
        )

    def _batches(self, at: Cursor, parts: int) -> Generator[Batch, None, None]:
        batcher = _StreamBatcher(self.dataset, self.reading, at, parts)
        # A second worker would repeat the stream.
        yield from in_workers(batcher, 1, None) if self._workers(at) else batcher


class _StreamBatcher(Batcher, IterableDataset[Batch]):
    def __iter__(self) -> Iterator[Batch]:
        """Resuming reads up to the saved position again."""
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
                    batch = self.micro_batches(samples[own.start : own.stop])
                yield batch
