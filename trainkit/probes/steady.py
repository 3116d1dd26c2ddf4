"""Running a model so that its results can be compared: without dropout or batch statistics."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainkit.internals import pytorch

T = TypeVar("T")
_RATE_SLOTS = {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10}


class _NoDropout(TorchFunctionMode):
    """Turns off functional dropout, which setting a module's rate does not reach."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), pytorch.all_keywords(func, kwargs)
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


class NoNoise(TorchFunctionMode):
    """Gives a fixed number in place of each random one, so that a row's result does not depend on its place."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").removesuffix("_like").rstrip("_")
        result = func(*args, **pytorch.all_keywords(func, kwargs))
        if name in (
            "rand",
            "randn",
            "uniform",
            "exponential",
            "standard_normal",
            "bernoulli",
            "randint",
            "multinomial",
        ):
            return result.fill_(1 if name == "bernoulli" else 0.6 if result.is_floating_point() else 0)
        if name == "normal":
            means = [each for each in args[:1] if isinstance(each, Tensor) and each is not result]
            return result.copy_(means[0]) if means else result.fill_(0.6)
        return result.sort().values if name == "randperm" else result


@contextlib.contextmanager
def no_dropout(model: nn.Module) -> Iterator[None]:
    """Turn dropout off. Modules' rates are zeroed too, since replicas run on threads that a mode does not reach."""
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


def steadily(model: nn.Module, work: Callable[[], T]) -> T:
    """Run `work` without dropout or batch statistics, which are known to depend on the split.

    It runs without gradients too, unless it fails that way, as a model does that differentiates its own output.
    """
    for module in model.modules():
        if isinstance(module, pytorch.BatchNorm):
            module.eval()
    with no_dropout(model):
        with contextlib.suppress(RuntimeError), torch.no_grad():
            return work()
        return work()


def agree(one: Tensor, other: Tensor) -> bool:
    """Equal but for the rounding that another batch size brings."""
    if one.shape != other.shape:
        return False
    if not one.is_floating_point() or not one.numel():
        return torch.equal(one, other)
    tolerance = max(3e-5, 4 * torch.finfo(one.dtype).eps) * max(float(one.nan_to_num(0, 0, 0).abs().max()), 1e-3)
    return torch.allclose(one, other, rtol=0, atol=tolerance, equal_nan=True)
