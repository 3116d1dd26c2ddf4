"""The two halves that steps are made of: computing a batch's gradients, and applying them."""

from collections.abc import Callable

import torch
from torch import Tensor

from trainkit.base.transfers import PendingScalar
from trainkit.data.sources.source import MicroBatch
from trainkit.engine.accumulator import Accumulator
from trainkit.engine.engine import WeighedBatch
from trainkit.engine.state import Phase, TrainingState
from trainkit.tasks.task import BatchInfo, Result, Task


class Gradients:
    def __init__(self, state: TrainingState, forward: Callable[[Task, MicroBatch], Result] | None = None) -> None:
        """`forward` takes the place of the engine's."""
        self._state, self._engine, self._forward = state, state.engine, forward or state.engine.forward
        self.clip_norm = state.clip_norm
        self._are_on_host = any(each.is_cpu and each.requires_grad for each in self._engine.model.parameters())

    def compute(self, phase: Phase, batch: WeighedBatch, number: int) -> float:
        """Leave the whole batch's gradient in every process, and return its loss."""
        task, tables, loss_scale, last = phase.task, self._engine.tables, self._state.loss_scale, len(batch.parts) - 1
        losses = []

        def forward(index: int) -> Tensor:
            micro_batch, share = batch.parts[index]
            result = self._forward(task, micro_batch)
            losses.append((PendingScalar(result.loss), share))
            if result.scalars:
                weight = micro_batch.rows / batch.rows if task.weighting.is_sum else share
                phase.logged.add_scaled(result.scalars, share, weight)
            if index == last:
                tables.end_forward()
            factor = share * loss_scale.value if loss_scale else share
            return result.loss if factor == 1 else result.loss.float() * factor

        def backward(index: int, loss: Tensor) -> None:
            phase.reducer.before_backward(index == last)
            if loss.requires_grad:
                tables.backward(loss)

        self._state.keep_in_eval()
        phase.optimizers.zero_grad()
        phase.logged, task.batch_info = Accumulator(), BatchInfo(number - 1, batch.whole)
        phase.pass_order(len(batch.parts), forward, backward)
        if not batch.parts:  # a process without rows still serves the others
            tables.end_forward()
        tables.end_backward()
        total = phase.reducer.reduce(sum([loss.read() * share for loss, share in losses]))
        self._engine.finite.loss(total, number)
        return total

    def apply(self, phase: Phase, number: int, measure: bool = False) -> Tensor | None:
        """Clip, check and apply the gradients. Returns their norm, if it was needed or `measure` asks for it."""
        loss_scale, norm, scale = self._state.loss_scale, None, None
        if self.clip_norm or loss_scale or measure:
            norm, scale = self._norm_and_scale(phase.optimizers.norm())
            if loss_scale and loss_scale.skips(norm):
                return norm
        if unchecked := phase.optimizers.unchecked_gradients():
            has_waited = measure or bool(loss_scale) or self._engine.world.size > 1
            self._engine.finite.gradients(unchecked, number, wait=has_waited)
        phase.optimizers.step(scale)
        phase.reducer.after_update()
        return norm

    def _norm_and_scale(self, norm: Tensor) -> tuple[Tensor, Tensor | None]:
        """The norm without the loss scale, and the factor that undoes that scale and clips."""
        clip_norm, loss_scale = self.clip_norm, self._state.loss_scale
        if (clip_norm or loss_scale) and self._are_on_host:
            norm = norm.cpu()  # once, rather than for each of its users
        unscale = 1 / loss_scale.value if loss_scale else 1.0
        if clip_norm:
            return norm * unscale, (clip_norm / (norm * unscale + 1e-6)).clamp(max=1) * unscale
        return norm * unscale, torch.tensor(unscale) if loss_scale else None
