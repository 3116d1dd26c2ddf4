"""`data.fields` beside a Dataset: it picks, renames, stacks, fills, casts and reshapes the items of each sample."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset

from trainkit.config.data import Fields
from trainkit.config.data_schema import FieldConfig
from trainkit.data.sources.datasets import is_indexed, item_of
from trainkit.errors import TrainkitError, one_line

_APPLY = "key", "dtype", "shape", "fill"


def with_fields(dataset: Any, fields: Fields, key: str, optional: tuple[str, ...]) -> Any:
    for name, config in fields.items():
        for option in dataclasses.fields(config):
            if option.name not in _APPLY and getattr(config, option.name) != option.default:
                raise TrainkitError(
                    f"data.fields.{name}.{option.name} works on files that trainkit reads, and {key} is a Dataset. "
                    "Do that in the Dataset and remove it, or remove all fields with ~data.fields."
                )
    if not fields:
        return dataset
    return (_Indexed if is_indexed(dataset) else _Streamed)(dataset, fields, optional)


class _Selected:
    def __init__(self, dataset: Any, fields: Fields, optional: tuple[str, ...]) -> None:
        self.dataset, self._fields, self._optional = dataset, fields, optional

    def select(self, sample: Any) -> dict[str, Any]:
        selected = {}
        for name, config in self._fields.items():
            keys = config.keys(name)
            is_absent = isinstance(sample, Mapping) and keys[0] not in sample
            if is_absent and name in sample:  # as when a recipe's keys are those of its own files
                selected[name] = _converted([sample[name]], name, dataclasses.replace(config, key=None))
            elif not (is_absent and name in self._optional):
                selected[name] = _converted([item_of(sample, key, f"data.fields.{name}") for key in keys], name, config)
        return selected


class _Indexed(_Selected, Dataset[Any]):
    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.select(self.dataset[index])


class _Streamed(_Selected, IterableDataset[Any]):
    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.select, self.dataset)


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
