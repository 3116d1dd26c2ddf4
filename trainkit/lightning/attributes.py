"""What a module and its callbacks keep in plain attributes, such as a list of their steps' outputs."""

import collections
import types
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit.base.nested import leaves
from trainkit.internals import pytorch, torchmetrics
from trainkit.lightning import hooks
from trainkit.lightning.callbacks import overrides
from trainkit.lightning.trainer import TrainerProxy

_DEPTH = 5  # of containers and objects within an attribute
_LONGEST = 1000  # of a longer container, only the length is compared
_LARGEST = 64 << 20  # bytes; an attribute with more is data, not state
_NUMBERS = bool, int, float, str, type(None)
_COUNTING = collections.defaultdict, collections.Counter


class Marks:
    """Tells which attributes of some objects have changed, without a copy of them."""

    def __init__(self, holders: Mapping[str, Any]) -> None:
        self._holders = holders
        self._before = dict(self._now())

    def _now(self) -> Iterator[tuple[tuple[str, str], list[Any]]]:
        for path, holder in self._holders.items():
            own = {name: each for name, each in vars(holder).items() if name not in pytorch.MODULE_BOOKKEEPING}
            buffers = dict(holder.named_buffers(recurse=False)) if isinstance(holder, torch.nn.Module) else {}
            for name, value in (own | buffers).items():
                yield (path, name), list(_marks(value, _DEPTH))

    def changed(self) -> list[tuple[str, str]]:
        """Pairs of a holder's path and an attribute's name."""
        return [key for key, now in self._now() if not _are_same(self._before.get(key, []), now)]


def _marks(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, Tensor):
        yield from (value, pytorch.version(value))
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject and value.nbytes <= _LARGEST:
        yield zlib.crc32(value.tobytes())
    elif not depth or callable(value) or isinstance(value, (*_NUMBERS, types.ModuleType, TrainerProxy)):
        yield value
    elif isinstance(value, dict | list | tuple | set | collections.deque):
        yield len(value)
        for item in () if len(value) > _LONGEST else list(value.values() if isinstance(value, dict) else value):
            yield from _marks(item, depth - 1)
    else:
        yield value
        yield from _marks(getattr(value, "__dict__", None), depth - 1)


def _are_same(before: list[Any], now: list[Any]) -> bool:
    return len(before) == len(now) and all(
        old is new or (type(old) is type(new) and isinstance(old, _NUMBERS) and old == new)
        for old, new in zip(before, now, strict=True)
    )


def _own_callbacks(trainer: TrainerProxy) -> dict[str, Any]:
    """Those that the user wrote, by names that stay the same in a resumed run."""
    found: dict[str, Any] = {}
    for callback in filter(hooks.is_users, trainer.callbacks):
        found[f"{callback.state_key}/{sum(each.state_key == callback.state_key for each in found.values())}"] = callback
    return found


def marks_of_all(trainer: TrainerProxy) -> Marks:
    """Of every module and callback. Metrics have their own way of being put together."""
    metrics = torchmetrics.parts_in(trainer.model)
    modules = {path: each for path, each in trainer.model.named_modules() if each not in metrics}
    return Marks(modules | _own_callbacks(trainer))


class Attributes:
    """The plain data that has changed since training began, and the modules' modes. A checkpoint holds both."""

    def __init__(self, trainer: TrainerProxy) -> None:
        self._model = trainer.model
        self._holders = {path: each for path, each in self._model.named_modules() if hooks.is_module(each)}
        callbacks = _own_callbacks(trainer)
        self._holders |= {key: each for key, each in callbacks.items() if not overrides(each, "state_dict")}
        self.restore({})

    def state(self, copied: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        keys = dict.fromkeys([*self._restored, *self._marks.changed()])
        found = {key: vars(self._holders[key[0]]).get(key[1], self) for key in keys}
        return {
            "values": {key: _copy(each, copied) for key, each in found.items() if _is_kept(each)},
            "modes": {
                path: each.training
                for path, each in self._model.named_modules()
                if each.training != self._modes.get(path)
            },
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Take back a result of `state`. All else counts as unchanged from now on."""
        values = {key: each for key, each in state.get("values", {}).items() if key[0] in self._holders}
        for (path, name), value in values.items():
            _put(vars(self._holders[path]), name, value)
        modules, modes = dict(self._model.named_modules()), state.get("modes", {})
        for path in modes.keys() & modules.keys():
            modules[path].training = modes[path]
        self._restored, self._marks = list(values), Marks(self._holders)
        self._modes = {path: each.training for path, each in modules.items() if path not in modes}


def _is_kept(value: Any) -> bool:
    if not _is_plain(dict(value) if type(value) in _COUNTING else value, _DEPTH):
        return False
    return sum(getattr(each, "nbytes", 8) for each in leaves(value)) <= _LARGEST


def _is_plain(value: Any, depth: int) -> bool:
    if type(value) is dict:
        value = [*value, *value.values()]
    if type(value) in (list, tuple):
        return depth > 0 and all(_is_plain(each, depth - 1) for each in value)
    if type(value) is Tensor:
        return value.layout == torch.strided and not value.is_complex()
    return value.dtype.kind in "bif" if isinstance(value, np.ndarray | np.generic) else type(value) in _NUMBERS


def _copy(value: Any, copied: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, dict):
        return {key: _copy(each, copied) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_copy(each, copied) for each in value)
    if isinstance(value, Tensor):
        return copied(value.detach())
    return value.copy() if isinstance(value, np.ndarray) else value


def _put(attributes: dict[str, Any], name: str, value: Any) -> None:
    """A container is filled where it is, since it may be of a subclass, or shared with another object."""
    held = attributes.get(name)
    if isinstance(held, dict) and isinstance(value, dict):
        held.clear()
        held.update(value)
    elif isinstance(held, list) and isinstance(value, list):
        held[:] = value
    else:
        attributes[name] = value
