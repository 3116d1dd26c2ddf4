"""Telling which attributes of a module or a callback have changed, without a copy of them."""

import collections
import functools
import inspect
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from trainkit.internals import pytorch
from trainkit.lightning import hooks
from trainkit.lightning.trainer import TrainerProxy

Key = tuple[str, str]  # a holder's name, and an attribute's
SCALARS = bool, int, float, str, type(None)
_DEPTH = 5  # of containers and objects within an attribute
_LONGEST = 1000  # of a longer container only the length is compared, and of an array only its start
_OPAQUE = *SCALARS, type, nn.Module, types.ModuleType, functools.partial, TrainerProxy


class Marks:
    def __init__(self, holders: Mapping[str, Any]) -> None:
        self._holders = holders
        self._before = dict(self._now())

    def _now(self) -> Iterator[tuple[Key, list[Any]]]:
        for path, holder in self._holders.items():
            own = {name: each for name, each in vars(holder).items() if name not in pytorch.MODULE_BOOKKEEPING}
            buffers = dict(holder.named_buffers(recurse=False)) if isinstance(holder, nn.Module) else {}
            for name, value in (own | buffers).items():
                yield (path, name), [mark for each in within(value) for mark in _marks(each)]

    def changed(self) -> list[Key]:
        return [key for key, now in self._now() if not _are_same(self._before.get(key, []), now)]


def within(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """A value, and what it holds as a container or an object."""
    yield value
    if not depth or isinstance(value, (Tensor, *_OPAQUE)) or inspect.isroutine(value):
        return
    held = value if _is_container(value) else getattr(value, "__dict__", ())
    for item in () if len(held) > _LONGEST else list(held.values() if isinstance(held, Mapping) else held):
        yield from within(item, depth - 1)


def _is_container(value: Any) -> bool:
    return isinstance(value, dict | list | tuple | set | collections.deque)


def _marks(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return value, pytorch.version(value)
    if isinstance(value, np.ndarray):
        return value, zlib.crc32(value.flat[:_LONGEST].tobytes())
    return (len(value) if _is_container(value) else value,)


def _are_same(before: list[Any], now: list[Any]) -> bool:
    return len(before) == len(now) and all(
        old is new or (type(old) is type(new) and isinstance(old, SCALARS) and old == new)
        for old, new in zip(before, now, strict=True)
    )


def own_callbacks(trainer: TrainerProxy) -> dict[str, Any]:
    """Those that the user wrote, by names that stay the same in a resumed run."""
    found: dict[str, Any] = {}
    for callback in filter(hooks.is_users, trainer.callbacks):
        earlier = sum(each.state_key == callback.state_key for each in found.values())
        found[f"{callback.state_key}/{earlier}"] = callback
    return found
