"""Batches from a store, read ahead on other threads and cut without touching single samples."""

import contextlib
import functools
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import default_collate

from trainkit.base.world import share
from trainkit.data import order
from trainkit.data.fields import Field
from trainkit.data.order import Cursor, Exact, Streams
from trainkit.data.prefetch import ahead
from trainkit.data.resident import Resident
from trainkit.data.source import Batch, MicroBatch, Reading, Source
from trainkit.data.stores import GOOD, Rows, RowStore, Store

_SLAB = 4 << 20  # bytes gathered at once, so that threads rarely take turns
_LARGE_ROW = 1 << 20  # bytes; from here on, seeking to each sample costs next to nothing


class ArraySource(Source):
    def __init__(self, store: Store, reading: Reading, buffer: int, chosen: np.ndarray | None = None) -> None:
        self.store = store
        self.reading = reading
        self.buffer = buffer
        self.chosen = chosen
        self.samples: int = store.samples if chosen is None else len(chosen)
        self.fits = isinstance(store, RowStore) and self.samples * store.row_bytes <= buffer
        can_seek = not isinstance(store, RowStore) or (store.row_bytes >= _LARGE_ROW and store.chunk_rows == 1)
        self.is_buffered = reading.shuffle and not self.fits and not can_seek
        self.threads = reading.workers or min(torch.get_num_threads(), 4)
        self._resident: Resident | None = None

    def subset(self, mask: np.ndarray, reading: Reading) -> "ArraySource":
        chosen = np.flatnonzero(mask) if self.chosen is None else self.chosen[mask]
        return ArraySource(self.store, reading, self.buffer, chosen)

    @property
    def varies(self) -> bool:
        return super().varies or any(field.kind != "number" for field in self.store.fields.values())

    def read(self, samples: np.ndarray, names: list[str] | None = None) -> Rows:
        return self.store.read(samples if self.chosen is None else self.chosen[samples], names)

    def scan(self, names: list[str] | None = None) -> Iterator[Rows]:
        """All good samples in file order, in bounded memory."""
        row_bytes = sum(self.store.fields[name].row_bytes for name in names or self.store.fields)
        step = max(1, 4 * _SLAB // max(row_bytes, 8) // self.store.chunk_rows) * self.store.chunk_rows
        for first in range(0, self.samples, step):
            yield _good(self.read(np.arange(first, min(first + step, self.samples)), names))

    def _load(self) -> Resident:
        assert isinstance(self.store, RowStore)
        self._resident = self._resident or Resident(self.store, self.chosen, self.threads)
        return self._resident

    def fingerprint(self) -> str:
        """Of all samples if they are in memory anyway, and otherwise of four runs of them."""
        rows = max(1, _SLAB // 16 // self.store.row_bytes)
        starts = range(0, self.samples, rows) if self.fits else np.linspace(0, self.samples - 1, 4, dtype=np.int64)
        read, digest = self._load().take if self.fits else self.read, xxhash.xxh3_64()
        for start in starts:
            for _, values in sorted(_good(read(np.arange(start, min(start + rows, self.samples)))).items()):
                is_objects = values.dtype == object
                digest.update(
                    repr([np.asarray(each).tolist() for each in values]).encode() if is_objects else values.tobytes()
                )
        return digest.hexdigest()

    def _order(self) -> Exact | Streams:
        store, seed = self.store, self.reading.seed
        if not self.is_buffered:
            return Exact(self.samples, seed if self.reading.shuffle else None)
        assert isinstance(store, RowStore)
        return order.by_blocks(store.starts, store.chunk_rows, self.buffer // (store.row_bytes + 32), self.chosen, seed)

    def _slabs(self, plan: Exact | Streams, at: Cursor) -> Generator[Rows, None, None]:
        rows = max(1, min(_SLAB // self.store.row_bytes, 1 << 16))
        if isinstance(plan, Streams):
            with contextlib.closing(ahead(self._read_sorted, plan.loads(at))) as loads:
                for load, places in loads:
                    yield from ahead(functools.partial(_take, load), np.array_split(places, len(places) // rows + 1))
                    del load, places
        elif self.fits:
            with ThreadPoolExecutor(1) as loader:  # reads the data while this thread draws the order
                resident = loader.submit(self._load)
                batches = plan.loads(at, max(1, rows // at.batch_size))
                yield from ahead(lambda places: resident.result().take(places), batches, min(self.threads, 2))
        else:
            rows = max(rows, self.store.chunk_rows) if isinstance(self.store, RowStore) else 1
            yield from ahead(self.read, plan.loads(at, max(1, rows // at.batch_size)), self.threads)

    def _read_sorted(self, load: np.ndarray) -> tuple[Rows, np.ndarray]:
        ranks = load.argsort()
        places = np.empty_like(ranks)
        places[ranks] = np.arange(len(load))
        return self.read(load[ranks]), places

    def _batches(self, at: Cursor, parts: int) -> Generator[Batch, None, None]:
        plan, reading = self._order(), self.reading
        lists = [field for field in self.store.fields.values() if field.kind != "number"]
        simple = parts == 1 and not (lists or reading.collate or reading.transform or self.store.skipped.allowed)
        with contextlib.closing(self._slabs(plan, at)) as slabs:
            for index, (rows, count) in enumerate(_cut(slabs, plan.counts(at)), at.start):
                if not count:
                    yield []
                elif simple:
                    yield [MicroBatch({name: torch.from_numpy(values) for name, values in rows.items()}, count)]
                else:
                    with (
                        reading.seeded(at, index) if reading.collate or reading.transform else contextlib.nullcontext()
                    ):
                        batch = self._micro_batches(_good(rows), parts)
                    yield batch

    def _micro_batches(self, rows: Rows, parts: int) -> Batch:
        count = len(next(iter(rows.values())))
        if self.reading.collate:
            samples = [{name: _item(values[i]) for name, values in rows.items()} for i in range(count)]
            return self.reading.micro_batches(samples, parts, default_collate)
        fields: dict[str, Any] = {}
        for name, values in rows.items() if count else ():
            field = self.store.fields[name]
            if field.kind == "ragged":
                fields |= self._padded(field, values)
            else:
                fields[name] = values.tolist() if field.kind == "text" else torch.from_numpy(values)
        runs = filter(None, (share(count, index, parts) for index in range(parts)))
        return [
            self.reading.micro_batch({name: v[run.start : run.stop] for name, v in fields.items()}, len(run))
            for run in runs
        ]

    def _padded(self, field: Field, lists: np.ndarray) -> dict[str, torch.Tensor]:
        lengths = np.array([len(each) for each in lists], np.int64)
        width = field.config.shape[0] if field.config.shape else lengths.max()
        filler = len(self.store.encoding.vocabularies[field.name]) - 1 if field.is_category else 0
        padded = np.full((len(lists), width), filler, field.dtype)
        padded[np.arange(width) < lengths[:, None]] = np.concatenate(lists)
        return {field.name: torch.from_numpy(padded), f"{field.name}_lengths": torch.from_numpy(lengths)}


def _item(value: Any) -> Any:
    return torch.from_numpy(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def _good(rows: Rows) -> Rows:
    good = rows.get(GOOD)
    kept = slice(None) if good is None or good.all() else good
    return {name: values[kept] for name, values in rows.items() if name != GOOD}


def _take(rows: Rows, places: np.ndarray) -> Rows:
    return {name: values.take(places, axis=0) for name, values in rows.items()}


def _cut(slabs: Iterator[Rows], counts: Iterator[int]) -> Iterator[tuple[Rows, int]]:
    """Slabs of any length, as batches of the given lengths."""
    slab: Rows = {}
    used = length = 0
    for count in counts:
        runs, wanted = [], count
        while wanted:
            if used == length:
                slab, used = next(slabs), 0
                length = len(next(iter(slab.values())))
            stop = min(used + wanted, length)
            runs.append({name: values[used:stop] for name, values in slab.items()})
            wanted, used = wanted - (stop - used), stop
        yield (
            runs[0] if len(runs) == 1 else {name: np.concatenate([run[name] for run in runs]) for name in slab if runs},
            count,
        )
