"""One kernel for every operator: check the devices as CUDA does, then let the CPU compute."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from trainkit.internals.pytorch import stored_values
from trainkit.sim import composites, generators, link, runtime, streams
from trainkit.sim.counters import counters
from trainkit.sim.storage import CPU, follow, on_device, on_host

_COPIES = {"copy_", "_to_copy", "_foreach_copy_", "copy_sparse_to_sparse_"}
_TAKE_HOST_INDICES = {"index", "index_put_", "_index_put_impl_"}
_TAKE_HOST_SCALARS = {
    "fill",
    "masked_fill",
    "index_fill",
    "index_put",
    "_index_put_impl",
    "where",
    "lerp",
    "floor_divide",
}
_WAIT_FOR_DEVICE = {
    "_local_scalar_dense",
    "_unique2",
    "equal",
    "masked_select",
    "nonzero",
    "unique_consecutive",
    "unique_dim",
}
_thread = threading.local()


@contextlib.contextmanager
def as_one_kernel() -> Iterator[None]:
    """For operators that stand in for a custom kernel, which would run on the card without the host waiting."""
    _thread.is_in_kernel = True
    try:
        yield
    finally:
        _thread.is_in_kernel = False


def for_interpreter(tensor: Tensor) -> Tensor:
    """A card's tensor, as Triton's interpreter can use it."""
    streams.deliver(tensor)
    return on_host(tensor)


def each_tensor(function: Any, value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([each_tensor(function, item) for item in value])
    return value


def _dense_on_cards(values: Any) -> list[Tensor]:
    found: list[Tensor] = []
    each_tensor(found.append, values)
    return [each for each in found if not each.is_cpu and each.layout == torch.strided]


def _is_non_blocking(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return bool(kwargs.get("non_blocking") or any(args[2:]))


class Kernel:
    def __init__(self, operator: Any) -> None:
        self.operator, self.name = operator, operator._opname
        self.compute = composites.HOST_KERNELS.get(operator.__name__, operator)
        arguments = list(enumerate(operator._schema.arguments))
        self.written = [(i, each.name) for i, each in arguments if each.alias_info and each.alias_info.is_write]
        self.takes_scalars = torch.Tag.pointwise in operator.tags or self.name.rstrip("_") in _TAKE_HOST_SCALARS
        self.tensor_slots = [i for i, each in arguments if str(each.type) == "Tensor" and not each.kwarg_only]
        self.is_random = torch.Tag.nondeterministic_seeded in operator.tags
        if torch._C._should_allow_numbers_as_tensors(self.name):
            self.tensor_slots = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if counters.strict and self.name in ("copy_", "_to_copy") and (queued := self._queue(args, kwargs)) is not None:
            return queued
        aliases: dict[int, tuple[Tensor, Tensor]] = {}  # by the id of the host alias: it, and its original
        devices: dict[torch.device, None] = {}

        def unwrap(tensor: Tensor, may_be_host: bool = False) -> Tensor:
            if tensor.is_cpu:
                if not may_be_host and not (self.takes_scalars and tensor.dim() == 0):
                    devices[CPU] = None
                return tensor
            devices[tensor.device] = None
            streams.deliver(tensor)
            alias = on_host(tensor)
            aliases[id(alias)] = alias, tensor
            return alias

        host_args = [
            each_tensor((lambda t: unwrap(t, True)) if i == 1 and self.name in _TAKE_HOST_INDICES else unwrap, arg)
            for i, arg in enumerate(args)
        ]
        host_kwargs = {name: each_tensor(unwrap, arg) for name, arg in kwargs.items()}
        written = [args[i] if i < len(args) else kwargs.get(name) for i, name in self.written]
        if any(isinstance(tensor, Tensor) and tensor.is_cpu for tensor in written):
            devices[CPU] = None
        if len(devices) > 1 and self.name not in _COPIES:
            first, second, *_ = devices
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{first} and {second}! (in {self.operator})"
            )
        device = kwargs.get("device") or next(iter(devices))
        if device.type == "sim":
            device = runtime.indexed(device)
            if "device" in kwargs:
                host_kwargs["device"] = CPU
        self._count(args, kwargs, device)
        crosses = self.name in _COPIES and len({*devices, device}) > 1
        if self._reads_a_value(args):
            counters.syncs += 1
            streams.wait(device.index)
        elif crosses and CPU in {*devices, device} and not _is_non_blocking(args, kwargs):
            for card in {*devices, device} - {CPU}:
                streams.wait(card.index)

        # A number that C++ wrapped as a tensor arrives as a number, and needs another overload.
        exact = all(isinstance(args[i], Tensor) for i in self.tensor_slots)
        if self.name == "_to_copy":
            host_kwargs.pop("non_blocking", None)
            host_kwargs.pop("pin_memory", None)
        with torch._C._DisableAutocast(), self._generator(device, kwargs):
            result = (self.compute if exact else self.operator.overloadpacket)(*host_args, **host_kwargs)

        for alias, tensor in aliases.values() if written else ():
            if any(tensor is each for each in written):
                follow(tensor, alias)

        def wrap(host: Tensor) -> Tensor:
            if id(host) in aliases:
                return aliases[id(host)][1]
            return on_device(host, device) if device.type == "sim" else host

        result = each_tensor(wrap, result)
        operands = _dense_on_cards([tensor for _, tensor in aliases.values()])
        if not crosses:  # that has been counted
            link.count(self.name, args, operands, _dense_on_cards(written), result)
        if counters.strict and counters.has_side_streams:
            for tensors, writes in ((operands, False), (_dense_on_cards([*written, result]), True)):
                for tensor in tensors:
                    runtime.current_stream(tensor.device).timeline.uses(tensor, writes)
        return result

    def _queue(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """Queue a non-blocking copy between pinned memory and a card. Returns None for any other copy."""
        source = args[1] if self.name == "copy_" else args[0]
        if not _is_non_blocking(args, kwargs) or not isinstance(source, Tensor) or source.layout != torch.strided:
            return None
        place = args[0].device if self.name == "copy_" else kwargs.get("device") or source.device
        if source.is_cpu == (place.type == "cpu") or (source.is_cpu and not streams.is_pinned(source)):
            return None
        if self.name == "copy_":
            target = args[0]
        else:
            options = {name: kwargs[name] for name in ("dtype", "memory_format") if name in kwargs}
            like = torch.empty_like(source, device="meta", **options)
            target = torch.empty_like(like, device=place) if source.is_cpu else streams.pinned_like(like)
        if target.is_cpu and not streams.is_pinned(target):
            return None
        self._count(args, kwargs, target.device)
        streams.queue(source, target)
        return target

    def _reads_a_value(self, args: tuple[Any, ...]) -> bool:
        """Whether the host must wait for the card, to learn a number or the shape of the result."""
        indices = args[1] if self.name == "index" else ()
        has_mask = any(each is not None and each.dtype == torch.bool and not each.is_cpu for each in indices)
        return (has_mask or self.name in _WAIT_FOR_DEVICE) and not getattr(_thread, "is_in_kernel", False)

    def _generator(self, device: torch.device, kwargs: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
        if not (self.is_random and counters.strict and device.type == "sim"):
            return contextlib.nullcontext()
        if kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'sim' device type for generator but found 'cpu'")
        return generators.drawing_on(device.index)

    def _count(self, args: tuple[Any, ...], kwargs: dict[str, Any], destination: torch.device) -> None:
        if self.name in ("copy_", "_to_copy"):
            source = args[1] if self.name == "copy_" else args[0]
            if isinstance(source, Tensor) and source.device != destination:
                parts = (source._indices(), source._values()) if source.is_sparse else (stored_values(source),)
                counters.copied(source.device, destination, sum(part.nbytes for part in parts))
                if destination == CPU and not _is_non_blocking(args, kwargs):
                    counters.syncs += 1
