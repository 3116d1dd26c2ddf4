"""The router runs an operator whose arguments are on different devices, by moving them to one."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainkit.base.devices import CPU
from trainkit.base.nested import map_tensors, nbytes, tensors
from trainkit.base.transfers import CARDS
from trainkit.internals import pytorch
from trainkit.placement import recurrent, ties
from trainkit.placement.copies import Copies, transfer
from trainkit.placement.move import PLACED

_CROSS_BY_THEMSELVES = {"to", "copy_", "type_as", "expand_as", "view_as", "reshape_as", "__set__", "__deepcopy__"}
_OWN_MOVES = {"to", "type_as", "tensor", "as_tensor"}
_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "pow", "where", "masked_fill", "cat", "concat", "stack", "lerp"),
    *(f"__{side}{name}__" for name in ("add", "sub", "mul", "truediv", "div", "pow") for side in ("", "r")),
}
_LOSSES = "_loss", "cross_entropy", "cross_entropy_with_logits"  # the ends of their names
_HEAVY = {"matmul", "__matmul__", "mm", "bmm", "baddbmm", "einsum", "scaled_dot_product_attention"}
_IN_PLACE = {"__setitem__", *(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "div", "and", "or", "pow"))}
_READ_ON_HOST = {"numpy", "__array__"}
# Functions that want some arguments, if they hold integers, on the host: their places, and their names as keywords.
_ON_HOST: dict[str, tuple[int | str, ...]] = {
    **dict.fromkeys(("_pack_padded_sequence", "_pad_packed_sequence", *recurrent.OPERATORS), (1,)),
    "tensor_split": (1, "tensor_indices_or_sections", "indices", "sections"),
    "ctc_loss": (2, 3, "input_lengths", "target_lengths"),
}


@dataclass
class Frame:
    """A module that is running."""

    device: torch.device
    is_single: bool  # all of it lives on this device
    devices: tuple[torch.device, ...]  # on which its code may run
    tied: nn.Module | None = None  # the module, if it has a parameter that is tied to one on another device
    checked: bool = True  # its operators go through the router
    mixed: bool = False  # one of them needed it

    @classmethod
    def on(cls, device: torch.device, tied: nn.Module | None = None) -> "Frame":
        return cls(device, True, (device,), tied)

    @classmethod
    def across(cls, device: torch.device, devices: tuple[torch.device, ...]) -> "Frame":
        return cls(device, False, devices)

    def again(self) -> "Frame":
        """A frame for another call of the same module."""
        return Frame(self.device, self.is_single, self.devices, self.tied)


class Router(TorchFunctionMode):
    """Moves each operator's arguments to one device.

    Each thread has one, which is on torch's mode stack only while the innermost frame is checked.
    """

    def __init__(self) -> None:
        super().__init__()
        self.copies = Copies()
        self.frames: list[Frame] = []
        self.latest = CPU  # where the data was last worked on
        self._active = False

    @contextlib.contextmanager
    def running(self, frame: Frame, checked: bool = True) -> Iterator[None]:
        """Run a module's code inside. The outermost frame is one forward pass, and its end drops the copies."""
        self.frames.append(frame)
        try:
            if frame.tied is None:
                self.check(checked)
                yield
            else:
                self.check(False)
                with ties.replicated(frame.tied, frame.device, self.copies.transfer):
                    self.check(checked)
                    yield
                    self.check(False)
        finally:
            self.frames.pop()
            self._refresh()
            if not self.frames:
                self.copies.clear()
                self.latest = CPU

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return self.running(Frame.on(self.latest), checked=False)

    @contextlib.contextmanager
    def copying_with(self, other: ties.Transfer) -> Iterator[None]:
        """Inside, this function makes all copies between devices, also those that the model's own code asks for."""
        self.copies.transfer = other
        try:
            yield
        finally:
            self.copies.transfer = transfer

    def check(self, checked: bool) -> None:
        """Turn the router on or off for the innermost frame."""
        self.frames[-1].checked = checked
        self._refresh()

    def _refresh(self) -> None:
        wanted = bool(self.frames) and self.frames[-1].checked
        if wanted and not self._active:
            pytorch.push_mode(self)
            self._active = True
        elif self._active and not wanted:
            self._active = not pytorch.pop_mode(self)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "l1_loss":
            kwargs = pytorch.all_keywords(func, kwargs)
        if name in ("backward", "grad"):
            return self._differentiate(func, args, kwargs or {})
        if name in _OWN_MOVES and self.frames and self.copies.transfer is not transfer:
            moved = self._make_own_move(func, name, args, kwargs or {})
            if moved is not None:
                return moved
        if name == "__get__" or name in _CROSS_BY_THEMSELVES or not self.frames:
            return func(*args, **kwargs or {})
        return self.call(self.frames[-1], func, name, args, kwargs or {})

    def _make_own_move(self, func: Callable[..., Tensor], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Do an `x.to(card)` or `torch.tensor(x, device=card)` without waiting. Returns None for any other call."""
        card = _card_asked_for(args[1:], kwargs)
        if card is None or not args:
            return None
        if name in ("tensor", "as_tensor"):
            if tensors(args) or kwargs.get("requires_grad"):
                return None
            self.frames[-1].mixed = True
            return self.copies.transfer(func(*args, **kwargs | {"device": CPU}), card)
        source = args[0]
        if source.device == card or source.is_meta or (source.is_cpu and not _is_compact(source)):
            return None
        self.frames[-1].mixed = True
        return func(self.copies.transfer(source, card), *args[1:], **kwargs)

    def _differentiate(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a backward pass with the router back on, since checkpointed modules run again inside it."""
        self._active = False
        self.frames.append(Frame(self.latest, True, (), checked=False))
        try:
            return func(*args, **kwargs)
        finally:
            self.frames.pop()
            self._active = True

    def call(self, frame: Frame, func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run one operator, after moving its arguments to one device."""
        if name == "binary_cross_entropy":
            func = functools.partial(_outside_autocast, frame, func)
        elif name in recurrent.OPERATORS and not kwargs:
            func = functools.partial(_around_cudnn, frame, func)
        if isinstance(generator := kwargs.get("generator"), torch.Generator) and generator.device == CPU:
            return self._draw_on_host(frame, func, name, args, kwargs)
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        for_host = self._for_host(frame, name, given)
        operands = tensors([value for key, value in given.items() if key not in for_host])
        if name in _ELEMENTWISE and name not in ("cat", "concat", "stack"):  # these take a host scalar as it is
            operands = [tensor for tensor in operands if tensor.dim() or not tensor.is_cpu or tensor.requires_grad]
        places = {tensor.device for tensor in operands}
        if len(places) > 1 or (name in _HEAVY and places == {CPU} and frame.device != CPU):
            written = tensors(kwargs.get("out")) or (operands if _is_in_place(name) else [])
            device = written[0].device if written else self._device_for(name, operands, frame)
            moved = {id(tensor): self.copies.on(tensor, device) for tensor in operands}
            given = map_tensors(lambda tensor: moved.get(id(tensor), tensor), given)
            frame.mixed = True
        given |= for_host
        result = func(*[given.pop(index) for index in range(len(args))], **given)
        if _is_in_place(name) and not frame.is_single:
            self.copies.write_back()
        return result

    def _for_host(self, frame: Frame, name: str, given: dict[Any, Any]) -> dict[Any, Tensor]:
        keys = (0,) if name in _READ_ON_HOST else _ON_HOST.get(name, ())
        found = {key: given[key] for key in keys if isinstance(given.get(key), Tensor)}
        found = {key: tensor for key, tensor in found.items() if key == 0 or not tensor.is_floating_point()}
        frame.mixed |= not all(tensor.is_cpu for tensor in found.values())
        return {key: self.copies.on(tensor, CPU) for key, tensor in found.items()}

    def _draw_on_host(self, frame: Frame, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """A card cannot use a CPU generator, so the numbers are drawn on the host and sent over."""
        places = [kwargs.get("device") or CPU, *(tensor.device for tensor in tensors((args, kwargs)))]
        device = next((place for place in map(torch.device, places) if place != CPU), None)
        if device is None:
            return func(*args, **kwargs)
        frame.mixed = True
        host_args, host_kwargs = map_tensors(Tensor.cpu, (args, kwargs))
        drawn = func(*host_args, **host_kwargs | ({"device": CPU} if "device" in kwargs else {}))
        return args[0].copy_(drawn) if _is_in_place(name) else drawn.to(device)

    def _device_for(self, name: str, operands: list[Tensor], frame: Frame) -> torch.device:
        """Where an operator with these operands runs."""

        def cost(device: torch.device) -> tuple[int, bool]:
            travelling = sum(nbytes(tensor) for tensor in operands if self.copies.find(tensor, device) is None)
            return travelling, device != self.latest

        largest = max(map(nbytes, operands))
        weights = [tensor for tensor in operands if _is_weight(tensor) and (tensor.is_cpu or not frame.is_single)]
        if name in _ELEMENTWISE or name.endswith(_LOSSES):  # a scale, or a loss's class weights, comes to the data
            weights = [tensor for tensor in weights if nbytes(tensor) == largest and tensor.dim() > 1]
        if weights:
            return max(weights, key=nbytes).device
        if frame.is_single or all(tensor.is_cpu for tensor in operands):
            return frame.device
        if name == "__getitem__":
            return operands[0].device
        # Work falls back to the host only if all that it needs is there already.
        places = [tensor.device for tensor in operands if not tensor.is_cpu or cost(CPU)[0] == 0]
        return min(places, key=cost)


def _card_asked_for(args: Any, kwargs: dict[str, Any]) -> torch.device | None:
    named = kwargs.get("device", args[0] if args else None)
    if not isinstance(named, Tensor | torch.device | str):
        return None
    device = named.device if isinstance(named, Tensor) else torch.device(named)
    return device if device.type in CARDS and device.index is not None else None


def _is_compact(tensor: Tensor) -> bool:
    """Whether a copy through pinned memory has the strides that `to` would give it."""
    return tensor.layout == torch.strided and tensor.is_contiguous()


def _is_in_place(name: str) -> bool:
    return name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))


def _is_weight(tensor: Tensor) -> bool:
    base = pytorch.base(tensor)
    return isinstance(base, nn.Parameter) or hasattr(base, PLACED)


def _outside_autocast(frame: Frame, func: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """A card's autocast refuses this function. The CPU's runs it in float32, and so do we."""
    kind = tensors((args, kwargs))[0].device.type
    if kind == "cpu" or not torch.is_autocast_enabled(kind):
        return func(*args, **kwargs)
    frame.mixed = True
    args, kwargs = map_tensors(
        lambda tensor: tensor.to(torch.promote_types(tensor.dtype, torch.float32)), (args, kwargs)
    )
    with torch.autocast(kind, enabled=False):
        return func(*args, **kwargs)


def _around_cudnn(frame: Frame, func: Callable[..., Any], *args: Any) -> Any:
    if args[0].device.type not in CARDS:
        return func(*args)
    frame.mixed = True
    return recurrent.run(func, *args)


_local = threading.local()


def router() -> Router:
    if not hasattr(_local, "router"):
        _local.router = Router()
    return _local.router


@functools.cache
def see_torchscript() -> None:
    """Route each call into TorchScript as one operator, since no mode can see inside it."""

    def routed(call: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        frames = router().frames
        if not frames or not frames[-1].checked:
            return call(function, *args, **kwargs)
        with pytorch.without_modes():
            return router().call(frames[-1], functools.partial(call, function), "script", args, kwargs)

    pytorch.on_script_call(routed)
