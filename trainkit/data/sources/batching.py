"""From the samples of a batch to one process's micro-batches."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

from trainkit.base import randomness
from trainkit.base.world import share
from trainkit.data.sources.cutting import Layout, padded_otherwise
from trainkit.data.sources.generators import Generators
from trainkit.data.sources.selected import kept_columns, selected_fields
from trainkit.data.sources.source import Batch, MicroBatch, Reading, micro_slices
from trainkit.errors import TrainkitError, one_line


@dataclass(frozen=True)
class Share:
    """Which of the rows that a process has read are its own, and how many micro-batches it makes of them."""

    rank: int = 0
    world: int = 1
    parts: int = 1
    full: int = 0  # its rows of a batch that is not short

    def slices(self, rows: int) -> list[slice]:
        own = share(rows, self.rank, self.world)
        return [
            slice(own.start + each.start, own.start + each.stop)
            for each in micro_slices(len(own), self.parts, self.full)
        ]

    @property
    def is_all(self) -> bool:
        return self.world == self.parts == 1


@dataclass(eq=False)
class Batcher:
    """Applies data.fields, collates, transforms, and sets the columns of predict.keep aside.

    The user's functions get all samples at once, and their result is cut, so padding is the same for any share.
    """

    reading: Reading
    share: Share
    collates_parts: bool  # each micro-batch by itself instead
    stack: Callable[[list[Any]], Any] = default_collate  # where there is no collate function
    keyed: Any = None  # a dataset that reads many samples at once; the batcher is then given keys for samples
    _layout: Layout | None = None

    def __call__(self, samples: list[Any]) -> Batch:
        is_row_wise = not (self.reading.collate or self.reading.transform or self.keyed is not None)
        if self.share.is_all or self.collates_parts or is_row_wise or not samples:
            return self._part_by_part(samples)
        self._layout = self._layout or self._learn_layout(samples[0])
        whole = self._fields(list(map(_unshared, samples)))
        if whole is None:
            return []
        rows = self._layout and self._layout.rows(whole)
        # A collate function may leave samples out, and MONAI's makes a row of each crop of a sample.
        may_differ = rows and rows <= sum(map(_rows_of, samples)) and not self.reading.purpose.kept
        if self._layout and rows and (rows == len(samples) or may_differ):
            return [
                MicroBatch(self._layout.cut(whole, own), own.stop - own.start, self._kept(samples[own]))
                for own in self.share.slices(rows)
            ]
        batch = self._part_by_part(samples)
        if any(padded_otherwise(whole, len(samples), part.fields, part.rows) for part in batch):
            raise TrainkitError(
                f"{self.reading.key}: its batches are padded, but also hold something that cannot be cut into rows, "
                "so the padding would depend on the processes and micro-batches. Let the collate function return only "
                "tensors and lists with a row for each sample, or set data.sharded=true to pad each part by itself."
            )
        return batch

    def _part_by_part(self, samples: list[Any]) -> Batch:
        batch = []
        for own in (samples[rows] for rows in self.share.slices(len(samples))):
            kept, fields = self._kept(own), self._fields(own)
            if fields is not None:
                batch.append(MicroBatch(fields, len(own), kept))
        return batch

    def _learn_layout(self, sample: Any) -> Layout | None:
        held = Generators(dataset=self.keyed, collate=self.reading.collate, transform=self.reading.transform)

        def of_copies(count: int) -> Any:
            with held.preserved(), randomness.seeded(0):
                return self._fields([copy.deepcopy(sample) for _ in range(count)])

        try:
            return Layout.by_comparing(of_copies(2), of_copies(3), _rows_of(sample))
        except Exception:  # a function that takes only real batches; its own faults show when it gets one
            return None

    def _kept(self, samples: list[Any]) -> dict[str, Any] | None:
        return kept_columns(samples if self.keyed is None else (self.keyed[key] for key in samples), self.reading)

    def _fields(self, samples: Any) -> Any:
        reading = self.reading
        if self.keyed is not None:
            samples = self.keyed.__getitems__(samples)
        elif reading.config.fields:
            samples = [selected_fields(sample, reading) for sample in samples]
        fields = reading.collate(samples) if reading.collate else self._stacked(samples)
        return reading.transform(fields) if reading.transform and fields is not None else fields

    def _stacked(self, samples: Any) -> Any:
        try:
            return self.stack(samples)
        except (RuntimeError, TypeError, ValueError) as error:
            raise TrainkitError(
                f"{self.reading.key}: the samples cannot be stacked ({one_line(error)}). "
                "Give them one shape, or set data.collate to a function that pads them."
            ) from None


def _unshared(sample: Any) -> Any:
    """A sample that a collate function may take items out of."""
    return copy.copy(sample) if isinstance(sample, dict | list) else sample


def _rows_of(sample: Any) -> int:
    return len(sample) if isinstance(sample, list) and sample and isinstance(sample[0], Mapping) else 1


def stack_with_lists(samples: list[Any], plain_floats: bool = False) -> Any:
    """As torch's default, but a field that is a list of numbers becomes one tensor, not a tensor for each place.

    With `plain_floats`, single floats too become float32, where torch makes them float64.
    """
    first = samples[0]
    items = first.items() if isinstance(first, dict) else enumerate(first) if type(first) in (tuple, list) else ()
    listed = {key for key, value in items if _is_list_of_numbers(value) or (plain_floats and type(value) is float)}
    if not listed:
        return default_collate(samples)

    def stacked(key: Any) -> Any:
        column = [sample[key] for sample in samples]
        return torch.tensor(column) if key in listed else default_collate(column)

    return {key: stacked(key) for key in first} if isinstance(first, dict) else list(map(stacked, range(len(first))))


def _is_list_of_numbers(value: Any) -> bool:
    return type(value) is list and bool(value) and (isinstance(value[0], int | float) or _is_list_of_numbers(value[0]))
