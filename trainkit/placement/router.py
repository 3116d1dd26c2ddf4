"""Mending operators whose arguments are on different devices."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode, _push_mode

from trainkit.base.devices import CPU
from trainkit.base.nested import map_tensors, nbytes, tensors
from trainkit.placement.copies import Copies

_CROSS_BY_THEMSELVES = {"to", "copy_", "type_as", "expand_as", "view_as", "reshape_as", "__set__", "backward", "grad"}
_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "pow", "where", "masked_fill", "cat", "concat", "stack", "lerp"),
    *(f"__{side}{name}__" for name in ("add", "sub", "mul", "truediv", "div", "pow") for side in ("", "r")),
}
_HEAVY = {"matmul", "__matmul__", "mm", "bmm", "baddbmm", "einsum", "scaled_dot_product_attention"}
_IN_PLACE = {"__setitem__", *(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "div", "and", "or", "pow"))}
# Functions that want one argument, if it holds integers, on the host whatever the device of the others.
_ON_HOST = {"_pack_padded_sequence": 1, "_pad_packed_sequence": 1, "lstm": 1, "gru": 1, "rnn_tanh": 1, "rnn_relu": 1}


@dataclass
class Frame:
    """A module that is running."""

    device: torch.device
    sealed: bool  # all of it lives on this device
    watched: bool = True  # its operators go through the router
    mended: bool = False


class Router(TorchFunctionMode):
    """One for each thread. It is on torch's mode stack only while the innermost frame is watched."""

    def __init__(self) -> None:
        super().__init__()
        self.copies = Copies()
        self.frames: list[Frame] = []
        self.latest = CPU  # where the data was last worked on
        self._active = False

    def enter(self, frame: Frame) -> None:
        self.frames.append(frame)
        self.refresh()

    def leave(self, frame: Frame) -> None:
        while self.frames and self.frames.pop() is not frame:
            pass  # left behind by an interrupt
        self.refresh()
        if not self.frames:
            self.copies.clear()
            self.latest = CPU

    def refresh(self) -> None:
        on = bool(self.frames) and self.frames[-1].watched
        if on and not self._active:
            _push_mode(self)
            self._active = True
        elif self._active and not on and _get_current_function_mode() is self:
            _pop_mode()
            self._active = False

    @contextlib.contextmanager
    def running(self, frame: Frame) -> Iterator[None]:
        self.enter(frame)
        try:
            yield
        finally:
            self.leave(frame)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        with self.running(Frame(self.latest, sealed=True, watched=False)):
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__" or name in _CROSS_BY_THEMSELVES or not self.frames:
            return func(*args, **kwargs or {})
        return self.call(func, name, args, kwargs or {})

    def call(self, func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        frame, args = self.frames[-1], list(args)
        in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        slot = 0 if name in ("numpy", "__array__") else _ON_HOST.get(name)
        on_host = None
        if slot is not None and isinstance(args[slot], Tensor) and (not slot or not args[slot].is_floating_point()):
            frame.mended |= not args[slot].is_cpu
            on_host, args[slot] = self.copies.on(args[slot], CPU), None
        operands = tensors((args, kwargs))
        if name in _ELEMENTWISE and name not in ("cat", "concat", "stack"):  # these take a host scalar as it is
            operands = [each for each in operands if each.dim() or not each.is_cpu or each.requires_grad]
        places = {each.device for each in operands}
        if len(places) > 1 or (name in _HEAVY and places == {CPU} and frame.device != CPU):
            written = tensors(kwargs.get("out")) or (operands if in_place else [])
            device = written[0].device if written else self._meeting_place(name, operands, frame)
            moved = {id(each): self.copies.on(each, device) for each in operands}
            args, kwargs = map_tensors(lambda each: moved.get(id(each), each), (args, kwargs))
            frame.mended = True
        if on_host is not None:
            args[slot] = on_host
        result = func(*args, **kwargs)
        if in_place and not frame.sealed:
            self.copies.write_back()
        return result

    def _meeting_place(self, name: str, operands: list[Tensor], frame: Frame) -> torch.device:
        def cost(device: torch.device) -> tuple[int, bool]:
            return sum(
                nbytes(each) for each in operands if self.copies.find(each, device) is None
            ), device != self.latest

        largest = max(map(nbytes, operands))
        weights = [each for each in operands if _is_weight(each) and (each.is_cpu or not frame.sealed)]
        if name in _ELEMENTWISE:  # a small weight, such as a scale, comes to the data
            weights = [each for each in weights if nbytes(each) == largest and each.dim() > 1]
        if weights:
            return max(weights, key=nbytes).device
        if frame.sealed or all(each.is_cpu for each in operands):
            return frame.device
        if name == "__getitem__":
            return operands[0].device
        # Work falls back to the host only if all that it needs is there already.
        places = [each.device for each in operands if not each.is_cpu or cost(CPU)[0] == 0]
        return min(places, key=cost)


def _is_weight(tensor: Tensor) -> bool:
    base = tensor if tensor._base is None else tensor._base
    return isinstance(base, nn.Parameter) or hasattr(base, "_is_placed")


_local = threading.local()


def router() -> Router:
    if not hasattr(_local, "router"):
        _local.router = Router()
    return _local.router


@functools.cache
def see_torchscript() -> None:
    """TorchScript runs out of any mode's sight, so treat each call into it as one operator."""

    def routed(original: Any) -> Any:
        def call(function: Any, *args: Any, **kwargs: Any) -> Any:
            if not router().frames or not router().frames[-1].watched:
                return original(function, *args, **kwargs)
            with torch._C.DisableTorchFunction():
                return router().call(functools.partial(original, function), "script", args, kwargs)

        return call

    script: Any = torch.jit.ScriptFunction
    script.__call__ = routed(script.__call__)
