"""Hooks that bring a module's inputs to its device. Outputs stay where they were made.

A subtree on one device is sealed: its inputs are moved once, at its door, and it then runs at full speed. The
code above such subtrees runs under the router, which mends single operators.
"""

import enum
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from trainkit.base.devices import CPU
from trainkit.base.nested import is_record, map_tensors, put, retuple, slots
from trainkit.config.paths import lineage, parent
from trainkit.placement.router import Frame, router, see_torchscript
from trainkit.plan.inventory import Inventory
from trainkit.plan.plan import Plan

_INERT = (str, bytes, int, float, slice, range, enum.Enum, torch.dtype, torch.device, type(None))
_local = threading.local()


def route(inventory: Inventory, plan: Plan) -> None:
    """Replace any earlier doors with the ones that this plan needs. A model all on the CPU needs none."""
    for module in inventory.modules.values():
        _remove_doors(module)
    if plan.devices == [CPU]:
        return
    see_torchscript()
    below: dict[str, set[torch.device]] = {path: set() for path in plan.modules}
    for path, module_plan in plan.modules.items():
        for tensor in inventory.tensors[path]:
            if not isinstance(tensor, nn.Parameter):
                tensor._is_placed = True  # type: ignore[attr-defined]
        if path in inventory.holders or module_plan.named:  # any other module follows its input
            for ancestor in lineage(path):
                below[ancestor].add(module_plan.device)

    sealed, fitted = set(), set()
    for path, module in inventory.modules.items():
        if path and parent(path) in sealed:
            sealed.add(path)
        elif below[path] and _has_forward(module):
            # A module that was given an accelerator computes there, even if all its weights are on the host.
            is_sealed = len(below[path]) == 1 and (below[path] != {CPU} or plan.modules[path].device == CPU)
            if is_sealed:
                sealed.add(path)
            if id(module) not in fitted:
                fitted.add(id(module))
                door = Door(next(iter(below[path])) if is_sealed else plan.modules[path].device, is_sealed)
                # Unbound, because scripted modules refuse these methods but run the hooks.
                nn.Module.register_forward_pre_hook(module, door.enter, with_kwargs=True, prepend=True)
                nn.Module.register_forward_hook(module, door.leave, always_call=True)


def _has_forward(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) or type(module).forward is not nn.Module.forward


def _remove_doors(module: nn.Module) -> None:
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if isinstance(getattr(hook, "__self__", None), Door)]:
            del hooks[key]


@dataclass
class _Visit:
    door: "Door"
    frame: Frame
    lent: list[tuple[Any, Any, Any, Any]] = field(default_factory=list)  # container, key, original, stand-in
    opaque: bool = False


@dataclass
class Door:
    """A sealed module is watched on its first call, and from then on only if it needed mending."""

    device: torch.device
    sealed: bool
    needs_mending: dict[bool, bool] = field(default_factory=dict)  # by training mode

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        visit = _Visit(self, Frame(self.device, self.sealed, watched=False))
        vars(_local).setdefault("visits", []).append(visit)
        router().enter(visit.frame)
        if self.sealed:
            router().latest = self.device
            args, kwargs = _lend((args, dict(kwargs)), lambda each: router().copies.on(each, self.device), visit)
        # An object that we cannot look into, such as a cache, has its tensors moved when they are used.
        visit.frame.watched = not self.sealed or visit.opaque or self.needs_mending.get(module.training, True)
        router().refresh()
        return args, kwargs

    def leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        visits = vars(_local).get("visits", [])
        while visits and visits[-1].door is not self:
            visits.pop()
        if not visits:
            return None
        visit = visits.pop()
        try:
            visit.frame.watched = False
            router().refresh()
            self.needs_mending[module.training] = self.needs_mending.get(module.training, False) or visit.frame.mended
            _take_back(visit)
            originals = router().copies.write_back()
            return map_tensors(lambda each: originals.get(id(each), each), output) if originals else None
        finally:
            router().leave(visit.frame)


def _lend(value: Any, move: Callable[[Tensor], Tensor], visit: _Visit) -> Any:
    """Swap moved tensors into the caller's own containers, so that the module's changes to them are seen."""
    if isinstance(value, Tensor):
        return move(value)
    if isinstance(value, PackedSequence):  # its batch sizes stay on the host
        data, sizes, *indices = value
        return PackedSequence(move(data), sizes, *_lend(tuple(indices), move, visit))
    if not isinstance(value, list | tuple | dict) and not is_record(value):
        visit.opaque |= not isinstance(value, _INERT)
        return value
    before = slots(value)
    after = [_lend(item, move, visit) for _, item in before]
    swaps = [(key, old, new) for (key, old), new in zip(before, after, strict=True) if new is not old]
    if isinstance(value, tuple):
        return retuple(value, after) if swaps else value
    for key, old, new in swaps:
        put(value, key, new)
        visit.lent.append((value, key, old, new))
    return value


def _take_back(visit: _Visit) -> None:
    containers = {id(container): container for container, *_ in visit.lent}
    originals = {id(new): old for *_, old, new in visit.lent}
    for container in containers.values():
        for key, item in slots(container):
            if id(item) in originals:
                put(container, key, originals[id(item)])
