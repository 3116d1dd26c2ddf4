"""Batch norm by the statistics of all processes' rows. Torch's SyncBatchNorm replaces the module, and needs a card."""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainkit.base.wrappers import Call, Level, Wrapper, wrap
from trainkit.config.paths import label
from trainkit.internals import pytorch
from trainkit.parallel.lockstep import Lockstep


class SharedStatistics(contextlib.ExitStack):
    """Wraps a model's batch norms until it is closed."""

    def __init__(self, model: nn.Module, lockstep: Lockstep) -> None:
        super().__init__()
        self._model, self._lockstep = model, lockstep
        self._wrapped: set[nn.Module] = set()
        self.cover_new_modules()

    def cover_new_modules(self) -> None:
        for path, module in self._model.named_modules():
            if isinstance(module, pytorch.BatchNorm) and module not in self._wrapped:
                self._wrapped.add(module)
                self.callback(wrap(module, _Shared(label(path), self._lockstep)))
                self._lockstep.in_training = True
                self._lockstep.in_scoring |= module.running_mean is None


class _Shared(Wrapper, TorchFunctionMode):
    """Replaces only the module's call of `F.batch_norm`, so that a subclass's own code runs as ever."""

    level = Level.BATCH_NORM

    def __init__(self, path: str, lockstep: Lockstep) -> None:
        super().__init__()
        self._path, self._lockstep = path, lockstep

    @torch.compiler.disable  # type: ignore[misc]
    def __call__(self, call: Call, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._lockstep.is_running:
            return call(*args, **kwargs)
        with self:
            if type(module).forward is nn.SyncBatchNorm.forward:
                return pytorch.BatchNorm.forward(module, *args, **kwargs)
            return call(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm and kwargs["training"]:
            return self._normalise(*args, *(kwargs[name] for name in ("weight", "bias", "momentum", "eps")))
        return func(*args, **kwargs or {})

    def _normalise(
        self,
        inputs: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        momentum: float,
        eps: float,
    ) -> Tensor:
        x = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
        count = 0 if self._lockstep.is_padding else x.numel() // x.shape[1]
        total = self._lockstep.meet(self._path, count)
        if total == 1:
            raise ValueError(f"Expected more than 1 value per channel when training, got input size {x.shape}")
        own = _moments(x) * (count / max(total, 1))
        mean, mean_square = _Sum.apply(own, self._lockstep, self._path)
        variance = (mean_square - mean.square()).clamp(min=0)
        if running_mean is not None and running_var is not None and total:
            running_mean.data.lerp_(mean.detach().to(running_mean), momentum)
            running_var.data.lerp_((variance.detach() * (total / (total - 1))).to(running_var), momentum)
        shape = -1, *[1] * (x.dim() - 2)
        scale = (variance + eps).rsqrt().to(x.dtype)
        y = (x - mean.to(x.dtype).view(shape)) * (scale if weight is None else scale * weight).view(shape)
        return (y if bias is None else y + bias.view(shape)).to(inputs.dtype)


def _moments(x: Tensor) -> Tensor:
    """Each channel's mean and mean square. They have 64 bits, since the variance is their difference."""
    axes = [0, *range(2, x.dim())]
    if not x.numel():
        return x.sum(axes).double().expand(2, -1)
    variance, mean = (each.double() for each in torch.var_mean(x, axes, correction=0))
    return torch.stack([mean, variance + mean.square()])


class _Sum(torch.autograd.Function):
    """The sum over the processes. Each one's loss depends on it, so its gradient is such a sum too."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, lockstep: Lockstep, place: str) -> Tensor:
        ctx.lockstep, ctx.place = lockstep, f"the gradient of {place}"
        return lockstep.sum(own)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        ctx.lockstep.meet(ctx.place)
        return _Sum.apply(gradient, ctx.lockstep, ctx.place), None, None
