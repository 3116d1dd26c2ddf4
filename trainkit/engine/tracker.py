"""Noticing that a callback or hook has frozen, unfrozen or added parameters, and repeating that after a resume."""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from trainkit.base.devices import CPU
from trainkit.base.shards import own_rows
from trainkit.config.paths import lineage, parent
from trainkit.engine.dense import DenseOptimizer
from trainkit.engine.groups import Parameters
from trainkit.internals import pytorch
from trainkit.placement.move import move
from trainkit.tasks.task import Task

_REQUIRES_GRAD = operator.attrgetter("requires_grad")


def named_parameters(task: Task) -> Parameters:
    """The model's parameters and the loss's, each once. Of a sharded one, this process's rows."""
    return {name: own_rows(each) for name, each in _as_held(task).items()}


def _as_held(task: Task) -> Parameters:
    names = {each: name for name, each in task.model.named_parameters()}
    if isinstance(task.loss, nn.Module):
        names |= {each: name for name, each in task.loss.named_parameters("task.loss") if each not in names}
    return {name: each for each, name in names.items()}


class ParameterTracker:
    def __init__(
        self,
        task: Task,
        dense: Sequence[DenseOptimizer],
        devices: Mapping[str, torch.device],
        load_weights: Callable[[list[str]], None],
    ) -> None:
        """`devices` says where each module computes. `load_weights` fills these paths from the resumed checkpoint."""
        self._task, self._dense, self._devices, self._load_weights = task, dense, devices, load_weights
        self.added: list[str] = []  # the paths of modules and parameters that the model was not built with
        self._toggled: dict[str, bool] = {}  # `requires_grad` of each parameter for which it has ever changed
        self._remember()

    def _remember(self) -> None:
        self.parameters, self._modules = named_parameters(self._task), set(self._task.model.modules())
        self._held = _as_held(self._task)
        self._listed = list(self._held.values())
        for each in self._listed:
            own_rows(each).requires_grad = each.requires_grad
        self._slots = [slots for module in self._modules for slots in pytorch.child_slots(module)]
        self._trained = {each: each.requires_grad for each in self.parameters.values()}
        self._signature = self._sign()

    def _sign(self) -> list[Any]:
        """Every step asks for this, so all loops over the model run in C."""
        return [
            *map(id, itertools.chain.from_iterable(map(dict.values, self._slots))),
            *map(_REQUIRES_GRAD, self._listed),
            *[len(group["params"]) for each in self._dense for group in each.optimizer.param_groups],
        ]

    def has_changed(self) -> bool:
        return self._sign() != self._signature

    def take_changes(self) -> tuple[list[nn.Parameter], Parameters]:
        """Place what is new beside its parent. Returns the new parameters, and those that are no longer frozen."""
        new_modules = {path: each for path, each in self._task.model.named_modules() if each not in self._modules}
        before = self._trained
        self._remember()
        new = {name: each for name, each in self.parameters.items() if each not in before}
        for path in (*new_modules, *new):
            if parent(path) not in new_modules and path not in self.added:
                self.added.append(path)
            held = [new[path]] if path in new else new_modules[path].buffers(recurse=False)
            move(held, next((self._devices[each] for each in lineage(path) if each in self._devices), CPU))
        toggled = {name: each for name, each in self.parameters.items() if each.requires_grad != before.get(each, True)}
        self._toggled |= {name: each.requires_grad for name, each in toggled.items()}
        return list(new.values()), {name: each for name, each in toggled.items() if each.requires_grad}

    def state_dict(self) -> dict[str, Any]:
        return {"added": list(self.added), "requires_grad": dict(self._toggled)}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Call this once the callbacks have made the added modules again."""
        self.added, self._toggled = list(dict.fromkeys([*saved["added"], *self.added])), dict(saved["requires_grad"])
        if saved["added"]:
            self._load_weights(saved["added"])
        for name in self._toggled.keys() & self.parameters.keys():
            self._held[name].requires_grad_(self._toggled[name])
        self._remember()
