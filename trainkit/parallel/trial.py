"""Running a model on trial: repeatably, and leaving no mark on it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainkit.base import randomness

_PLAIN = (bool, int, float, str, type(None), Tensor)
_RATE_SLOTS = {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10}


class _NoDropout(TorchFunctionMode):
    """Catches the functional forms, which a module's rate does not reach."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if "dropout" in name:
            return args[0] if args else kwargs["input"]
        if name in _RATE_SLOTS:
            slot = _RATE_SLOTS[name]
            args, kwargs = (
                ((*args[:slot], 0.0, *args[slot + 1 :]), kwargs)
                if len(args) > slot
                else (args, kwargs | {"dropout_p": 0.0})
            )
        return func(*args, **kwargs)


@contextlib.contextmanager
def no_dropout(model: nn.Module) -> Iterator[None]:
    """Also by each module's rate, since replicas run on threads that a mode does not reach."""
    rates = [
        (module, name, rate)
        for module in model.modules()
        for name, rate in vars(module).items()
        if isinstance(rate, float) and ("dropout" in name or (name == "p" and "Drop" in type(module).__name__))
    ]
    try:
        for module, name, _ in rates:
            setattr(module, name, 0.0)
        with _NoDropout():
            yield
    finally:
        for module, name, rate in rates:
            setattr(module, name, rate)


def attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if isinstance(value, _PLAIN)}


@contextlib.contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Afterwards the buffers, attributes and random state are as they were."""
    modules = [(module, dict(vars(module)), dict(module._buffers.items())) for module in model.modules()]
    values = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        with randomness.preserved():
            yield
    finally:
        for module, before, buffers in modules:
            vars(module).clear()
            vars(module).update(before)
            for name, buffer in buffers.items():
                module._buffers[name] = buffer
        for buffer, value in values:
            buffer.data.copy_(value) if buffer.shape == value.shape else setattr(buffer, "data", value)


def batch_norms(model: nn.Module) -> dict[str, nn.Module]:
    return {
        path: module for path, module in model.named_modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)
    }


@contextlib.contextmanager
def steady(model: nn.Module, training: bool = True) -> Iterator[None]:
    """A trial without gradients, dropout or batch statistics, which are known to depend on the split."""
    with untouched(model), no_dropout(model), torch.no_grad():
        model.train(training)
        for module in batch_norms(model).values():
            module.eval()
        yield


def agree(one: Tensor, other: Tensor) -> bool:
    """Equal but for the rounding that another batch size brings."""
    if one.shape != other.shape:
        return False
    if not one.is_floating_point() or not one.numel():
        return torch.equal(one, other)
    tolerance = max(3e-5, 4 * torch.finfo(one.dtype).eps) * max(float(one.nan_to_num(0, 0, 0).abs().max()), 1e-3)
    return torch.allclose(one, other, rtol=0, atol=tolerance, equal_nan=True)
