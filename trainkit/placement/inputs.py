"""Wrappers that bring a module's inputs to its device. Outputs stay where they were made.

The inputs of a single-device module are moved once, and it then runs at full speed. The code of the modules above
it runs under the router, which moves the arguments of single operators.
"""

import enum
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from trainkit.base import wrappers
from trainkit.base.devices import CPU
from trainkit.base.nested import is_record, map_tensors, put, retuple, slots
from trainkit.base.wrappers import Call, Level, Wrapper
from trainkit.config.paths import lineage, parent
from trainkit.placement import replay
from trainkit.placement.move import move
from trainkit.placement.router import Frame, router, see_torchscript
from trainkit.plan.inventory import Inventory, take_inventory
from trainkit.plan.plan import Plan

_INERT = (str, bytes, int, float, slice, range, enum.Enum, torch.dtype, torch.device, type(None))


def route(inventory: Inventory, plan: Plan) -> None:
    """Replace any earlier routing with what this plan needs. A model all on the CPU needs none."""
    unroute(inventory.model)
    if plan.devices != [CPU]:
        layout = {path: module.compute for path, module in plan.modules.items()}
        _route(inventory, layout, {path for path, module in plan.modules.items() if module.named})


def unroute(model: nn.Module) -> None:
    for module in model.modules():
        wrappers.unwrap(module, Level.ROUTING)


def _route(inventory: Inventory, layout: Mapping[str, torch.device], named: set[str]) -> None:
    see_torchscript()
    replay.see_checkpoints()
    below: dict[str, set[torch.device]] = {path: set() for path in layout}
    for path in inventory.holders | named:  # any other module follows its input
        for ancestor in lineage(path):
            below[ancestor].add(layout[path])
    devices = tuple(dict.fromkeys(layout.values()))
    single, wrapped, tied = set(), set(), inventory.replicas(layout)
    for path, module in inventory.modules.items():
        if path and parent(path) in single:
            single.add(path)
            # These need a frame of their own: one for its replicas, and the other to keep the router on for it alone.
            if path not in tied and not (isinstance(module, nn.RNNBase) and layout[path] != CPU):
                continue
        if below[path] and wrappers.has_forward(module):
            # A module that was given an accelerator computes there, even if all its weights are on the host.
            if len(below[path]) == 1 and (below[path] != {CPU} or layout[path] == CPU):
                single.add(path)
            if module not in wrapped:
                wrapped.add(module)
                frame = Frame.across(layout[path], devices)
                if path in single:
                    frame = Frame.on(next(iter(below[path])), module if path in tied else None)
                wrappers.wrap(module, _MoveInputs(frame, _MoveWatch(module)))


class _MoveWatch:
    """Notices that a module's owner has moved it since it was routed, as with `model.cpu()`."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.homes = [(module, home) for module in model.modules() if (home := _home(module))]

    def has_moved(self) -> bool:
        return any(_home(module) != home for module, home in self.homes)

    def route_anew(self) -> None:
        """Route for where its tensors are now. On one device, it is an ordinary model again."""
        unroute(self.model)
        inventory = take_inventory(self.model)
        homes = {path: home for path, module in inventory.modules.items() if (home := _home(module))}
        first = next(iter(homes.values()), CPU)
        layout = {path: next((homes[up] for up in lineage(path) if up in homes), first) for path in inventory.modules}
        for path, own in inventory.tensors.items():  # `to` leaves plain attributes behind
            move([tensor for tensor in own if not isinstance(tensor, nn.Parameter)], layout[path])
        if len(set(layout.values())) > 1:
            _route(inventory, layout, set())


def _home(module: nn.Module) -> torch.device | None:
    """The device of the module's own tensors, if it has any."""
    own = itertools.chain(module.parameters(recurse=False), module.buffers(recurse=False))
    return next((tensor.device for tensor in own), None)


@dataclass(eq=False)
class _MoveInputs(Wrapper):
    """Moves a single-device module's inputs to it.

    Its operators are checked for mixed devices on the first call, and if none mixed, later calls skip the check.
    """

    level = Level.ROUTING
    frame: Frame
    watch: _MoveWatch
    mixes_devices: dict[bool, bool] = field(default_factory=dict)  # by training mode

    def belongs_in_copies(self) -> bool:
        """A module on the host needs no wrapper in a copy, since the router of a module above it serves it."""
        homes = {_home(module) for module, _ in self.watch.homes}
        return len(homes) > 1 or (homes != {CPU} and not self.watch.has_moved())

    def __call__(self, call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        routing, frame, inputs = router(), self.frame.again(), _MovedInputs()
        if not routing.frames and self.watch.has_moved():
            self.watch.route_anew()
            return module(*args, **kwargs)
        with routing.running(frame, checked=False):
            if frame.is_single:
                routing.latest = frame.device
                args, kwargs = inputs.move((args, kwargs), lambda tensor: routing.copies.on(tensor, frame.device))
            # An object that we cannot look into, such as a cache, has its tensors moved when they are used.
            routing.check(not frame.is_single or inputs.has_opaque or self.mixes_devices.get(module.training, True))
            try:
                output = call(*args, **kwargs)
            finally:
                routing.check(False)
                inputs.restore()
            self.mixes_devices[module.training] = self.mixes_devices.get(module.training, False) or frame.mixed
            originals = routing.copies.write_back()
            return map_tensors(lambda tensor: originals.get(id(tensor), tensor), output) if originals else output


class _MovedInputs:
    """Moved tensors are swapped into the caller's own containers, so that the module's changes to those are seen."""

    def __init__(self) -> None:
        self.has_opaque = False
        self._containers: dict[int, Any] = {}
        self._originals: dict[int, tuple[Any, Any]] = {}  # by the id of the stand-in: it, and its original

    def move(self, value: Any, send: Callable[[Tensor], Tensor]) -> Any:
        if isinstance(value, Tensor):
            return send(value)
        if isinstance(value, PackedSequence):  # its batch sizes stay on the host
            data, sizes, *indices = value
            return PackedSequence(send(data), sizes, *self.move(tuple(indices), send))
        if not isinstance(value, list | tuple | dict) and not is_record(value):
            self.has_opaque |= not isinstance(value, _INERT)
            return value
        before = slots(value)
        after = [self.move(item, send) for _, item in before]
        swaps = [(key, old, new) for (key, old), new in zip(before, after, strict=True) if new is not old]
        if isinstance(value, tuple):
            return retuple(value, after) if swaps else value
        for key, old, new in swaps:
            put(value, key, new)
            self._containers[id(value)], self._originals[id(new)] = value, (new, old)
        return value

    def restore(self) -> None:
        for container in self._containers.values():
            for key, item in slots(container):
                if id(item) in self._originals:
                    put(container, key, self._originals[id(item)][1])
