"""Tensors inside dicts, lists, tuples and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from trainkit.internals import pytorch


def is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def slots(value: Any) -> list[tuple[Any, Any]]:
    """The (key, item) pairs of a container, and none for anything else."""
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if isinstance(value, Mapping):
        return list(value.items())
    if is_record(value):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return []


def put(container: Any, key: Any, item: Any) -> None:
    if isinstance(container, list | MutableMapping):
        container[key] = item
    else:
        object.__setattr__(container, key, item)  # a frozen dataclass too


def retuple(like: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    return like._make(items) if hasattr(like, "_make") else type(like)(items)


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | Mapping) or is_record(value):
        for _, item in slots(value):
            yield from leaves(item)
    else:
        yield value


def tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """A structure like `value`, which is itself left as it is."""
    if isinstance(value, Tensor):
        return function(value)
    before = slots(value)
    after = [map_tensors(function, item) for _, item in before]
    if all(new is old for new, (_, old) in zip(after, before, strict=True)):
        return value
    if isinstance(value, tuple):
        return retuple(value, after)
    result = copy.copy(value)
    for (key, _), item in zip(before, after, strict=True):
        put(result, key, item)
    return result


def sample(tensor: Tensor) -> Tensor:
    """A few thousand of its numbers, evenly spaced."""
    return tensor.detach().flatten()[:: max(1, tensor.numel() // 4096)]


def nbytes(tensor: Tensor) -> int:
    """For a sparse tensor, its values and about an index for each of their dimensions."""
    if tensor.layout == torch.strided:
        return tensor.numel() * tensor.element_size()
    values = pytorch.stored_values(tensor)
    return nbytes(values) + 8 * len(values) * tensor.sparse_dim()
