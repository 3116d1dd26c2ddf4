"""Reading batches, in this process or in the workers of a DataLoader, which take turns."""

import abc
import atexit
import contextlib
import itertools
import signal
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from trainkit.base import randomness
from trainkit.base.signals import STOP_SIGNALS
from trainkit.data.sources import generators
from trainkit.data.sources.generators import Generators
from trainkit.data.sources.source import Reading
from trainkit.internals.loaders import WatchedWorkerInfo, end_workers


class Request(NamedTuple):
    epoch: int
    turn: int  # in the epoch; it goes to the worker `turn % workers`
    keys: list[Any] | None = None  # of the samples, unless they come from a stream
    is_wanted: bool = True  # if not, a resumed stream is only being read up to its place


class Reply(NamedTuple):
    batch: Any  # None once a stream has ended
    state: dict[str, Any]  # of the reader after this batch
    checksums: tuple[int, int] = (0, 0)  # of a stream's samples, and of as many as every process reads
    knows_its_worker: bool = True  # a stream has asked which worker reads it


@dataclass(eq=False)
class Reader(Dataset[Reply | None], abc.ABC):
    """Runs the user's code for a batch. Each worker has a copy, whose state comes back with every batch."""

    dataset: Any
    reading: Reading
    make_batch: Callable[[list[Any]], Any]
    rank: int  # for seeds; 0 in all processes if they read the same samples
    workers: int
    seeds_batches: bool = True  # or else each worker draws on from the seed that torch gave it
    worker_init_fn: Callable[[int], None] | None = None
    saved: dict[int, dict[str, Any]] = field(default_factory=dict)  # the states of a resumed run, by worker
    worker = 0
    _info = None
    _held = None

    def start_worker(self, worker: int) -> None:
        """Workers ignore stop signals: the trainer finishes its step and saves, and then ends them."""
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        self.worker, self._info = worker, WatchedWorkerInfo(self.dataset)
        if self.worker_init_fn:
            self.worker_init_fn(worker)

    def __getitem__(self, request: Request | None) -> Reply | None:
        if request is None:
            return None
        is_new = self._held is None
        if self._held is None:
            self._held = Generators(
                dataset=self.dataset, collate=self.reading.collate, transform=self.reading.transform
            )
            self._begin(request, self._held, self.saved.get(self.worker, {}))
        reply = self._read(request)
        if self.workers:  # the source itself saves the generators of its own process
            if is_new or request.turn < self.workers:
                self._held.find()
            if self._held:
                reply.state["held"] = self._held.states()
            if not self.seeds_batches:
                reply.state["global"] = generators.states_of(generators.global_generators())
        return reply

    def _begin(self, request: Request, held: Generators, saved: dict[str, Any]) -> None:
        if self.workers:
            held.restore(saved.get("held", {}))
            generators.restore(generators.global_generators(), saved.get("global", {}))

    def _seeded(self, *numbers: int) -> contextlib.AbstractContextManager[None]:
        """Seed the global generators for a batch, so that its draws repeat after a resume and leave dropout alone."""
        return randomness.seeded(self.reading.seed, *numbers) if self.seeds_batches else contextlib.nullcontext()

    def end_pass(self) -> None:
        """Let go of what it holds open in this process."""

    @abc.abstractmethod
    def _read(self, request: Request) -> Reply: ...


class Workers:
    """The processes that run a reader. With none, it runs in this one."""

    def __init__(self, reader: Reader, seeds: torch.Generator, like: DataLoader[Any] | None, persistent: bool) -> None:
        """torch draws the workers' seeds from `seeds`. `like` gives the start method, prefetching and timeout."""
        self._reader, self._requests, self._iterator = reader, _Requests(), None
        if not reader.workers:
            return
        names = (
            ("multiprocessing_context", "prefetch_factor", "timeout") if like is not None and like.num_workers else ()
        )
        self._loader = DataLoader(
            reader,
            batch_size=None,
            sampler=self._requests,
            num_workers=reader.workers,
            collate_fn=_as_it_is,
            worker_init_fn=reader.start_worker,
            generator=seeds,
            persistent_workers=persistent,
            **{name: getattr(like, name) for name in names},
        )
        atexit.register(self.close)  # Python's own way to end them is a signal that they ignore

    def replies(self, requests: Iterable[Request], first_turn: int) -> Iterator[Reply]:
        if not self._reader.workers:
            return map(self._reader.__getitem__, requests)  # type: ignore[arg-type]
        passed = [None] * (first_turn % self._reader.workers)  # torch always begins with the first worker
        self._requests.rest = itertools.chain(passed, requests)
        self._iterator = replies = iter(self._loader)  # type: ignore[assignment]
        return filter(None, replies)

    def end_pass(self) -> None:
        self._reader.end_pass()

    def close(self) -> None:
        self.end_pass()
        atexit.unregister(self.close)
        if self._iterator is not None:
            end_workers(self._iterator)


class _Requests:
    """A sampler that can be given the requests of the next epoch."""

    rest: Iterator[Request | None]

    def __iter__(self) -> Iterator[Request | None]:
        return self.rest


def _as_it_is(reply: Any) -> Any:
    return reply
