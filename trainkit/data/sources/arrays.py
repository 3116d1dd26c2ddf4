"""Batches from a store, read ahead on other threads and cut without touching single samples."""

import contextlib
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import default_collate

from trainkit.base.world import share
from trainkit.data.sampling import order
from trainkit.data.sampling.order import Cursor, Exact, Streams
from trainkit.data.sources.prefetch import ahead
from trainkit.data.sources.source import Batch, MicroBatch, Reading, Source
from trainkit.data.stores.columns import GOOD, Rows, count_of
from trainkit.data.stores.fields import Field
from trainkit.data.stores.parts import Held, Store
from trainkit.errors import TrainkitError

_SLAB = 4 << 20  # bytes gathered at once, so that threads rarely take turns


class ArraySource(Source):
    def __init__(self, store: Store, reading: Reading, buffer: int, chosen: np.ndarray | None = None) -> None:
        self.store = store
        self.reading = reading
        self.fields = store.fields
        self.buffer = buffer
        self.chosen = chosen
        self.samples: int = store.samples if chosen is None else len(chosen)
        self.fits = store.starts is not None and self.samples * store.held_bytes <= buffer
        self.is_buffered = reading.shuffle and not self.fits and not store.can_seek
        self.threads = reading.workers or min(torch.get_num_threads(), 4)
        self._held: Held | None = None

    def subset(self, mask: np.ndarray, reading: Reading) -> "ArraySource":
        return ArraySource(self.store, reading, self.buffer, self.in_store(np.flatnonzero(mask)))

    def in_store(self, samples: np.ndarray | None = None) -> np.ndarray:
        """The store's numbers for some samples, or for all."""
        if samples is None:
            return np.arange(self.samples) if self.chosen is None else self.chosen
        return samples if self.chosen is None else self.chosen[samples]

    @property
    def varies(self) -> bool:
        return super().varies or any(field.kind != "number" for field in self.store.fields.values())

    def files(self) -> Iterator[str]:
        yield from super().files()
        yield from self.store.files()

    def resume_conditions(self) -> dict[str, Any]:
        buffer = self.buffer if self.is_buffered else "large enough"
        return super().resume_conditions() | {"data.shuffle_buffer": buffer}

    def groups(self, key: str) -> np.ndarray:
        return self.store.groups(self.in_store(), key)

    def read(self, samples: np.ndarray, names: list[str] | None = None) -> Rows:
        return self.store.read(self.in_store(samples), names)

    def steps_of(self, names: list[str] | None = None) -> Iterator[np.ndarray]:
        """All samples in file order, as many at a time as it is good to read."""
        row_bytes = sum(self.store.fields[name].row_bytes for name in names or self.store.fields)
        step = max(1, 4 * _SLAB // max(row_bytes, 8) // self.store.chunk_rows) * self.store.chunk_rows
        return (np.arange(first, min(first + step, self.samples)) for first in range(0, self.samples, step))

    def scan(self, names: list[str] | None = None) -> Iterator[Rows]:
        """All good samples in file order, in bounded memory."""
        return (_good(self.read(samples, names)) for samples in self.steps_of(names))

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
        return order.by_blocks(store.starts, store.chunk_rows, self.buffer // (store.held_bytes + 32), subset, seed)

    def _slabs(self, plan: Exact | Streams, at: Cursor, drawn: np.ndarray | None) -> Generator[Rows, None, None]:
        """This process's samples in order, many batches at a time. `drawn` is the epoch's draw under data.balance."""
        store, rows = self.store.in_epoch(at.epoch), max(1, min(_SLAB // self.store.row_bytes, 1 << 16))

        def own(samples: np.ndarray) -> np.ndarray:
            return samples if drawn is None else drawn[samples]

        def load(turn: int) -> tuple[Held, np.ndarray]:
            assert isinstance(plan, Streams)
            samples, places = plan.load(at, turn)
            if drawn is not None:
                samples, repeated = np.unique(drawn[samples], return_inverse=True)
                places = repeated[places]
            return store.hold(self.in_store(samples), min(self.threads, 2)), places

        if isinstance(plan, Streams):
            with contextlib.closing(ahead(load, plan.turns(at))) as loads:
                for held, places in loads:
                    yield from ahead(held, np.array_split(places, len(places) // rows + 1))
                    del held, places
        elif self.fits:
            with ThreadPoolExecutor(1) as loader:  # reads the data while this thread draws the order
                whole = loader.submit(self._hold)
                batches = plan.loads(at, max(1, rows // at.batch_size))
                yield from ahead(lambda places: whole.result()(own(places)), batches, min(self.threads, 2))
        else:
            rows = 1 if store.starts is None else max(rows, store.chunk_rows)
            batches = plan.loads(at, max(1, rows // at.batch_size))
            yield from ahead(lambda samples: store.read(self.in_store(own(samples))), batches, self.threads)

    def _batches(self, at: Cursor, parts: int) -> Generator[Batch, None, None]:
        drawn = None if self.classes is None else order.balanced(self.classes, self.reading.seed, at.epoch)
        plan, reading = self._order(drawn), self.reading
        lists = [field for field in self.store.fields.values() if field.kind != "number"]
        simple = parts == 1 and not (lists or reading.collate or reading.transform or self.store.skipped.allowed)
        with contextlib.closing(self._slabs(plan, at, drawn)) as slabs:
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
        count = count_of(rows)
        if self.reading.collate:
            samples = [{name: _item(values[i]) for name, values in rows.items()} for i in range(count)]
            return self.reading.micro_batches(samples, parts, default_collate)
        fields: dict[str, Any] = {}
        for name, values in rows.items() if count else ():
            field = self.store.fields[name]
            if field.kind == "ragged":
                fields |= self._padded(field, values)
            elif field.kind == "varying":
                fields |= _padded_arrays(field, values)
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
        filler = self.store.encoding.coders[field.name].padding if field.is_category else 0
        padded = np.full((len(lists), width), filler, field.dtype)
        padded[np.arange(width) < lengths[:, None]] = np.concatenate(lists)
        return {field.name: torch.from_numpy(padded), f"{field.name}_lengths": torch.from_numpy(lengths)}


def _padded_arrays(field: Field, arrays: np.ndarray) -> dict[str, torch.Tensor]:
    """Pad each axis to the largest in the batch, or to the field's `shape` where that is not -1."""
    shapes = np.array([each.shape for each in arrays], np.int64)
    largest, wanted = shapes.max(0), np.array(field.config.shape or [-1] * shapes.shape[1])
    if len(wanted) != len(largest) or ((wanted < largest) & (wanted >= 0)).any():
        raise TrainkitError(
            f"data.fields.{field.name}.shape is {field.config.shape}, but its samples reach {largest.tolist()}. "
            "Raise it, or remove it to pad each batch to its own largest."
        )
    padded = np.zeros((len(arrays), *np.maximum(largest, wanted)), field.dtype)
    for row, each in zip(padded, arrays, strict=True):
        row[tuple(map(slice, each.shape))] = each
    lengths = shapes[:, 0] if len(largest) == 1 else shapes
    return {field.name: torch.from_numpy(padded), f"{field.name}_lengths": torch.from_numpy(lengths)}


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
