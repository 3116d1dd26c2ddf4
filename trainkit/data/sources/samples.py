"""What Datasets and streams share: the user's code gives the samples, and may have a state that a resume needs."""

import abc
import contextlib
import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import Subset, default_collate

from trainkit.base import randomness
from trainkit.base.nested import tensors
from trainkit.base.world import World
from trainkit.data.sampling.order import Cursor
from trainkit.data.sources.batching import Batcher, Share, stack_with_lists
from trainkit.data.sources.generators import Generators, States
from trainkit.data.sources.selected import refuse_settings_for_files
from trainkit.data.sources.source import Batch, Reading, Source
from trainkit.data.sources.workers import Reader, Reply, Request, Workers
from trainkit.errors import TrainkitError
from trainkit.internals.loaders import is_hugging_face

MakeBatch = Callable[[list[Any]], Any]
_MOST_SKIPPED = 64  # batches of None that a probe looks past


@dataclass(frozen=True)
class Place:
    """The state of reading between two batches."""

    turn: int = 0  # of the next request
    generators: States = field(default_factory=dict)  # that the user's objects hold in this process
    readers: dict[int, dict[str, Any]] = field(default_factory=dict)  # what each worker reported last
    seeds: np.ndarray | None = None  # the state of the loader's generator when it gave the workers their seeds


class SampleSource(Source):
    """Version 1 of the order is that of stored runs.

    It collates each micro-batch by itself, shuffles with an index, gives workers the same seeds in every epoch and
    does not keep them, and reads a stream in one worker without telling it the epoch.
    """

    runs_user_code, order_version = True, 2

    def __init__(self, dataset: Any, reading: Reading) -> None:
        self.dataset, self.reading = dataset, reading
        refuse_settings_for_files(reading)
        if self.samples == 0:
            raise TrainkitError(f"{reading.key}: the dataset is empty. Give one with samples in it.")
        self._held = Generators(
            dataset=dataset, collate=reading.collate, transform=reading.transform, loader=reading.loader
        )
        self._start = self._place = self._before = Place()  # at the epoch's start, now, and before the last batch
        self._is_put_back = self._is_restored = False
        self._world = World()  # of the last pass
        self._lasting: dict[tuple[int, int, Share], Workers] = {}  # by rank, processes and share
        self._peeked: dict[tuple[int, int], list[list[Any]]] = {}

    # How the samples are read

    @property
    def _workers(self) -> int:
        return self.reading.workers

    @property
    def _keeps_workers(self) -> bool:
        loader = self.reading.loader
        return not self._workers or (self.order_version > 1 and loader is not None and loader.persistent_workers)

    @property
    def _uses_torchs_seeds(self) -> bool:
        """Whether the user has seeded a loader's workers. They then draw what they would under torch."""
        loader = self.reading.loader
        is_seeded = loader is not None and loader.num_workers and (loader.generator or loader.worker_init_fn)
        return self.order_version > 1 and bool(is_seeded)

    def _share(self, at: Cursor, parts: int, reads_all: bool) -> Share:
        full = at.batch_size // at.world if self.order_version > 1 else 0
        return Share(at.rank, at.world, parts, full) if reads_all else Share(0, 1, parts, full)

    def _batcher(self, share: Share) -> MakeBatch:
        stack: MakeBatch = default_collate
        if self.order_version > 1 and self.reading.loader is None:
            stack = functools.partial(stack_with_lists, plain_floats=is_hugging_face(innermost(self.dataset)))
        collates_parts = self.order_version == 1 or self.reading.config.sharded
        return Batcher(dataclasses.replace(self.reading, loader=None), share, collates_parts, stack)

    def _reader_options(self, workers: int) -> dict[str, Any]:
        loader = self.reading.loader
        return {
            "dataset": self.dataset,
            "reading": dataclasses.replace(self.reading, loader=None),
            "workers": workers,
            "seeds_batches": not (workers and self._uses_torchs_seeds),
            "worker_init_fn": None if loader is None else loader.worker_init_fn,
        }

    # A pass over the data

    def _begin_pass(self, at: Cursor) -> None:
        """Note the state at an epoch's start, or go back to it in a resumed epoch."""
        self._world, self._is_put_back = World(at.rank, at.world), False
        self._peeked.clear()
        self._held.find()
        if at.start:
            self._held.restore(self._start.generators)
        elif self._keeps_workers:
            self._start = self._place = dataclasses.replace(self._place, turn=0, generators=self._held.states())
        else:
            self._start = self._place = Place(generators=self._held.states())

    def _draw_seeds(self) -> None:
        """Draw the workers' seeds from the loader's generator, when torch does: before the sampler's numbers."""
        generator = self.reading.loader.generator
        if self._workers and self._keeps_workers and self._start.seeds is not None:
            return
        if generator:
            self._place = dataclasses.replace(self._place, seeds=generator.get_state().numpy())
        torch.empty((), dtype=torch.int64).random_(generator=generator)

    def _worker_seeds(self, epoch: int, rank: int) -> torch.Generator:
        seeds = torch.Generator()
        if self.order_version == 1:
            return seeds
        if self._place.seeds is not None:
            return seeds.set_state(torch.tensor(self._place.seeds))
        numbers = self.reading.seed, 0 if self._keeps_workers else epoch, rank, 0, 2
        return seeds.manual_seed(int(np.random.SeedSequence(numbers).generate_state(1)[0]))

    def _replies(
        self, reader: Reader, requests: Iterable[Request], at: Cursor, share: Share
    ) -> Generator[Reply, None, None]:
        """Read on from `self._place`, and keep that current."""
        key, held = (at.rank, at.world, share), self._held
        if self._is_restored:
            reader.saved, self._is_restored = self._place.readers, False
        workers = self._lasting.pop(key, None) or Workers(
            reader, self._worker_seeds(at.epoch, reader.rank), self.reading.loader, self._keeps_workers
        )
        first = self._place.turn
        try:
            self._before = dataclasses.replace(self._place, generators=held.states()) if at.start else self._start
            for turn, reply in enumerate(workers.replies(requests, first), first):
                readers = self._place.readers | {turn % max(reader.workers, 1): reply.state}
                self._place = Place(turn + 1, {}, readers, self._place.seeds)
                if turn == first:
                    held.find()
                yield reply
                self._before = dataclasses.replace(self._place, generators=held.states()) if held else self._place
        finally:
            workers.end_pass()
            if self._keeps_workers and key not in self._lasting:
                self._lasting[key] = workers
            else:
                workers.close()

    def put_back(self) -> None:
        self._place, self._is_put_back = self._before, True

    def close(self) -> None:
        while self._lasting:
            self._lasting.popitem()[1].close()

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        place = self._place
        if not self._is_put_back:
            self._held.find()
            place = dataclasses.replace(place, generators=self._held.states())
        own = {"start": vars(self._start), "now": vars(place)}
        places = self._world.gather(own) if self.reading.config.sharded else [own]
        return super().state_dict() | {"workers": self._workers, "places": places}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if "places" not in state:
            return
        rank, size = current_world() if self.reading.config.sharded else (0, 1)
        own = state["places"][rank % len(state["places"])]
        self._start, self._place = Place(**own["start"]), Place(**own["now"])
        if (state["workers"], len(state["places"])) != (self._workers, size):
            self._read_in_other_processes(state, size)
        self._held.restore(self._place.generators)
        self._world, self._is_restored = World(rank, size), True

    def _read_in_other_processes(self, state: Mapping[str, Any], size: int) -> None:
        """The run is resumed with another number of workers or shards, so those start afresh."""
        self._start, self._place = (dataclasses.replace(each, readers={}) for each in (self._start, self._place))

    def resume_conditions(self) -> dict[str, Any]:
        conditions = super().resume_conditions()
        if not self._has_fingerprint_of_version_1:
            conditions["the first samples of data.train (by checksum)"] = conditions.pop(
                "the contents of data.train (by checksum)"
            )
        return conditions

    @property
    def _has_fingerprint_of_version_1(self) -> bool:
        """A checksum that stored runs computed otherwise has another name, and so is not compared with theirs."""
        return not self._holds_generators()

    def _holds_generators(self) -> bool:
        return bool(Generators(dataset=self.dataset, collate=self.reading.collate, transform=self.reading.transform))

    def fingerprint(self) -> str:
        """A checksum of a few samples, unless those differ each time that they are read."""
        if self._holds_generators() and not is_hugging_face(self.dataset):
            return "random"
        make = self._batcher(Share())
        if isinstance(make, Batcher) and not is_hugging_face(innermost(self.dataset)):
            make.stack = default_collate
        first, second = (checksum(tensors(self._look(4, 1, make))) for _ in range(2))
        return first if first == second else "random"

    # Probes

    def peek(self, rows: int, parts: int = 1, count: int = 1) -> list[Batch]:
        """Each call has the same samples, so that a dataset's own randomness is not taken for the model's."""
        make, batches = self._batcher(Share(parts=parts)), []
        for read in (count, count + _MOST_SKIPPED):
            if (rows, read) not in self._peeked:
                self._peeked = {(rows, read): self._look(rows, read, list)}
            for index, samples in enumerate(self._peeked[rows, read]):
                with self._held.preserved(), randomness.seeded(self.reading.seed, 0, index):
                    batches.append(make(copy.deepcopy(samples)))
            if any(batches):
                break
        return list(filter(None, batches))[:count]

    def _look(self, rows: int, count: int, make: MakeBatch) -> list[Any]:
        """The first batches of another size. They are read in this process, unless the dataset needs a worker."""

        def read(workers: int) -> list[Any]:
            with self._held.preserved(), self._first_requests(Cursor(rows), make, workers) as (reader, requests):
                pool = Workers(reader, torch.Generator(), self.reading.loader, persistent=False)
                with contextlib.closing(pool):
                    batches = (reply.batch for reply in pool.replies(requests, 0))
                    unended = itertools.takewhile(lambda batch: batch is not None, batches)
                    return list(itertools.islice(filter(None, unended), count))

        try:
            return read(0)
        except Exception:
            if not self._workers:
                raise
        return read(1)

    @abc.abstractmethod
    def _first_requests(
        self, at: Cursor, make: MakeBatch, workers: int
    ) -> contextlib.AbstractContextManager[tuple[Reader, Iterator[Request]]]:
        """A reader and its requests for the start of the first epoch. They leave the source as it was."""


def current_world() -> tuple[int, int]:
    """This process's rank, and the number of processes."""
    group = torch.distributed
    return (group.get_rank(), group.get_world_size()) if group.is_initialized() else (0, 1)


def innermost(dataset: Any) -> Any:
    return innermost(dataset.dataset) if type(dataset) is Subset else dataset


def checksum(values: Iterable[torch.Tensor]) -> str:
    digest = xxhash.xxh3_64()
    for each in values:
        digest.update(each.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
