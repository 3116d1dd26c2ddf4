"""One optimizer step."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainkit.base.devices import CPU
from trainkit.data.source import Batch, Piece
from trainkit.errors import TrainkitError
from trainkit.parallel.ddp import Replication
from trainkit.trainer.optimization import Optimization
from trainkit.trainer.placed import Placed

_ALONE = contextlib.nullcontext(lambda compute: compute())


@dataclass
class LossScale:
    """fp16 gradients underflow unless the loss is scaled up. The rule is that of torch's GradScaler."""

    value: float = 65536.0
    good_steps: int = 0

    def overflowed(self, norm: Tensor) -> bool:
        """Whether to skip this step. The scale then halves, and it doubles after a long run of good ones."""
        overflowed = not math.isfinite(norm)
        self.good_steps = 0 if overflowed else self.good_steps + 1
        if overflowed:
            self.value /= 2
        elif self.good_steps == 2000:
            self.value, self.good_steps = self.value * 2, 0
        return overflowed


class Step:
    def __init__(
        self, placed: Placed, optimization: Optimization, replication: Replication | None, clip_norm: float | None
    ) -> None:
        self.placed = placed
        self.optimization = optimization
        self.replication = replication
        self.clip_norm = clip_norm
        self.loss_scale = LossScale() if placed.precision == torch.float16 else None
        self.norm: Tensor | None = None  # of the last step's gradients, if it was needed

    def __call__(self, batch: Batch, shares: list[float], number: int, measure: bool) -> float:
        """Train on this process's pieces of a batch, and return the whole batch's loss."""
        if self.optimization.needs_closure:
            return self._with_closure(batch, shares, number)
        loss = self.gradients(batch, shares, number)
        scale = None
        if self.clip_norm or self.loss_scale or measure:
            scale, self.norm = self._scale()
            if self.loss_scale and self.loss_scale.overflowed(self.norm):
                return loss
        self.optimization.step(scale)
        if self.replication:
            self.replication.share_buffers()
        return loss

    def gradients(self, batch: Batch, shares: list[float], number: int) -> float:
        """Leave the whole batch's gradient in every process. `shares` are the pieces' parts of its loss."""
        tables, replication = self.placed.tables, self.replication
        boost = self.loss_scale.value if self.loss_scale else 1
        work: list[Any] = [each for each in zip(batch, shares, strict=True) if each[1]] or [(None, 0)]
        self.optimization.zero_grad()
        losses = []
        for index, (piece, share) in enumerate(work, 1):
            with replication.accumulating(index == len(work)) if replication else _ALONE as through:
                loss = through(functools.partial(self._loss, piece, share * boost * self.placed.world.size))
                losses.append(_send_to_host(loss))
                if index == len(work):
                    tables.after_forward()
                if loss.requires_grad:
                    loss.backward()
        tables.after_backward()
        value = sum([read() for read in losses]) / boost
        return _finite(replication.reduce(value) if replication else value, number)

    def _loss(self, piece: Piece | None, factor: float) -> Tensor:
        """Ranks' gradients are averaged, so a `factor` has the number of ranks in it."""
        if piece is None:  # a process without rows still takes part in the exchanges
            return torch.zeros(())
        loss = self.placed.forward(piece.fields).loss
        return loss if factor == 1 else loss.float() * factor

    def _scale(self) -> tuple[Tensor | None, Tensor]:
        """The factor that undoes the loss scale and clips, and the norm over all devices, tables and processes."""
        norm, rows = self.optimization.norm()
        if self.placed.tables.exchange:
            rows = torch.tensor(self.placed.world.sum(0.0 if rows is None else float(rows) ** 2)[0] ** 0.5)
        if rows is not None:
            norm = torch.hypot(norm, rows.to(norm.device))
        if (self.clip_norm or self.loss_scale) and len(self.placed.devices) > 1 and self._has_host_gradients:
            norm = norm.cpu()  # once, rather than for each of its users
        unscale = 1 / self.loss_scale.value if self.loss_scale else 1.0
        if self.clip_norm:
            return (self.clip_norm / (norm * unscale + 1e-6)).clamp(max=1) * unscale, norm * unscale
        return torch.tensor(unscale) if self.loss_scale else None, norm * unscale

    @functools.cached_property
    def _has_host_gradients(self) -> bool:
        return any(each.device == CPU and each.requires_grad for each in self.placed.model.parameters())

    def _with_closure(self, *arguments: Any) -> float:
        """For optimizers, such as L-BFGS, that compute the loss several times in a step."""
        losses = []

        def closure() -> Tensor:
            losses.append(self.gradients(*arguments))
            return torch.tensor(losses[-1])

        self.optimization.step(closure=closure)
        return losses[0]


def _finite(loss: float, step: int) -> float:
    if not math.isfinite(loss):
        raise TrainkitError(
            f"The loss is {loss} at step {step}, so training stopped before that reached the weights. "
            "Lower optimizer.lr, set trainer.clip_norm, or look for extreme values in the data."
        )
    return loss


def _send_to_host(loss: Tensor) -> Callable[[], Any]:
    """Start copying a loss. Reading it later waits only for the forward pass, with the backward pass already queued."""
    if loss.device.type not in ("cuda", "sim"):
        return loss.detach().tolist
    arriving = loss.detach().to("cpu", non_blocking=True)
    arrived = torch.cuda.current_stream(loss.device).record_event() if loss.is_cuda else None

    def read() -> Any:
        if arrived:
            arrived.synchronize()
        return arriving.tolist()

    return read
