"""State as JSON and named tensors. Decoding makes only data: it never imports or calls anything."""

import collections
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit import redaction
from trainkit.checkpoint.tensorfile import check_storable
from trainkit.errors import TrainkitError


class Reference(str):
    """The name of a tensor that is stored elsewhere in the checkpoint."""


def encode(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """What JSON lacks becomes a mapping with one key that starts with `$`. Tensors are added to `tensors`."""
    if isinstance(value, Reference):
        return {"$tensor": str(value)}
    if isinstance(value, Tensor) and value.layout != torch.strided:
        listed = value.detach().cpu().to_sparse_coo().coalesce()
        parts = {"indices": listed.indices(), "values": listed.values(), "shape": list(value.shape)}
        return {"$coo": encode(parts, name, tensors)}
    if isinstance(value, Tensor | np.ndarray):
        tensors[name] = value if isinstance(value, Tensor) else torch.from_numpy(value.copy())
        check_storable(name, tensors[name].dtype)
        return {"$array" if isinstance(value, np.ndarray) else "$tensor": name}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if isinstance(value, str):
        return redaction.hidden(value)
    if isinstance(value, int | float | None):
        return value
    if isinstance(value, list | tuple):
        items = [each if type(each) is int else encode(each, f"{name}/{i}", tensors) for i, each in enumerate(value)]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, Mapping):
        pairs = [(key, encode(item, f"{name}/{key}", tensors)) for key, item in value.items()]
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return dict(pairs)
        tag = "$counter" if isinstance(value, collections.Counter) else "$items"
        return {tag: [[encode(key, name, tensors), item] for key, item in pairs]}
    raise TrainkitError(
        f"{name} is a {type(value).__name__}, which a checkpoint cannot hold. "
        "Let its state_dict return only tensors, numbers, text, lists and dicts."
    )


def decode(value: Any, read: Callable[[str], Tensor]) -> Any:
    if isinstance(value, list):
        return [decode(each, read) for each in value]
    match value:
        case {"$tensor": name}:
            return read(name)
        case {"$sparse": name}:
            return read(name).to_sparse(1)
        case {"$coo": parts}:
            return torch.sparse_coo_tensor(*decode(parts, read).values(), is_coalesced=True, check_invariants=True)
        case {"$array": name}:
            return read(name).numpy()
        case {"$float": text}:
            return float(text)
        case {"$tuple": items}:
            return tuple(decode(items, read))
        case {"$items": pairs}:
            return dict(decode(pairs, read))
        case {"$counter": pairs}:
            return collections.Counter(dict(decode(pairs, read)))
        case str():
            return redaction.revealed(value)
        case dict():
            return {key: decode(item, read) for key, item in value.items()}
    return value
