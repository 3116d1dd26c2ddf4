"""What a module and its callbacks add up from step to step in plain attributes, such as a list of their losses.

Checkpoints hold these, so that the end of a resumed epoch has all of it. An attribute that changes only now and then is
left out: it may say that something has been set up, which a new process has yet to do.
"""

import collections
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit.base.nested import leaves, tensors
from trainkit.internals import pytorch
from trainkit.lightning import hooks
from trainkit.lightning.callbacks import overrides
from trainkit.lightning.marks import SCALARS, Key, Marks, own_callbacks
from trainkit.lightning.trainer import TrainerProxy

_WATCHED = 3  # steps. A tally changes in each of them.
_LARGEST, _MOST = 64 << 20, 100_000  # bytes and items of one holder
_DEFAULTS: dict[str, Any] = {"list": list, "int": int, "float": float}


class _NotPlain(Exception):
    pass


class Tallies:
    def __init__(self, trainer: TrainerProxy) -> None:
        self._model, self._steps = trainer.model, 0
        self._holders = {path: each for path, each in self._model.named_modules() if hooks.is_module(each)}
        self._holders |= {key: own for key, own in own_callbacks(trainer).items() if not overrides(own, "state_dict")}
        self._changing: set[Key] = set()
        self._restored: set[Key] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Around each training step, with its hooks."""
        marks = Marks(self._holders) if self._steps < _WATCHED else None
        yield
        if marks:
            changed = set(marks.changed())
            self._changing, self._steps = changed & self._changing if self._steps else changed, self._steps + 1

    def state(self) -> dict[str, dict[str, Any]]:
        """By holder. Each has all of its tallies or none, since one may be divided by another."""
        held: dict[str, dict[str, Any]] = {}
        keys = sorted(self._changing | self._restored)
        # A tensor in one of these is the model's own under another name, which a copy would not be.
        weights = _storages([*self._model.parameters(), *self._model.buffers()]) if keys else set()
        for path, name in keys:
            value = vars(self._holders[path]).get(name, self)
            is_sure = self._steps > 1 or (path, name) in self._restored or isinstance(value, list)
            if value is not self and is_sure and weights.isdisjoint(_storages(tensors(value))):
                held.setdefault(path, {})[name] = value
        state = {}
        for path, values in held.items():
            items = list(leaves(values))
            if len(items) <= _MOST and sum(getattr(each, "nbytes", 8) for each in items) <= _LARGEST:
                with contextlib.suppress(_NotPlain):
                    state[path] = {name: _packed(each) for name, each in values.items()}
        return state

    def restore(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        for path in state.keys() & self._holders.keys():
            for name, packed in state[path].items():
                attributes, value = vars(self._holders[path]), _unpacked(packed, self._model.device)
                if type(value) is list and type(attributes.get(name)) is list:  # another object may hold it too
                    attributes[name][:] = value
                else:
                    attributes[name] = value
                self._restored.add((path, name))


def _storages(given: list[Tensor]) -> set[int]:
    plain = (each for each in given if type(each) in (Tensor, torch.nn.Parameter) and each.layout == torch.strided)
    return {pytorch.storage_key(each) for each in plain if each.numel()}


def _packed(value: Any) -> tuple[str, Any]:
    """A copy on the host, with its kind."""
    kind = type(value)
    if kind in SCALARS:
        return "scalar", value
    if kind is Tensor and value.requires_grad and value.is_leaf:  # a copy would not
        raise _NotPlain
    if kind is Tensor and value.layout == torch.strided and not value.is_complex():
        return "host" if value.is_cpu else "card", value.detach().to("cpu", copy=True)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf" and value.dtype.isnative:
        return "array" if isinstance(value, np.ndarray) else "number", np.array(value)
    if kind is list and _can_be_stacked(value):
        return "stack", _packed(torch.stack([each.detach() for each in value]))
    if kind in (list, tuple):
        return kind.__name__, list(map(_packed, value))
    if kind in (dict, collections.Counter):
        return kind.__name__, [_packed(pair) for pair in value.items()]
    if kind is collections.defaultdict and value.default_factory in _DEFAULTS.values():
        return f"defaultdict of {value.default_factory.__name__}", [_packed(pair) for pair in value.items()]
    raise _NotPlain


def _can_be_stacked(items: list[Any]) -> bool:
    are_dense = all(type(each) is Tensor and each.layout == torch.strided for each in items)
    return are_dense and len({(each.shape, each.dtype, each.device) for each in items}) == 1


def _unpacked(packed: tuple[str, Any], card: torch.device) -> Any:
    kind, value = packed
    if kind in ("scalar", "host", "array"):
        return value
    if kind in ("card", "number"):
        return value.to(card) if kind == "card" else value[()]
    if kind == "stack":
        return [each.clone() for each in _unpacked(value, card)]
    items = [_unpacked(each, card) for each in value]
    if kind in ("list", "tuple"):
        return items if kind == "list" else tuple(items)
    if kind in ("dict", "Counter"):
        return dict(items) if kind == "dict" else collections.Counter(dict(items))
    return collections.defaultdict(_DEFAULTS[kind.rpartition(" ")[2]], items)
