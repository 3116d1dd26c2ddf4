"""Keeping the user's code from taking one process's rows of a weight, a gradient or their state for all of them."""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from trainkit.base.frames import is_ours, is_users
from trainkit.base.nested import tensors
from trainkit.base.shards import DIVISION, Division
from trainkit.errors import TrainkitError
from trainkit.internals import pytorch

T = TypeVar("T", bound=Tensor)
ADVICE = (
    "Clip with trainer.clip_norm or Lightning's self.clip_gradients; the norm is logged as train/grad_norm. For "
    "anything else, take the weight from the model, and call full_tensor() on it or on its grad in every process."
)
_SAME_FOR_ALL_ROWS = {
    *("grad", "grad=", "requires_grad", "dtype", "device", "layout", "ndim", "dim", "element_size", "is_leaf"),
    *("is_sparse", "is_cpu", "is_cuda", "is_complex", "is_floating_point", "retains_grad", "__repr__"),
}
_SIZES = "shape", "size", "numel", "nelement", "__len__"
_ALIASES = "data", "detach"
_BY_A_NUMBER = "clamp_", "clamp_min_", "clamp_max_", "clip_", "mul_", "div_", "zero_", "nan_to_num_"


class Rows(Tensor):
    """An ordinary tensor to trainkit and to optimizers. Other code may do only what needs no other rows."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name(func), kwargs or {}
        with pytorch.without_subclasses():
            if name in _SAME_FOR_ALL_ROWS or not (caller := _users_frame()):
                return func(*args, **kwargs)
            division = next(vars(each)[DIVISION] for each in tensors((args, kwargs)) if isinstance(each, Rows))
            if name in _SIZES:
                return func(torch.empty(division.shape, device="meta"), *args[1:], **kwargs)
            if name in _ALIASES:
                return guarded(func(*args), division)
            if name in _BY_A_NUMBER and not any(each.dim() for each in tensors((args[1:], kwargs))):
                return func(*args, **kwargs)
        raise TrainkitError(
            f"parallel.shard: {caller.f_code.co_filename}:{caller.f_lineno} calls {name} on what the optimizer has of "
            f"{division.name}, which is only this process's rows. {ADVICE}"
        )


class RowsParameter(Rows, nn.Parameter):
    pass


pytorch.allow_foreach(RowsParameter)


def guarded(rows: T, division: Division) -> T:
    vars(rows)[DIVISION] = division
    rows.__class__ = RowsParameter if isinstance(rows, nn.Parameter) else Rows  # type: ignore[assignment]
    return rows


def release(parameter: nn.Parameter) -> None:
    del vars(parameter)[DIVISION]
    parameter.__class__ = nn.Parameter


def _name(func: Any) -> str:
    """Of a function, or of a property. One that is being set ends in =."""
    if func.__name__ in ("__get__", "__set__"):
        return str(func.__self__.__name__ + "=" * (func.__name__ == "__set__"))
    return str(func.__name__.removeprefix("_foreach_"))


def _users_frame() -> FrameType | None:
    """The user's code that has called the operator, unless trainkit or a method of an optimizer has."""
    frames, found = list(_callers(inspect.currentframe())), None
    last_mode = max(at for at, each in enumerate(frames) if each.f_code.co_name == "__torch_function__")
    for frame in frames[last_mode + 1 :]:
        if is_ours(frame.f_code.co_filename):
            break
        if frame.f_code.co_varnames[:1] == ("self",) and _is_optimizer(frame.f_locals.get("self")):
            return None
        found = found or (frame if is_users(frame.f_code.co_filename) else None)
    return found


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    """Without the frame itself, which would be in a cycle with a list of them, and keep their gradients alive."""
    while frame := frame and frame.f_back:
        yield frame


def _is_optimizer(value: object) -> bool:
    return isinstance(value, torch.optim.Optimizer) or "param_groups" in getattr(value, "__dict__", ())
