"""One kernel for every operator: check the devices as CUDA does, then let the CPU compute."""

import contextlib
import itertools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from trainkit.internals import operators
from trainkit.internals.pytorch import stored_values
from trainkit.sim import composites, generators, link, runtime, streams
from trainkit.sim.clock import Traffic, clock
from trainkit.sim.counters import counters
from trainkit.sim.storage import CPU, follow, on_device, on_host

_PLAIN_COPIES = {"copy_", "_to_copy"}
_COPIES = {*_PLAIN_COPIES, "_foreach_copy_", "copy_sparse_to_sparse_"}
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
    return [tensor for tensor in found if not tensor.is_cpu and tensor.layout == torch.strided]


def _is_non_blocking(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return bool(kwargs.get("non_blocking") or any(args[2:]))


class Kernel:
    def __init__(self, operator: Any) -> None:
        self.operator, self.name = operator, operator._opname
        self.compute = composites.HOST_KERNELS.get(operator.__name__, operator)
        arguments = list(enumerate(operator._schema.arguments))
        self.written = [
            (i, argument.name) for i, argument in arguments if argument.alias_info and argument.alias_info.is_write
        ]
        self.takes_scalars = torch.Tag.pointwise in operator.tags or self.name.rstrip("_") in _TAKE_HOST_SCALARS
        self.tensor_slots = [
            i for i, argument in arguments if str(argument.type) == "Tensor" and not argument.kwarg_only
        ]
        self.launches_kernel = operators.launches_kernel(operator)
        self.is_random = torch.Tag.nondeterministic_seeded in operator.tags
        if torch._C._should_allow_numbers_as_tensors(self.name):
            self.tensor_slots = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if counters.strict and self.name in _PLAIN_COPIES and (queued := self._queue(args, kwargs)) is not None:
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

        def wrap(host: Tensor) -> Tensor:
            if id(host) in aliases:
                return aliases[id(host)][1]
            return on_device(host, device) if device.type == "sim" else host

        host_args = [
            each_tensor((lambda t: unwrap(t, True)) if i == 1 and self.name in _TAKE_HOST_INDICES else unwrap, arg)
            for i, arg in enumerate(args)
        ]
        host_kwargs = {name: each_tensor(unwrap, arg) for name, arg in kwargs.items()}
        written = [args[i] if i < len(args) else kwargs.get(name) for i, name in self.written]
        if any(isinstance(tensor, Tensor) and tensor.is_cpu for tensor in written):
            devices[CPU] = None
        device = self._device_of_result(list(devices), kwargs)
        devices[device] = None
        crosses = self.name in _COPIES and len(devices) > 1
        own_streams = [runtime.current_stream(card) for card in devices if card.type == "sim"]
        reads_a_value = self._reads_a_value(args)
        host_waits = reads_a_value or (crosses and CPU in devices and not _is_non_blocking(args, kwargs))
        counters.syncs += reads_a_value
        for stream in own_streams if host_waits else ():
            streams.wait(stream.card)

        host_result = self._compute_on_host(host_args, host_kwargs, device)
        for alias, tensor in aliases.values() if written else ():
            if any(tensor is target for target in written):
                follow(tensor, alias)
        result = each_tensor(wrap, host_result)

        operands, targets = _dense_on_cards([tensor for _, tensor in aliases.values()]), _dense_on_cards(written)
        if counters.strict and counters.has_side_streams:
            _look_for_races(own_streams, operands, [*targets, *_dense_on_cards(result)])
        if crosses:
            _launch(own_streams, 0, self._copied(args, kwargs, device))
        elif own_streams and self.launches_kernel:
            seconds = operators.seconds(self.operator, args, kwargs, result, clock.rates) if clock.rates else 0
            _launch(own_streams, seconds, list(link.traffic(self.operator, args, operands, targets, result)))
        if host_waits or (crosses and _is_from_pageable_memory(args, self.name)):
            clock.wait(clock.free_at[stream] for stream in own_streams)
        return result

    def _device_of_result(self, devices: list[torch.device], kwargs: dict[str, Any]) -> torch.device:
        if len(devices) > 1 and self.name not in _COPIES:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{devices[0]} and {devices[1]}! (in {self.operator})"
            )
        device = kwargs.get("device") or devices[0]
        return runtime.indexed(device) if device.type == "sim" else device

    def _compute_on_host(self, args: list[Any], kwargs: dict[str, Any], device: torch.device) -> Any:
        if device.type == "sim" and "device" in kwargs:
            kwargs["device"] = CPU
        if self.name == "_to_copy":
            kwargs.pop("non_blocking", None)
            kwargs.pop("pin_memory", None)
        # A number that C++ wrapped as a tensor arrives as a number, and needs another overload.
        is_exact = all(isinstance(args[i], Tensor) for i in self.tensor_slots)
        with torch._C._DisableAutocast(), self._generator(device, kwargs):
            return (self.compute if is_exact else self.operator.overloadpacket)(*args, **kwargs)

    def _queue(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """Queue a non-blocking copy between pinned memory and a card. Returns None for any other copy."""
        source = _source(self.name, args)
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
        stream = runtime.current_stream((target if source.is_cpu else source).device)
        _launch([stream], 0, self._copied(args, kwargs, target.device))
        streams.queue(source, target)
        return target

    def _reads_a_value(self, args: tuple[Any, ...]) -> bool:
        is_on_card = any(not tensor.is_cpu for tensor in operators.values_read(self.operator, args))
        return is_on_card and not getattr(_thread, "is_in_kernel", False)

    def _generator(self, device: torch.device, kwargs: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
        if not (self.is_random and counters.strict and device.type == "sim"):
            return contextlib.nullcontext()
        if kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'sim' device type for generator but found 'cpu'")
        return generators.drawing_on(device.index)

    def _copied(self, args: tuple[Any, ...], kwargs: dict[str, Any], destination: torch.device) -> list[Traffic]:
        """The traffic of a copy between two devices."""
        source = _source(self.name, args)
        if self.name not in _PLAIN_COPIES or not isinstance(source, Tensor):
            return []
        counters.syncs += destination == CPU and not _is_non_blocking(args, kwargs)
        parts = (source._indices(), source._values()) if source.is_sparse else (stored_values(source),)
        return [Traffic(source.device, destination, sum(part.nbytes for part in parts))]


def _source(name: str, args: tuple[Any, ...]) -> Any:
    """What a copy reads."""
    return args[0] if name == "_to_copy" else args[1]


def _is_from_pageable_memory(args: tuple[Any, ...], name: str) -> bool:
    """Such a copy makes the host wait, even if it is asked not to."""
    source = _source(name, args)
    return isinstance(source, Tensor) and source.is_cpu and not streams.is_pinned(source)


def _launch(own_streams: list[runtime.Stream], seconds: float, traffic: list[Traffic]) -> None:
    for crossing in traffic:
        counters.copied(*crossing)
    if own_streams:
        clock.launch(own_streams, seconds, traffic)


def _look_for_races(own_streams: list[runtime.Stream], read: list[Tensor], written: list[Tensor]) -> None:
    """As in CUDA, a copy between cards comes after the earlier work of both streams, and before their later work."""
    _fence(own_streams)
    for tensors, writes in ((read, False), (written, True)):
        for tensor in tensors:
            runtime.current_stream(tensor.device).order.uses(tensor, writes)
    _fence(own_streams)


def _fence(own_streams: list[runtime.Stream]) -> None:
    for one, other in itertools.permutations(own_streams, 2):
        one.order.wait_for(other.order.now())
