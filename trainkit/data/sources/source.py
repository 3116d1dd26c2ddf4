"""The seam between data and training: a source of batches."""

import abc
import dataclasses
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainkit.base import randomness
from trainkit.base.world import share
from trainkit.config.data_schema import DataConfig
from trainkit.data.sampling.order import ORDER_VERSION, Cursor
from trainkit.data.stores.fields import Field
from trainkit.errors import TrainkitError


class MicroBatch(NamedTuple):
    """What one forward pass takes: a part of this process's share of a batch."""

    fields: Any
    rows: int


Batch = list[MicroBatch]  # empty for a process that has no rows in this step


@dataclass(frozen=True)
class Reading:
    """How to read a split, whatever holds it."""

    key: str
    config: DataConfig
    batch_size: int
    seed: int
    shuffle: bool
    workers: int = 0
    collate: Callable[[list[Any]], Any] | None = None
    transform: Callable[[Any], Any] | None = None
    paths: tuple[str, ...] = ()  # of the files that the split names
    is_loaders: bool = False  # it comes of a DataLoader, as do the next two
    drop_last: bool = False
    start_worker: Callable[[int], Any] | None = None

    def seeded(self, at: Cursor, index: int) -> Any:
        """Seed the generators for one batch, so that augmentation repeats after a resume and leaves dropout alone."""
        return randomness.seeded(self.seed, at.epoch, index, at.rank)

    def micro_batches(self, samples: Sequence[Any], parts: int, collate: Callable[[list[Any]], Any]) -> Batch:
        runs = filter(None, (share(len(samples), index, parts) for index in range(parts)))
        return [
            self.micro_batch((self.collate or collate)(list(samples[run.start : run.stop])), len(run)) for run in runs
        ]

    def micro_batch(self, fields: Any, rows: int) -> MicroBatch:
        return MicroBatch(self.transform(fields) if self.transform else fields, rows)


class Source(abc.ABC):
    reading: Reading
    samples: int | None  # unknown for a stream
    classes: Any = None  # a number for each sample, if the classes are to be drawn equally often
    fields: Mapping[str, Field] = {}  # empty if they are not known before a batch is read
    runs_user_code = False  # reading may change its state, so a look at the data belongs in a child process

    def batches(self, epoch: int, start: int, rank: int, world: int, parts: int = 1) -> Generator[Batch, None, None]:
        """A process's share of each batch from number `start` on, in at most `parts` micro-batches."""
        return self._batches(Cursor(self.reading.batch_size, epoch, start, rank, world), parts)

    def peek(self, rows: int, parts: int = 1, count: int = 1) -> list[Batch]:
        """The first batches of another size, for probes. They are the same in every process."""
        batches = self._batches(Cursor(rows), parts)
        try:
            return [batch for _, batch in zip(range(count), filter(None, batches), strict=False)]
        finally:
            batches.close()

    @property
    def steps(self) -> int | None:
        if self.samples is None:
            return None
        return (
            self.samples + (0 if self.reading.drop_last else self.reading.batch_size - 1)
        ) // self.reading.batch_size

    @property
    def varies(self) -> bool:
        """Whether batches may differ in size, as padded ones do."""
        return bool(self.reading.collate)

    def files(self) -> Iterator[str]:
        """Every file that it reads, those behind HDF5's links included."""
        yield from self.reading.paths

    def describe_fields(self) -> dict[str, dict[str, Any]]:
        """The kind, dtype and shape of each field, as plain values for a checkpoint."""
        return {
            name: {"kind": field.kind, "dtype": str(field.dtype), "shape": list(field.shape)}
            for name, field in self.fields.items()
        }

    def resume_conditions(self) -> dict[str, Any]:
        """What must stay the same for a saved position to mean the same samples. This reads some of the data."""
        config = self.reading.config
        return {
            "the number of samples in data.train": self.samples,
            "data.batch_size": self.reading.batch_size,
            "data.shuffle": self.reading.shuffle,
            "data.balance": config.balance,
            "data.window": dataclasses.asdict(config.window) if config.window.length else None,
            "data.patch": dataclasses.asdict(config.patch) if config.patch.size else None,
            "the contents of data.train (by checksum)": self.fingerprint(),
        }

    def state_dict(self) -> dict[str, Any]:
        return {"order": ORDER_VERSION}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["order"] != ORDER_VERSION:
            raise TrainkitError(
                f"checkpoint.load: the run shuffled {self.reading.key} with version {state['order']} of the order, "
                f"and this release knows version {ORDER_VERSION}. Resume it with the release that wrote it, or start "
                "a new run from its weights with checkpoint.weights."
            )

    @abc.abstractmethod
    def _batches(self, at: Cursor, parts: int) -> Generator[Batch, None, None]: ...

    @abc.abstractmethod
    def subset(self, mask: Any, reading: Reading) -> "Source":
        """The samples under a boolean mask."""

    @abc.abstractmethod
    def groups(self, key: str) -> Any:
        """A number for each sample, from the column that a setting such as data.balance names, in sorted order."""

    @abc.abstractmethod
    def fingerprint(self) -> str:
        """A checksum of the contents, by which a resume notices other data."""
