"""The seam between data and training: a source of batches."""

import abc
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from trainkit.base import randomness
from trainkit.base.nested import leaves
from trainkit.base.world import share
from trainkit.config.data_schema import DataConfig
from trainkit.data.sampling.order import ORDER_VERSION, Cursor
from trainkit.data.sampling.stitching import Stitcher
from trainkit.data.stores.columns import Rows, objects
from trainkit.data.stores.fields import Field
from trainkit.data.stores.opening import Purpose
from trainkit.errors import TrainkitError


class MicroBatch(NamedTuple):
    """What one forward pass takes: a part of this process's share of a batch."""

    fields: Any
    rows: int
    kept: dict[str, Any] | None = None  # the columns of predict.keep, as Arrow arrays

    def has_rows_first(self) -> bool:
        """Whether all its fields are tensors that can be cut into rows."""
        return all(isinstance(each, Tensor) and each.shape[:1] == (self.rows,) for each in leaves(self.fields))


Batch = list[MicroBatch]  # empty for a process that has no rows in this step


def micro_slices(rows: int, parts: int, full: int = 0) -> Iterator[slice]:
    """The rows of each micro-batch. There are at most `parts` of them, and none is empty.

    With fewer rows than the `full` share, they keep their usual size, as in a loop that accumulates.
    """
    if 0 < rows < full:
        size = -(-full // parts)
        if rows % size != 1:  # a lone last row would fail in a batch norm, so that case is evened out
            return (slice(start, min(start + size, rows)) for start in range(0, rows, size))
        parts = -(-rows // size)
    parts = min(parts, rows)
    runs = (share(rows, index, parts) for index in range(parts))
    return (slice(run.start, run.stop) for run in runs)


@dataclass(frozen=True)
class Reading:
    """How to read a split, whatever holds it."""

    key: str
    config: DataConfig
    purpose: Purpose
    batch_size: int
    seed: int
    shuffle: bool
    workers: int = 0
    collate: Callable[[list[Any]], Any] | None = None
    transform: Callable[[Any], Any] | None = None
    paths: tuple[str, ...] = ()  # of the files that the split names
    loader: Any = None  # the DataLoader that these settings came from
    drop_last: bool = False

    def seeded(self, at: Cursor, index: int) -> Any:
        """Seed the generators for one batch, so that augmentation repeats after a resume and leaves dropout alone."""
        return randomness.seeded(self.seed, at.epoch, index, at.rank)

    def micro_batch(self, fields: Any, rows: int, kept: dict[str, Any] | None = None) -> MicroBatch:
        return MicroBatch(self.transform(fields) if self.transform else fields, rows, kept)


class Source(abc.ABC):
    """The batches of one split. `opening.py` chooses among the kinds."""

    reading: Reading
    samples: int | None  # unknown for a stream
    classes: Any = None  # a number for each sample, if the classes are to be drawn equally often
    fields: Mapping[str, Field] = {}  # empty if they are not known before a batch is read
    order_version = ORDER_VERSION  # the latest, until `load_state_dict` gives that of a resumed run
    runs_user_code = False  # reading may change its state, so a look at the data belongs in a child process
    asks_past_the_end = True  # of a loader's sampler, as a for loop does; a RandomSampler draws once more then

    def batches(self, epoch: int, start: int, rank: int, world: int, parts: int = 1) -> Generator[Batch, None, None]:
        """A process's share of each batch from number `start` on, in at most `parts` micro-batches."""
        return self._batches(Cursor(self.reading.batch_size, epoch, start, rank, world), parts)

    def whole_batches(self, rank: int, world: int) -> Generator[Batch, None, None]:
        """The first epoch's batches, unshared. Every process reads them in step with the others."""
        return self.batches(0, 0, 0, 1)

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
            "the contents of data.train (by checksum)": self.fingerprint(),
        }

    def state_dict(self) -> dict[str, Any]:
        """What a resume needs besides the epoch and the number of the batch. Every process calls this."""
        return {"order": self.order_version}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["order"] > type(self).order_version:
            raise TrainkitError(
                f"checkpoint.load: the run shuffled {self.reading.key} with version {state['order']} of the order, "
                "which this release does not know. Resume it with the release that wrote it, or start a new run from "
                "its weights with checkpoint.weights."
            )
        self.order_version = state["order"]

    def put_back(self) -> None:  # noqa: B027 - a source without state has nothing to undo
        """Training stops without the batch that was given last, so `state_dict` must not count it."""

    def close(self) -> None:  # noqa: B027
        """End any workers that last from epoch to epoch."""

    def scan(self, names: list[str] | None = None) -> Iterator[Rows]:
        """All good samples as arrays, in bounded memory. `names` picks among the `fields`."""
        for (micro_batch,) in self.batches(0, 0, 0, 1):
            fields = [micro_batch.fields] if isinstance(micro_batch.fields, Tensor) else micro_batch.fields
            items = fields.items() if isinstance(fields, Mapping) else enumerate(fields)
            yield {
                str(name): values.numpy() if isinstance(values, Tensor) else objects(values) for name, values in items
            }

    def fit(self, extending: bool) -> None:  # noqa: B027 - a source without fields has nothing to learn
        """Learn the vocabularies and statistics of its fields."""

    def report_unseen(self, from_weights: bool) -> None:  # noqa: B027
        """Log how many of its ids are in no vocabulary. `from_weights` says that checkpoint.weights gave those."""

    def cut(self) -> "Source":
        """The windows or patches that data.window or data.patch cuts from its samples."""
        return self

    def stitcher(self) -> Stitcher | None:
        """If its samples are patches that cover larger ones, what puts their results together."""
        return None

    def require_picking(self, setting: str) -> int:
        """The number of samples that a setting can pick from. A source without `subset` and `groups` raises."""
        return self.samples or 0

    def subset(self, mask: np.ndarray, reading: Reading) -> "Source":
        """The samples under a boolean mask."""
        raise NotImplementedError

    def groups(self, setting: str) -> np.ndarray:
        """A value for each sample that tells its group, by the column that a setting such as data.balance names."""
        raise NotImplementedError

    def related(self) -> np.ndarray | None:
        """A number for each sample, if those that share one must never be held out from each other."""
        return None

    def named_groups(self, setting: str) -> tuple[Any, np.ndarray]:
        """The names of the `groups`, as an Arrow array, and each sample's place among them."""
        from trainkit.data.ids import words

        return words.distinct(self.groups(setting))

    @abc.abstractmethod
    def fingerprint(self) -> str:
        """A checksum of the contents, by which a resume notices other data."""

    @abc.abstractmethod
    def _batches(self, at: Cursor, parts: int) -> Generator[Batch, None, None]: ...
