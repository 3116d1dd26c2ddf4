"""The two halves that steps are made of: computing a batch's gradients, and applying them."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from trainkit.base import norms
from trainkit.base.transfers import PendingScalar
from trainkit.data.sources.source import MicroBatch
from trainkit.engine.accumulator import Accumulator
from trainkit.engine.engine import WeighedBatch
from trainkit.engine.shares import Shares
from trainkit.engine.state import Phase, TrainingState
from trainkit.errors import TrainkitError
from trainkit.tasks.task import BatchInfo, Result, Task, watched
from trainkit.tasks.terms import count_of


class Gradients:
    def __init__(self, state: TrainingState, forward: Callable[[Task, MicroBatch], Result] | None = None) -> None:
        """`forward` takes the place of the engine's."""
        self._state, self._engine, self._forward = state, state.engine, forward or state.engine.forward
        self.clip_norm = state.clip_norm
        self._are_on_host = any(each.is_cpu and each.requires_grad for each in self._engine.model.parameters())

    def compute(self, phase: Phase, batch: WeighedBatch, number: int) -> float:
        """Leave the whole batch's gradient in every process, and return its loss."""
        engine, is_watched = self._engine, phase.task.weighting.is_watched
        if engine.world.size > 1 or len(batch.parts) > 1:
            with self._state.hooks.put_off():
                loss = (self._by_terms if is_watched else self._by_shares)(phase, batch, number)
        else:
            loss = self._by_shares(phase, batch, number)
            if is_watched and math.isnan(loss):  # it may be a mean over nothing, as when no row has a label
                loss = self._by_terms(phase, batch, number, is_strict=False)
        engine.finite.loss(loss, number)
        self._state.buffers.check(number, phase.reducer.may_buffers_differ)
        return loss

    def _by_shares(self, phase: Phase, batch: WeighedBatch, number: int) -> float:
        """For a loss whose weights are known before the forward pass."""
        task, losses = phase.task, []

        def weighted_loss(micro_batch: MicroBatch, share: float) -> Tensor:
            result = self._forward(task, micro_batch)
            if share:
                losses.append((PendingScalar(result.loss), share))
            if share and result.scalars:
                weight = micro_batch.rows / batch.rows if task.weighting.is_sum else share
                phase.logged.add_scaled(result.scalars, share, weight)
            return result.loss if share == 1 else result.loss.float() * share

        self._run_passes(phase, batch, number, weighted_loss)
        return phase.reducer.reduce(sum([loss.read() * share for loss, share in losses]))

    def _by_terms(self, phase: Phase, batch: WeighedBatch, number: int, is_strict: bool = True) -> float:
        """For a loss whose forward pass must show what it is a mean over."""
        engine = self._engine
        shares = Shares(engine.world, batch.rows, number, is_strict and engine.splits_exactly, engine.tested)

        def agree() -> None:
            if engine.world.size > 1:
                engine.tables.end_forward()  # or a process that still wants rows would wait for this one
                shares.agree()

        def weighted_loss(micro_batch: MicroBatch, _: float) -> Tensor:
            mixing = shares.mixing(micro_batch.rows)
            result = watched(engine.model, micro_batch.rows, self._forward, phase.task, micro_batch, mixing=mixing)
            terms = result.terms.get("loss", ())
            if shares.add(terms, micro_batch.rows) == 1:
                if engine.lockstep.is_running:
                    engine.lockstep.meet("the end of the forward pass")
                agree()
            for name, value in result.scalars.items() if micro_batch.rows else ():
                phase.logged.add_mean(name, value, count_of(result.terms[name], count_of(terms, micro_batch.rows)))
            return shares.weighted(result.loss, terms, micro_batch.rows)

        if not batch.parts and not batch.padding:
            agree()
        self._run_passes(phase, batch, number, weighted_loss)
        loss, factor = shares.settle()
        loss = phase.reducer.reduce(loss)
        if not factor:
            phase.optimizers.zero_grad()
        elif not math.isclose(factor, 1, rel_tol=1e-12):
            self._multiply(phase, factor)
        return loss

    def _multiply(self, phase: Phase, factor: float) -> None:
        gradients = [
            grad for each in self._state.dense if each.key in phase.optimizers.named for grad in each.gradients()
        ]
        if "tables" in phase.optimizers.named:
            gradients += [each.grad for each in self._engine.tables.merged().values() if each.grad is not None]
        norms.multiply(gradients, factor)

    def _run_passes(
        self, phase: Phase, batch: WeighedBatch, number: int, weighted_loss: Callable[[MicroBatch, float], Tensor]
    ) -> None:
        tables, lockstep, loss_scale = self._engine.tables, self._engine.lockstep, self._state.loss_scale
        parts = [*batch.parts, *[(each, 0.0) for each in batch.padding]] if batch.padding else batch.parts
        last = len(parts) - 1

        def forward(index: int) -> Tensor:
            lockstep.is_padding = index >= len(batch.parts)
            loss = weighted_loss(*parts[index])
            if index in (0, last):
                self._state.buffers.look()
            if lockstep.is_running:
                lockstep.meet("the loss")
            if index == last:
                tables.end_forward()
            return loss.float() * loss_scale.value if loss_scale else loss

        def backward(index: int, loss: Tensor) -> None:
            phase.reducer.before_backward(index == last)
            if loss.requires_grad:
                tables.backward(loss)
            if lockstep.is_running:
                lockstep.meet("the end of the backward pass", is_backward=True)

        self._state.keep_in_eval()
        self._state.buffers.start()
        phase.optimizers.zero_grad()
        phase.reducer.before_forward()
        phase.logged, phase.task.batch_info = Accumulator(), BatchInfo(number - 1, batch.whole)
        try:
            phase.pass_order(len(parts), forward, backward)
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise TrainkitError(
                f"A batch norm got a single row in step {number}, and cannot train on that. The batch has {batch.rows} "
                f"rows in {len(parts)} passes. Choose a data.batch_size and trainer.micro_batches that leave each pass "
                "two or more, also in the epoch's last batch."
            ) from error
        if not parts:  # a process without rows still serves the others
            tables.end_forward()
        tables.end_backward()

    def apply(self, phase: Phase, number: int, measure: bool = False) -> Tensor | None:
        """Clip, check and apply the gradients. Returns their norm, if it was needed or `measure` asks for it."""
        loss_scale, norm, scale = self._state.loss_scale, None, None
        phase.reducer.before_update()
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
