"""What Datasets and streams share: the user's code gives single samples, and trainkit makes batches of them."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import default_collate

from trainkit.base.nested import tensors
from trainkit.config.data_schema import FieldConfig
from trainkit.config.kinds import Key
from trainkit.data.sampling.order import Cursor
from trainkit.data.sources.source import Batch, Reading, Source, micro_slices
from trainkit.errors import TrainkitError, one_line, suggest

_FIELD_OPTIONS = "key", "dtype", "shape", "fill"  # those that apply to a Dataset's samples


class SampleSource(Source):
    runs_user_code = True

    def __init__(self, dataset: Any, reading: Reading, samples: int | None) -> None:
        self.dataset, self.reading, self.samples = dataset, reading, samples
        _refuse_settings_for_files(reading)
        if samples == 0:
            raise TrainkitError(f"{reading.key}: the dataset is empty. Give one with samples in it.")

    def fingerprint(self) -> str:
        """A checksum of a few samples, unless those differ each time that they are read."""
        first, second = (checksum(tensors(self.peek(4))) for _ in range(2))
        return first if first == second else "random"

    def _workers(self, at: Cursor) -> int:
        """The number of worker processes, which is zero in a probe."""
        return self.reading.workers if at.batch_size == self.reading.batch_size else 0


def _refuse_settings_for_files(reading: Reading) -> None:
    key, config = reading.key, reading.config
    if config.window.length or config.patch.size:
        raise TrainkitError(
            f"data.window and data.patch cut samples from files, but {key} is a Dataset. Cut them there instead."
        )
    for name, field in config.fields.items():
        for option in dataclasses.fields(field):
            if option.name not in _FIELD_OPTIONS and getattr(field, option.name) != option.default:
                raise TrainkitError(
                    f"data.fields.{name}.{option.name} works on files that trainkit reads, and {key} is a Dataset. "
                    "Do that in the Dataset and remove it, or remove all fields with ~data.fields."
                )


def checksum(values: Iterable[torch.Tensor]) -> str:
    digest = xxhash.xxh3_64()
    for each in values:
        digest.update(each.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


@dataclasses.dataclass(eq=False)
class Batcher:
    """Makes micro-batches of samples: it applies data.fields, collates, and sets the columns of predict.keep aside."""

    dataset: Any
    reading: Reading
    at: Cursor
    parts: int

    def micro_batches(self, samples: list[Any]) -> Batch:
        batch = []
        for own in (samples[rows] for rows in micro_slices(len(samples), self.parts)):
            kept = self.kept(own)
            fields = self.collate(list(map(self._selected, own)) if self.reading.config.fields else own)
            batch.append(self.reading.micro_batch(fields, len(own), kept))
        return batch

    def collate(self, samples: Any) -> Any:
        if self.reading.collate:
            return self.reading.collate(samples)
        try:
            return default_collate(samples)
        except (RuntimeError, TypeError) as error:
            raise TrainkitError(
                f"{self.reading.key}: the samples cannot be stacked ({one_line(error)}). "
                "Give them one shape, or set data.collate to a function that pads them."
            ) from None

    def kept(self, samples: Iterable[Any]) -> dict[str, Any] | None:
        if not (keys := self.reading.purpose.kept):
            return None
        import pyarrow as pa

        rows = [{name: item_of(sample, key, "predict.keep") for name, key in keys.items()} for sample in samples]
        return {name: pa.array([_as_python(row[name]) for row in rows]) for name in keys}

    def _selected(self, sample: Any) -> dict[str, Any]:
        selected = {}
        for name, config in self.reading.config.fields.items():
            keys = config.keys(name)
            is_absent = isinstance(sample, Mapping) and keys[0] not in sample
            if is_absent and name in sample:  # as when a recipe's keys are those of its own files
                selected[name] = _converted([sample[name]], name, dataclasses.replace(config, key=None))
            elif not (is_absent and name in self.reading.purpose.optional):
                selected[name] = _converted([item_of(sample, key, f"data.fields.{name}") for key in keys], name, config)
        return selected


def item_of(sample: Any, key: Key, setting: str) -> Any:
    try:
        return sample[key]
    except (KeyError, IndexError, TypeError):
        known = sample if isinstance(sample, Mapping) else range(len(sample) if isinstance(sample, Sequence) else 0)
        raise TrainkitError(f"{setting}: the Dataset's samples have no {key}. {suggest(key, known, 'keys')}") from None


def _as_python(item: Any) -> Any:
    return item.tolist() if isinstance(item, torch.Tensor | np.ndarray | np.generic) else item


def _converted(items: list[Any], name: str, config: FieldConfig) -> Any:
    if config.dtype == "str":
        return str(items[0])
    if config == FieldConfig(config.key) and not isinstance(config.key, list):
        return items[0]
    try:
        given = [torch.as_tensor(each, dtype=torch.float64 if type(each) is float else None) for each in items]
        values = torch.stack(given) if isinstance(config.key, list) else given[0]
        if config.fill is not None:
            values = values.masked_fill(values.isnan(), config.fill)
        dtype = config.dtype or ("float32" if values.dtype == torch.float64 else None)
        cast = values.to(getattr(torch, dtype)) if dtype else values
        if not cast.is_floating_point() and not torch.equal(cast.to(values.dtype), values):
            raise ValueError(f"its values do not fit {dtype}")
        return cast if config.shape is None else cast.reshape(config.shape)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TrainkitError(
            f"data.fields.{name} cannot be made from the Dataset's sample ({one_line(error)}). Correct or remove it."
        ) from None
