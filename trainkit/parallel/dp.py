"""DataParallel around single modules, which keep their place in the model."""

import contextlib
import functools
import logging
import math
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import gather, parallel_apply, replicate
from torch.nn.parallel.scatter_gather import scatter_kwargs

from trainkit.base import randomness, wrappers
from trainkit.base.nested import is_record, leaves, slots, tensors
from trainkit.base.snapshot import Snapshot
from trainkit.base.wrappers import Call, Level, Wrapper
from trainkit.config.paths import label
from trainkit.errors import TrainkitError
from trainkit.internals import pytorch
from trainkit.placement.router import Frame, router

log = logging.getLogger(__name__)
_BATCH_NORM = "a batch norm in it must see the whole batch"
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class DataParallel(Wrapper):
    """The steps of `torch.nn.DataParallel`. The module's own hooks run once, around all replicas.

    A probe has seen that the module can be split. A call that turns out otherwise runs whole on the module's device.
    """

    level = Level.DATA_PARALLEL

    def __init__(self, path: str, devices: Sequence[torch.device]) -> None:
        self.path, self.devices = path, devices
        self._has_warned = False

    def __call__(self, call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        rows = _BATCH_NORM if _uses_batch_statistics(module) else rows_of((args, kwargs))
        if isinstance(rows, str):
            return self._run_whole(call, (args, kwargs), rows)
        if rows < 2:
            return call(*args, **kwargs)
        rows_each = math.ceil(rows / len(self.devices))
        devices = self.devices[: math.ceil(rows / rows_each)]
        with router().paused():
            before = Snapshot(module, dense_buffers(module), [*args, *kwargs.values()])
            replicas = _replicas(module, devices)
            keep_alive, watch = _KeepAlive(replicas), _StateWatch(replicas)
            outputs = _run_replicas(replicas, devices, (args, kwargs))
            if name := watch.changed_parameter():
                raise TrainkitError(
                    f"parallel.mode=dp: the forward of {label(self.path)} has changed its parameter {name}, which "
                    "replicas cannot share. Name other modules in parallel.modules."
                )
            changes = before.changes() + watch.lost_changes()
            output = None if changes else gather(outputs, devices[0].index)
        if changes:
            before.restore()
            return self._run_whole(call, (args, kwargs), f"its forward writes {changes[0]}")
        for tensor in tensors(output):
            if tensor.grad_fn:
                tensor.grad_fn.metadata["replicas"] = keep_alive  # type: ignore[index]
        return output

    def _run_whole(self, call: Call, arguments: Arguments, reason: str) -> Any:
        if not self._has_warned:
            self._has_warned = True
            log.warning(f"parallel.mode=dp leaves some calls of {label(self.path)} on one card, because {reason}.")
        return call(*arguments[0], **arguments[1])


def _run_replicas(replicas: list[nn.Module], devices: Sequence[torch.device], call: Arguments) -> list[Any]:
    indices = [device.index for device in devices]
    inputs, keywords = scatter_kwargs(*call, indices)
    forwards: Any = [_routed(replica, device) for replica, device in zip(replicas, devices, strict=True)]
    if randomness.has_own_generator(devices[0]):
        return parallel_apply(forwards, inputs, keywords, indices)
    # Threads would take turns at one generator in no fixed order.
    return [forward(*args, **kwargs) for forward, args, kwargs in zip(forwards, inputs, keywords, strict=True)]


def _uses_batch_statistics(module: nn.Module) -> bool:
    norms = (inner for inner in module.modules() if isinstance(inner, pytorch.BatchNorm))
    return any(norm.training or norm.running_mean is None for norm in norms)


def dense_buffers(module: nn.Module) -> list[Tensor]:
    return [buffer for buffer in module.buffers() if buffer.layout == torch.strided]


class _StateWatch:
    """Notices what a call changes in the replicas. Only changes in place to the first one's buffers outlast it."""

    def __init__(self, replicas: list[nn.Module]) -> None:
        self._snapshots = [Snapshot(replica, ()) for replica in replicas]
        self._buffers = [dict(replica.named_buffers()) for replica in replicas]
        self._parameters = [
            (name, parameter)
            for replica in replicas
            for path, module in replica.named_modules()
            if not isinstance(module, nn.RNNBase)  # cuDNN moves its weights into one block
            for name, parameter in module.named_parameters(path, recurse=False)
        ]
        watched = [*(parameter for _, parameter in self._parameters), *tensors(self._buffers)]
        self._marks = {tensor: _mark(tensor) for tensor in watched}

    def changed_parameter(self) -> str | None:
        return next((name for name, parameter in self._parameters if self._has_changed(parameter)), None)

    def lost_changes(self) -> list[str]:
        changes = [change for snapshot in self._snapshots for change in snapshot.changes()]
        changes = [change for change in changes if "_flat_weight" not in change]  # an RNN's list of its own weights
        for name, first in self._buffers[0].items():
            copies = [buffers[name] for buffers in self._buffers]
            if not any(map(self._has_changed, copies)):
                continue
            is_replaced = _mark(first)[0] != self._marks[first][0]
            if is_replaced or not all(torch.equal(first, copy.to(first.device)) for copy in copies[1:]):
                changes.append(f"the buffer {name}")
        return changes

    def _has_changed(self, tensor: Tensor) -> bool:
        return _mark(tensor) != self._marks[tensor]


def _mark(tensor: Tensor) -> tuple[int, int]:
    return pytorch.storage_key(tensor), pytorch.version(tensor)


class _KeepAlive:
    """Keeps replicas alive as long as the graph, which may recompute them, and then breaks their cycles."""

    def __init__(self, replicas: list[nn.Module]) -> None:
        self._modules = [module for replica in replicas for module in replica.modules()]

    def __del__(self) -> None:
        for module in self._modules:
            for name in [name for name, value in vars(module).items() if callable(value)]:
                del vars(module)[name]


def _replicas(module: nn.Module, devices: Sequence[torch.device]) -> list[nn.Module]:
    replicas = replicate(module, [device.index for device in devices], detach=not torch.is_grad_enabled())
    for replica in replicas:
        wrappers.rebind(dict(zip(module.modules(), replica.modules(), strict=True)))
        for inner in replica.modules():
            pytorch.list_parameters(inner)
    return replicas


def _routed(replica: nn.Module, device: torch.device) -> Call:
    """Run a replica under the router, which brings over its plain attributes and closures."""
    autocast: Any = contextlib.nullcontext
    if torch.is_autocast_enabled(device.type):  # torch passes on only whether, not to which type
        autocast = functools.partial(torch.autocast, device.type, torch.get_autocast_dtype(device.type))

    def run(*args: Any, **kwargs: Any) -> Any:
        with autocast(), router().running(Frame.on(device)):
            return replica.forward(*args, **kwargs)

    return run


def rows_of(call: Arguments) -> int | str:
    """The number of rows that a call's arguments share, or why they don't split by row."""
    lengths = {len(tensor) if tensor.dim() else None for tensor in tensors(call)}
    if None in lengths or len(lengths) != 1:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors(call)) or "no tensors"
        return f"its inputs ({shapes}) do not share a first axis of rows"
    rows = lengths.pop() or 0
    for name, value in containers({**dict(enumerate(call[0])), **call[1]}):
        if is_record(value) and not isinstance(value, dict) and tensors(value):
            return f"its input {name} is a dataclass, which DataParallel does not split"
        if not slots(value) and _hides_tensors(value):
            return f"its input {name} is a {type(value).__name__} with tensors in it, which cannot be split by row"
        is_per_row = isinstance(value, list | tuple) and len(value) == rows > 1 and not tensors(value)
        if is_per_row and (isinstance(value, list) or isinstance(value[0], str)):
            return f"its input {name} is a list with an item for each row, which every replica would get whole"
    return rows


def _hides_tensors(value: Any, depth: int = 4) -> bool:
    """Whether an object that is no container, such as a cache, has tensors in its attributes."""
    if not depth or callable(value) or isinstance(value, Tensor | types.ModuleType):
        return False
    held = list(leaves(getattr(value, "__dict__", {})))
    return any(isinstance(item, Tensor) or _hides_tensors(item, depth - 1) for item in held)


def containers(value: Any) -> list[tuple[Any, Any]]:
    """Every (key, item) pair, at any depth."""
    return [pair for key, item in slots(value) for pair in [(key, item), *containers(item)]]
