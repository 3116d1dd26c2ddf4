"""An iterable Dataset as a source. Every process reads the whole stream, or under data.sharded its own."""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash

from trainkit.base.nested import leaves
from trainkit.base.world import share
from trainkit.data.sampling.order import Cursor
from trainkit.data.sources.batching import Share
from trainkit.data.sources.generators import Generators
from trainkit.data.sources.samples import MakeBatch, SampleSource, checksum
from trainkit.data.sources.source import Batch
from trainkit.data.sources.workers import Reader, Reply, Request
from trainkit.errors import TrainkitError
from trainkit.internals.loaders import forget_loaded_state, has_shuffle_buffer, is_hugging_face

_MOST_ALIKE = 16  # batches that all shards may have in common before they are taken for one stream


class StreamSource(SampleSource):
    _other_layout: str | None = None  # why the saved epoch cannot be resumed

    @property
    def samples(self) -> int | None:  # type: ignore[override]
        config = self.reading.config
        return len(self.dataset) if hasattr(self.dataset, "__len__") and not (config.fields or config.sharded) else None

    def require_picking(self, setting: str) -> int:
        raise TrainkitError(
            f"{setting} picks samples, but {self.reading.key} is a stream, which cannot be split. "
            "Give separate datasets."
        )

    @property
    def _workers(self) -> int:
        return min(self.reading.workers, 1) if self.order_version == 1 else self.reading.workers

    @property
    def _trains(self) -> bool:
        return self.reading.key == "data.train"

    @property
    def _can_seek(self) -> bool:
        """Whether the stream's own state says all about its place. If not, a resume reads up to that again."""
        has_state = hasattr(self.dataset, "state_dict") and hasattr(self.dataset, "load_state_dict")
        return self._trains and self.order_version > 1 and has_state and not has_shuffle_buffer(self.dataset)

    @property
    def _has_fingerprint_of_version_1(self) -> bool:
        return super()._has_fingerprint_of_version_1 and not is_hugging_face(self.dataset)

    def resume_conditions(self) -> dict[str, Any]:
        return super().resume_conditions() | {"data.sharded": self.reading.config.sharded}

    def fingerprint(self) -> str:
        return "sharded" if self.reading.config.sharded else super().fingerprint()

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if self._can_seek and not self._place.readers:
            with contextlib.suppress(AttributeError):  # some streams have a state only once they are read
                state["unread"] = self.dataset.state_dict()  # which shows early whether a checkpoint can hold it
        return state

    def _read_in_other_processes(self, state: Mapping[str, Any], size: int) -> None:
        if len(state["places"]) != size:
            self._other_layout = f"{len(state['places'])} processes, each with its own shard"
        elif max(state["workers"], 1) != max(self._workers, 1):
            self._other_layout = f"{state['workers']} workers"
        if self._other_layout:
            super()._read_in_other_processes(state, size)

    def batches(self, epoch: int, start: int, rank: int, world: int, parts: int = 1) -> Generator[Batch, None, None]:
        if start and self._other_layout:
            raise TrainkitError(
                f"checkpoint.load: the run stopped inside an epoch of {self.reading.key}, a stream that was read by "
                f"{self._other_layout}. Its order depends on that number. Resume with the same, or start a new run "
                "from its weights with checkpoint.weights."
            )
        self._other_layout = None
        self._set_epoch(epoch)
        return super().batches(epoch, start, rank, world, parts)

    def whole_batches(self, rank: int, world: int) -> Generator[Batch, None, None]:
        at = Cursor(self.reading.batch_size, rank=rank, world=world)
        with contextlib.closing(self._own_replies(at, Share())) as replies:
            yield from self._of_one_stream(replies, at)

    def _set_epoch(self, epoch: int) -> None:
        if self._tells_epoch:
            self.dataset.set_epoch(epoch)

    @property
    def _tells_epoch(self) -> bool:
        return self._trains and self.order_version > 1 and hasattr(self.dataset, "set_epoch")

    def _batches(self, at: Cursor, parts: int) -> Generator[Batch, None, None]:
        own = self._share(at, parts, reads_all=not self.reading.config.sharded)
        with contextlib.closing(self._own_replies(at, own)) as replies:
            yield from self._of_shards(replies, at) if self.reading.config.sharded else self._of_one_stream(replies, at)

    def _of_one_stream(self, replies: Iterator[Reply], at: Cursor) -> Iterator[Batch]:
        for number in itertools.count(at.start):
            reply = next(replies, None)
            if at.world > 1 and not self._is_common(reply.checksums[0] if reply else 0):
                raise TrainkitError(
                    f"{self.reading.key} gives the processes different samples in batch {number}, but each keeps only "
                    "its share of what should be one stream. If the stream shards itself by rank, set "
                    "data.sharded=true. If it has a generator of its own, seed that."
                )
            if reply is None:
                return
            yield reply.batch

    def _of_shards(self, replies: Iterator[Reply], at: Cursor) -> Iterator[Batch]:
        """A process whose shard has ended has no rows, until all have ended."""
        are_alike = at.world > 1 and not at.start
        for number in itertools.count():
            reply = next(replies, None)
            has_ended = not self._world.sum(reply is not None)[0]
            are_alike = are_alike and self._is_common(reply.checksums[1] if reply else 0)
            if are_alike and self._trains and (has_ended or number == _MOST_ALIKE):
                raise TrainkitError(
                    f"data.sharded=true, but {self.reading.key} gives every process the same samples. Let the stream "
                    "shard itself by torch.distributed.get_rank(), or remove data.sharded."
                )
            if has_ended:
                return
            is_repeated = are_alike and not self._trains and at.rank > 0  # data.val need not be sharded
            yield reply.batch if reply and not is_repeated else []

    def _is_common(self, number: int) -> bool:
        return len(set(self._world.gather(number))) == 1

    def _own_replies(self, at: Cursor, own: Share) -> Generator[Reply, None, None]:
        """This process's batches, from the workers in turn until all of theirs have ended."""
        self._begin_pass(at)
        seeks, loader = self._can_seek and bool(self._place.readers), self.reading.loader
        if loader is not None and loader is not self.dataset and loader.generator and self.order_version > 1:
            self._draw_seeds()
        if at.start and seeks:
            self._held.restore(self._place.generators)
        elif at.start:
            self._place = dataclasses.replace(self._start, seeds=self._place.seeds)
        passed = 0 if seeks else at.start
        unwanted = 0 if self._held or self._uses_torchs_seeds else passed  # collating them would change nothing
        requests = (Request(at.epoch, turn, None, turn >= unwanted) for turn in itertools.count(self._place.turn))
        ended, first = 0, None
        with contextlib.closing(self._replies(self._reader_at(at, own), requests, at, own)) as replies:
            for reply in replies:
                ended = ended + 1 if reply.batch is None else 0
                if ended >= max(self._workers, 1):
                    return
                if reply.batch is None:
                    continue
                if self._place.turn <= self._workers and not reply.knows_its_worker and reply.checksums == first:
                    raise TrainkitError(
                        f"{self.reading.key}: each of its {self._workers} workers gives the same samples. Let the "
                        "stream shard itself by torch.utils.data.get_worker_info(), or use one worker."
                    )
                first = first or reply.checksums
                if (passed := passed - 1) < 0:
                    yield reply

    def _reader_at(self, at: Cursor, own: Share) -> Reader:
        is_sharded, size = self.reading.config.sharded, at.batch_size
        if is_sharded:
            size = len(share(size, at.rank if self._trains else 0, at.world)) or 1
        reader = self._reader(self._batcher(own), size, self._workers)
        reader.rank = at.rank if is_sharded else 0
        reader.collating_rank = at.rank if is_sharded or self.order_version == 1 else 0
        reader.compared = max(1, at.batch_size // at.world) if at.world > 1 else 0
        reader.reports_state, reader.told_epoch = (
            self._can_seek,
            at.epoch if self._tells_epoch and self._workers else None,
        )
        return reader

    def _reader(self, make: MakeBatch, size: int, workers: int) -> "StreamReader":
        return StreamReader(make_batch=make, rank=0, size=size, **self._reader_options(workers))

    @contextlib.contextmanager
    def _first_requests(self, at: Cursor, make: MakeBatch, workers: int) -> Iterator[tuple[Reader, Iterator[Request]]]:
        self._set_epoch(0)
        state = None
        if self._can_seek and not is_hugging_face(self.dataset):  # which starts afresh whenever it is read
            with contextlib.suppress(AttributeError):
                state = copy.deepcopy(self.dataset.state_dict())
        yield self._reader(make, at.batch_size, workers), (Request(0, turn) for turn in itertools.count())
        if state is not None:
            self.dataset.load_state_dict(state)


@dataclass(eq=False)
class StreamReader(Reader):
    size: int = 1  # of the batches that it reads
    collating_rank: int = 0
    compared: int = 0  # how many samples of each batch all processes read; 0 if there is one process
    reports_state: bool = False
    told_epoch: int | None = None  # the epoch that a worker's copy of the stream knows of
    _stream = None
    _has_ended = _is_loaded = False

    def _begin(self, request: Request, held: Generators, saved: dict[str, Any]) -> None:
        super()._begin(request, held, saved)
        self._has_ended, self._is_loaded = saved.get("ended", False), "stream" in saved
        if self._is_loaded:
            self.dataset.load_state_dict(saved["stream"])

    def _read(self, request: Request) -> Reply:
        number = request.turn // max(self.workers, 1)  # of this worker's batches
        worker = [self.worker + 2] if self.worker else []  # the first draws what a run without workers does
        with self._seeded(request.epoch, number, self.rank, *worker):
            samples = self._first_samples(request.epoch) if number == 0 else self._next_samples()
        names_read = set() if self._info is None else self._info.names_read
        if number == 0 and self.worker and not (names_read or self.worker_init_fn):
            samples, self._has_ended = [], True  # it would repeat the first worker's samples
        state = {"ended": self._has_ended}
        if self.reports_state:
            state["stream"] = copy.deepcopy(self.dataset.state_dict())
        if len(samples) < (self.size if self.reading.drop_last else 1):
            return Reply(None, state)
        checksums = 0, 0
        if self.compared or (number == 0 and self.workers > 1):
            of_samples = list(map(_checksum_of, samples))
            checksums = hash(tuple(of_samples)), hash(tuple(of_samples[: self.compared]))
        with self._seeded(request.epoch, number, self.collating_rank, *worker):
            batch = self.make_batch(samples) if request.is_wanted else []
        return Reply(batch, state, checksums, bool(names_read & {"id", "num_workers"}))

    def _first_samples(self, epoch: int) -> list[Any]:
        if self.told_epoch not in (None, epoch):
            self.dataset.set_epoch(epoch)
            self.told_epoch = epoch
        for _ in range(1 + self._is_loaded):  # a state from the last epoch's end may give that end once more
            self._stream, self._has_ended = None, False
            if samples := self._next_samples():
                break
        return samples

    def _next_samples(self) -> list[Any]:
        if self._has_ended:
            return []
        self._stream = self._opened() if self._stream is None else self._stream
        samples = list(itertools.islice(self._stream, self.size))
        self._has_ended = len(samples) < self.size
        if self._is_loaded:
            forget_loaded_state(self.dataset)
            self._is_loaded = False
        return samples

    def _opened(self) -> Iterator[Any]:
        return iter(self.dataset)

    def end_pass(self) -> None:
        self._stream = None


def _checksum_of(sample: Any) -> int:
    digest = xxhash.xxh3_64()
    for leaf in leaves(sample):
        if isinstance(leaf, torch.Tensor) and not leaf.is_nested:
            digest.update(checksum([leaf]).encode())
        elif isinstance(leaf, str | bytes | int | float | np.generic):
            digest.update(repr(leaf).encode())
        elif hasattr(leaf, "tobytes") and getattr(leaf, "dtype", None) != object:  # noqa: E721 - an array or an image
            digest.update(leaf.tobytes())
    return digest.intdigest()
