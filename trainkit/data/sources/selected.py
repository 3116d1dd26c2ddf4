"""`data.fields` and `predict.keep`, applied to the samples of a Dataset."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trainkit.config.data_schema import FieldConfig
from trainkit.config.kinds import Key
from trainkit.data.sources.source import Reading
from trainkit.errors import TrainkitError, one_line, suggest

_FIELD_OPTIONS = "key", "dtype", "shape", "fill"  # those that apply to a Dataset's samples


def refuse_settings_for_files(reading: Reading) -> None:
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


def selected_fields(sample: Any, reading: Reading) -> dict[str, Any]:
    selected = {}
    for name, config in reading.config.fields.items():
        keys = config.keys(name)
        is_absent = isinstance(sample, Mapping) and keys[0] not in sample
        if is_absent and name in sample:  # as when a recipe's keys are those of its own files
            selected[name] = _converted([sample[name]], name, dataclasses.replace(config, key=None))
        elif not (is_absent and name in reading.purpose.optional):
            selected[name] = _converted([item_of(sample, key, f"data.fields.{name}") for key in keys], name, config)
    return selected


def kept_columns(samples: Iterable[Any], reading: Reading) -> dict[str, Any] | None:
    """The columns of predict.keep, as Arrow arrays."""
    if not (keys := reading.purpose.kept):
        return None
    import pyarrow as pa

    rows = [{name: item_of(sample, key, "predict.keep") for name, key in keys.items()} for sample in samples]
    return {name: pa.array([_as_python(row[name]) for row in rows]) for name in keys}


def _as_python(item: Any) -> Any:
    return item.tolist() if isinstance(item, torch.Tensor | np.ndarray | np.generic) else item


def item_of(sample: Any, key: Key, setting: str) -> Any:
    try:
        return sample[key]
    except (KeyError, IndexError, TypeError):
        known = sample if isinstance(sample, Mapping) else range(len(sample) if isinstance(sample, Sequence) else 0)
        raise TrainkitError(f"{setting}: the Dataset's samples have no {key}. {suggest(key, known, 'keys')}") from None


def _converted(items: list[Any], name: str, config: FieldConfig) -> Any:
    if config.dtype == "str":
        return str(items[0])
    if config == FieldConfig(config.key) and not isinstance(config.key, list):
        return items[0]
    try:
        given = [torch.as_tensor(each, dtype=torch.float64 if type(each) is float else None) for each in items]
        values = torch.stack(given) if isinstance(config.key, list) else given[0]
        if config.fill is not None:
            values = values.masked_fill(values.isnan(), float(config.fill))
        dtype = config.dtype or ("float32" if values.dtype == torch.float64 else None)
        cast = values.to(getattr(torch, dtype)) if dtype else values
        if not cast.is_floating_point() and not torch.equal(cast.to(values.dtype), values):
            raise ValueError(f"its values do not fit {dtype}")
        return cast if config.shape is None else cast.reshape(config.shape)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TrainkitError(
            f"data.fields.{name} cannot be made from the Dataset's sample ({one_line(error)}). Correct or remove it."
        ) from None
