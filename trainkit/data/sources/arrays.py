"""Batches from a store, read ahead on other threads and cut without touching single samples."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import xxhash

from trainkit.data.files import refresh
from trainkit.data.sampling import order
from trainkit.data.sampling.order import Cursor, Exact, Streams
from trainkit.data.sampling.stitching import Stitcher
from trainkit.data.sources.batching import Batcher, Share
from trainkit.data.sources.padding import padded
from trainkit.data.sources.prefetch import ahead, in_background
from trainkit.data.sources.source import Batch, MicroBatch, Reading, Source, micro_slices
from trainkit.data.storage.interface import fetched_ahead
from trainkit.data.stores.columns import GOOD, BadData, Rows, count_of, objects
from trainkit.data.stores.opening import Purpose
from trainkit.data.stores.store import Held, Store
from trainkit.errors import TrainkitError, listing

_SLAB = 4 << 20  # bytes gathered at once, so that threads rarely take turns
_SLAB_ROWS = 1 << 16


class ArraySource(Source):
    order_version = 2

    def __init__(self, store: Store, reading: Reading, chosen: np.ndarray | None = None) -> None:
        self.store = store
        self.reading = reading
        self.fields = store.fields
        self.chosen = chosen
        self.samples: int = store.samples if chosen is None else len(chosen)
        is_small = store.starts is not None and self.samples * store.held_bytes <= reading.config.shuffle_buffer
        self.fits = is_small and not reading.purpose.every_row  # predict reads each sample once, so it holds none
        self.is_buffered = reading.shuffle and not self.fits and not store.can_seek
        self.threads = reading.workers or min(torch.get_num_threads(), 4)
        self._held: Held | None = None

    def subset(self, mask: np.ndarray, reading: Reading) -> Source:
        return type(self)(self.store, reading, self.in_store(np.flatnonzero(mask)))

    def in_store(self, samples: np.ndarray | None = None) -> np.ndarray:
        """The store's numbers for some samples, or for all."""
        if samples is None:
            return np.arange(self.samples) if self.chosen is None else self.chosen
        return samples if self.chosen is None else self.chosen[samples]

    @property
    def varies(self) -> bool:
        return super().varies or any(field.kind != "number" for field in self.fields.values())

    def files(self) -> Iterator[str]:
        yield from super().files()
        yield from self.store.files()

    def resume_conditions(self) -> dict[str, Any]:
        config = self.reading.config
        window = {key: value for key, value in dataclasses.asdict(config.window).items() if value is not False}
        return super().resume_conditions() | {
            "data.shuffle_buffer": config.shuffle_buffer if self.is_buffered else "large enough",
            "data.window": window if config.window.length else None,
            "data.patch": dataclasses.asdict(config.patch) if config.patch.size else None,
        }

    def groups(self, setting: str) -> np.ndarray:
        return self.store.groups(self.in_store(), setting)

    def stitcher(self) -> Stitcher | None:
        return self.store.stitcher()

    def read(self, samples: np.ndarray, names: list[str] | None = None) -> Rows:
        return self.store.read(self.in_store(samples), names)

    def runs_of(self, names: list[str] | None = None) -> Iterator[np.ndarray]:
        """All samples in file order, as many at a time as it is good to read."""
        row_bytes = sum(self.fields[name].row_bytes for name in names or self.fields)
        step = max(1, 4 * _SLAB // max(row_bytes, 8) // self.store.chunk_rows) * self.store.chunk_rows
        return (np.arange(first, min(first + step, self.samples)) for first in range(0, self.samples, step))

    def scan(self, names: list[str] | None = None) -> Iterator[Rows]:
        runs = _fetched(self.store, map(self.in_store, self.runs_of(names)), names)
        return (_good(self.store.read(samples, names)) for samples in runs)

    def batches(self, epoch: int, start: int, rank: int, world: int, parts: int = 1) -> Generator[Batch, None, None]:
        if self.store.lookahead and not self._held:
            refresh(self.reading.paths)
        return super().batches(epoch, start, rank, world, parts)

    def _hold(self) -> Held:
        self._held = self._held or self.store.hold(self.in_store(), self.threads)
        return self._held

    def fingerprint(self) -> str:
        """A checksum of all samples if they are in memory anyway, and otherwise of four runs of them."""
        every = self.store.row_bytes // self.store.held_bytes  # windows that overlap need not all be seen
        rows = max(1, _SLAB // 16 // self.store.row_bytes) * every
        starts = range(0, self.samples, rows) if self.fits else np.linspace(0, self.samples - 1, 4, dtype=np.int64)
        read, digest = self._hold() if self.fits else self.read, xxhash.xxh3_64()
        for start in starts:
            for _, values in sorted(_good(read(np.arange(start, min(start + rows, self.samples), every))).items()):
                is_objects = values.dtype == object
                digest.update(
                    repr([np.asarray(each).tolist() for each in values]).encode() if is_objects else values.tobytes()
                )
        return digest.hexdigest()

    def _order(self, drawn: np.ndarray | None) -> Exact | Streams:
        store, seed = self.store, self.reading.seed
        if not self.is_buffered:
            return Exact(self.samples, seed if self.reading.shuffle else None)
        assert store.starts is not None
        subset = self.chosen if drawn is None else self.in_store(drawn)
        buffer_rows = self.reading.config.shuffle_buffer // (store.held_bytes + 32)
        return order.by_blocks(store.starts, store.chunk_rows, buffer_rows, subset, seed, self.order_version)

    def _slabs(self, plan: Exact | Streams, at: Cursor, drawn: np.ndarray | None) -> Generator[Rows, None, None]:
        """This process's samples in order, many batches at a time. `drawn` is the epoch's draw under data.balance."""
        store, rows = self.store.in_epoch(at.epoch), max(1, min(_SLAB // self.store.row_bytes, _SLAB_ROWS))

        def own(samples: np.ndarray) -> np.ndarray:
            return samples if drawn is None else drawn[samples]

        if isinstance(plan, Streams):
            turns = self._held_turns(store, plan, at, drawn)
            with contextlib.closing(ahead(lambda _: next(turns), plan.turns(at))) as loads:
                for held, places in loads:
                    yield from ahead(held, np.array_split(places, len(places) // rows + 1))
                    del held, places
        elif self.fits:
            with ThreadPoolExecutor(1) as loader:  # reads the data while this thread draws the order
                whole = loader.submit(self._hold)
                batches = plan.loads(at, self._batches_in(rows, at))
                yield from ahead(lambda places: whole.result()(own(places)), batches, min(self.threads, 2))
        else:
            batches = plan.loads(at, self._batches_in(max(rows, store.chunk_rows), at))
            fetched = _fetched(store, map(self.in_store, map(own, batches)))
            yield from ahead(store.read, _prepared(store, fetched) if self.reading.shuffle else fetched, self.threads)

    def _held_turns(
        self, store: Store, plan: Streams, at: Cursor, drawn: np.ndarray | None
    ) -> Iterator[tuple[Held, np.ndarray]]:
        """This process's samples of each turn, and the order in which to take them."""

        def load(at: Cursor, turn: int) -> tuple[np.ndarray, np.ndarray]:
            samples, places = plan.load(at, turn)
            if drawn is not None:
                samples, repeated = np.unique(drawn[samples], return_inverse=True)
                places = repeated[places]
            return self.in_store(samples), places

        def held(turn: int) -> tuple[Held, np.ndarray]:
            samples, places = load(at, turn)
            return store.hold(samples, min(self.threads, 2)), places

        is_padded = any(field.is_padded_by_batch for field in self.fields.values())
        read = Cursor(at.batch_size, at.epoch, at.start) if is_padded else at  # padding reads the others' lists too
        turns = plan.turns(at)
        while turns:
            count = store.prepare(load(read, turn)[0] for turn in turns)
            yield from map(held, turns[:count])
            turns = turns[count:]

    def _batches(self, at: Cursor, parts: int) -> Generator[Batch, None, None]:
        drawn = None if self.classes is None else order.balanced(self.classes, self.reading.seed, at.epoch)
        plan, reading = self._order(drawn), self.reading
        calls_user = reading.collate or reading.transform
        may_cut = self.store.encoding.rules.collates_whole_batches and not reading.config.sharded
        full = at.batch_size // at.world if self.store.encoding.rules.collates_whole_batches else 0
        if calls_user and may_cut and not (share := Share(at.rank, at.world, parts, full)).is_all:
            yield from self._cut_from_whole_batches(plan, Cursor(at.batch_size, at.epoch, at.start), drawn, share)
            return
        is_plain = parts == 1 and not (calls_user or self.varies or self.store.skipped.allowed or reading.purpose.kept)
        take_kept = self._kept(plan, at)
        with contextlib.closing(self._slabs(plan, at, drawn)) as slabs:
            batches = zip(_cut(slabs, plan.counts(at)), self._largest_shapes(plan, at, drawn), strict=False)
            for index, ((rows, count), largest) in enumerate(batches, at.start):
                if not count:
                    yield []
                elif is_plain:
                    yield [MicroBatch({name: torch.from_numpy(values) for name, values in rows.items()}, count)]
                else:
                    with reading.seeded(at, index) if calls_user else contextlib.nullcontext():
                        pieces = self._collated(_good(rows), parts, full, largest)
                        batch = [reading.micro_batch(fields, size, take_kept(size)) for fields, size in pieces]
                    yield self._with_binary_targets(batch) if calls_user else batch

    def _with_binary_targets(self, batch: Batch) -> Batch:
        """The user's functions may recode a target of many labels, as to one-hot rows. Raise if they have not."""
        encoding = self.store.encoding
        names = encoding.binary.keys() & encoding.coders.keys() if encoding.rules.refuses else ()
        for name, part in itertools.product(names, batch):
            target = part.fields.get(name) if isinstance(part.fields, Mapping) else None
            if isinstance(target, torch.Tensor) and (target > 1).any():
                labels = encoding.vocabularies[name].words
                raise TrainkitError(
                    f"data.fields.{name} is the target of a binary loss, which takes exactly two labels, but it has "
                    f"{len(labels):,}: {listing(map(repr, labels[:8].to_pylist()), 7)}. Correct the labels."
                )
        return batch

    def _cut_from_whole_batches(
        self, plan: Exact | Streams, at: Cursor, drawn: np.ndarray | None, share: Share
    ) -> Iterator[Batch]:
        """Each process gives the user's functions the whole batch, so what they pad or draw is the same in all."""
        config = dataclasses.replace(self.reading.config, fields={})
        reading = dataclasses.replace(self.reading, config=config, purpose=Purpose())
        batcher, take_kept = Batcher(reading, share, collates_parts=False, stack=self._stacked), self._kept(plan, at)
        with contextlib.closing(self._slabs(plan, at, drawn)) as slabs:
            for index, (rows, _) in enumerate(_cut(slabs, plan.counts(at)), at.start):
                samples = _samples(_good(rows), as_tensors=bool(reading.collate))
                with reading.seeded(at, index):
                    batch = self._with_binary_targets(batcher(samples))
                if kept := take_kept(len(samples)):
                    pairs = zip(batch, share.slices(len(samples)), strict=False)
                    batch = [
                        part._replace(kept={name: each[own] for name, each in kept.items()}) for part, own in pairs
                    ]
                yield batch

    def _stacked(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        columns = {name: [sample[name] for sample in samples] for name in samples[0]}
        are_numbers = {name for name in columns if self.fields[name].kind == "number"}
        return self._tensors(
            {name: (np.array if name in are_numbers else objects)(e) for name, e in columns.items()}, {}
        )

    def _collated(self, rows: Rows, parts: int, full: int, largest: Rows) -> Iterator[tuple[Any, int]]:
        """The fields of each micro-batch, and its number of rows."""
        count, collate = count_of(rows), self.reading.collate
        whole = self._tensors(rows, largest) if count and not collate else {}
        for own in micro_slices(count, parts, full):
            if collate:
                samples = _samples({name: values[own] for name, values in rows.items()}, as_tensors=True)
                yield collate(samples), len(samples)
            else:
                yield {name: values[own] for name, values in whole.items()}, own.stop - own.start

    def _tensors(self, rows: Rows, largest: Rows) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for name, values in rows.items():
            field = self.fields[name]
            if field.kind in ("ragged", "varying"):
                fields |= padded(field, values, largest.get(name, 0), self.store.encoding)
            else:
                fields[name] = values.tolist() if field.kind == "text" else torch.from_numpy(values)
        return fields

    def _largest_shapes(self, plan: Exact | Streams, at: Cursor, drawn: np.ndarray | None) -> Iterator[Rows]:
        """For each batch, the shapes that its padded fields reach in any process. All processes pad to those."""
        fields = [field for field in self.fields.values() if field.is_padded_by_batch]
        if at.world == 1 or not fields or self.reading.collate:
            return itertools.repeat({})
        store, whole = self.store.in_epoch(at.epoch), Cursor(at.batch_size, at.epoch, at.start)

        def shapes(load: np.ndarray) -> Rows:
            samples = load if drawn is None else drawn[load]
            if self.fits:
                rows = self._hold()(samples)
                return {field.name: field.shapes_of(rows[field.name], rows.get(GOOD)) for field in fields}
            distinct, places = np.unique(self.in_store(samples), return_inverse=True)
            return {field.name: store.shapes(distinct, field.name)[places] for field in fields}

        loads = plan.loads(whole, self._batches_in(_SLAB // store.row_bytes, at))
        batches = _cut(map(shapes, loads), plan.counts(whole))
        return ({name: found.max(0) for name, found in rows.items()} for rows, _ in batches)

    def _kept(self, plan: Exact | Streams, at: Cursor) -> Callable[[int], dict[str, Any] | None]:
        """A function that gives the kept columns for so many of this process's next samples."""
        if not self.reading.purpose.kept:
            return lambda count: None
        from trainkit.data.stores.kept import KeptRows

        loads = plan.loads(at, self._batches_in(_SLAB_ROWS, at))
        # Each load is read to its end, so that no file stays open.
        return KeptRows(run for load in loads for run in list(self.store.kept(self.in_store(load)))).take

    def _batches_in(self, rows: int, at: Cursor) -> int:
        """How many batches to read at once, where about so many `rows` are wanted."""
        return 1 if self.store.starts is None else max(1, rows // at.batch_size)


def _fetched(store: Store, loads: Iterator[np.ndarray], names: list[str] | None = None) -> Iterator[np.ndarray]:
    """The loads of samples, while the bytes of the next ones are on their way."""

    def fetch(samples: np.ndarray) -> int:
        with contextlib.suppress(BadData):  # the read raises it, in its turn
            return store.fetch(samples, names)
        return 0

    return in_background(fetched_ahead(loads, fetch, store.lookahead)) if store.lookahead else loads


def _prepared(store: Store, loads: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """The same loads, each once the store is prepared for it."""
    while (first := next(loads, None)) is not None:
        loads, coming = itertools.tee(loads)
        count = store.prepare(itertools.chain([first], coming))
        del coming  # which would keep every load that it has not given
        yield first
        yield from itertools.islice(loads, count - 1)


def _samples(rows: Rows, as_tensors: bool) -> list[dict[str, Any]]:
    columns = [map(_item, values) if as_tensors else values for values in rows.values()]
    return [dict(zip(rows, sample, strict=True)) for sample in zip(*columns, strict=True)]


def _item(value: Any) -> Any:
    return torch.from_numpy(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def _good(rows: Rows) -> Rows:
    good = rows.get(GOOD)
    kept = slice(None) if good is None or good.all() else good
    return {name: values[kept] for name, values in rows.items() if name != GOOD}


def _cut(slabs: Iterator[Rows], counts: Iterator[int]) -> Iterator[tuple[Rows, int]]:
    """Cut slabs of any length into batches of the given lengths."""
    slab: Rows = {}
    used = length = 0
    for count in counts:
        runs, wanted = [], count
        while wanted:
            if used == length:
                slab, used = next(slabs), 0
                length = count_of(slab)
            stop = min(used + wanted, length)
            runs.append({name: values[used:stop] for name, values in slab.items()})
            wanted, used = wanted - (stop - used), stop
        yield (
            runs[0] if len(runs) == 1 else {name: np.concatenate([run[name] for run in runs]) for name in slab if runs},
            count,
        )
