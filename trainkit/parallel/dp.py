"""DataParallel around single modules, which keep their place in the model."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import gather, parallel_apply, replicate
from torch.nn.parallel.scatter_gather import scatter_kwargs

from trainkit.base import randomness, wrappers
from trainkit.base.nested import is_record, slots, tensors
from trainkit.base.wrappers import Call, Level, Wrapper
from trainkit.errors import TrainkitError
from trainkit.internals import pytorch
from trainkit.placement.router import Frame, router

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class DataParallel(Wrapper):
    """The steps of `torch.nn.DataParallel`. The module's own hooks run once, around all replicas."""

    level = Level.DATA_PARALLEL

    def __init__(self, path: str, devices: Sequence[torch.device]) -> None:
        self.path, self.devices = path, devices

    def __call__(self, call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        rows = rows_of((args, kwargs))
        if isinstance(rows, str):
            raise TrainkitError(
                f"DataParallel cannot split this call of {self.path}: {rows}. Leave it out of parallel.modules."
            )
        if rows < 2:
            return call(*args, **kwargs)
        devices = self.devices[: len(range(0, rows, -(-rows // len(self.devices))))]
        indices = [device.index for device in devices]
        with router().paused():
            inputs, keywords = scatter_kwargs(args, kwargs, indices)
            replicas = _replicas(module, indices)
            calls: Any = [_on(*each) for each in zip(replicas, devices, strict=True)]
            if randomness.has_own_generator(devices[0]):
                outputs = parallel_apply(calls, inputs, keywords, indices)
            else:  # threads would take turns at one generator in no fixed order
                outputs = [each(*given, **named) for each, given, named in zip(calls, inputs, keywords, strict=True)]
            output = gather(outputs, indices[0])
        lease = _Lease(replicas)
        for node in (each.grad_fn for each in tensors(output) if each.grad_fn):
            node.metadata["replicas"] = lease  # type: ignore[index]
        return output


class _Lease:
    """Keeps replicas alive as long as the graph, which may recompute them, and then breaks their cycles."""

    def __init__(self, replicas: list[nn.Module]) -> None:
        self._modules = [each for replica in replicas for each in replica.modules()]

    def __del__(self) -> None:
        for module in self._modules:
            for name in [name for name, value in vars(module).items() if callable(value)]:
                del vars(module)[name]


def _replicas(module: nn.Module, indices: list[int]) -> list[nn.Module]:
    replicas = replicate(module, indices, detach=not torch.is_grad_enabled())
    for replica in replicas:
        wrappers.rebind(dict(zip(module.modules(), replica.modules(), strict=True)))
        for each in replica.modules():
            pytorch.list_parameters(each)
    return replicas


def _on(replica: nn.Module, device: torch.device) -> Call:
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
    lengths = {len(each) if each.dim() else None for each in tensors(call)}
    if None in lengths or len(lengths) != 1:
        shapes = ", ".join(str(list(each.shape)) for each in tensors(call)) or "no tensors"
        return f"its inputs ({shapes}) do not share a first axis of rows"
    rows = lengths.pop() or 0
    for name, value in containers({**dict(enumerate(call[0])), **call[1]}):
        if is_record(value) and not isinstance(value, dict) and tensors(value):
            return f"its input {name} is a dataclass, which DataParallel does not split"
        is_per_row = isinstance(value, list | tuple) and len(value) == rows > 1 and not tensors(value)
        if is_per_row and (isinstance(value, list) or isinstance(value[0], str)):
            return f"its input {name} is a list with an item for each row, which every replica would get whole"
    return rows


def containers(value: Any) -> list[tuple[Any, Any]]:
    """Every (key, item) pair, at any depth."""
    return [pair for key, item in slots(value) for pair in [(key, item), *containers(item)]]
