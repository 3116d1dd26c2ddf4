"""Automatic optimization: the ordinary step, with the module's hooks between its parts."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainkit.data.sources.source import MicroBatch
from trainkit.engine.closure import step_by_closure
from trainkit.engine.engine import WeighedBatch
from trainkit.engine.gradients import Gradients
from trainkit.engine.state import Phase, TrainingState
from trainkit.engine.step import LossAndNorm
from trainkit.errors import TrainkitError
from trainkit.lightning.optimizers import OptimizerProxy
from trainkit.lightning.step import LightningStep
from trainkit.lightning.task import LightningTask
from trainkit.tasks.task import Result, Task

_SEE_GRADIENTS = "on_before_optimizer_step", "configure_gradient_clipping", "optimizer_step"


class AutomaticStep(LightningStep):
    def __init__(self, task: LightningTask, state: TrainingState) -> None:
        super().__init__(task, state)
        if state.loss_scale and (seeing := list(filter(task.listeners.have, _SEE_GRADIENTS))):
            raise TrainkitError(f"Under fp16, {seeing[0]} would see scaled gradients. Use trainer.precision=bf16.")
        self._gradients, self._optimizer = Gradients(state, self._forward), state.dense[0].optimizer
        if "configure_gradient_clipping" in task.overridden:
            self._gradients.clip_norm = None  # the hook is given the limit
        self._zeroed_in_step = 0
        self._old_grads: dict[Tensor, Tensor] = {}  # of the last step, for an `optimizer_zero_grad` of the module's own

    def train_phase(self, phase: Phase, batch: WeighedBatch, number: int, measure: bool) -> LossAndNorm:
        compute = functools.partial(self._compute, phase, batch, number)
        apply = functools.partial(self._apply, phase, number, measure)
        if "optimizer_step" in self.task.overridden and phase.task is self.task:
            outcome = self._by_optimizer_step(compute, apply)
        elif self.state.dense[0].needs_closure:
            outcome = step_by_closure(self.state, phase, number, functools.partial(self._closure, compute)), None
        else:
            outcome = compute(), apply()
        self.trainer.global_step += 1
        return outcome

    def _closure(self, compute: Callable[[], float]) -> float:
        loss = compute()
        self._announce_update()
        return loss

    def _by_optimizer_step(self, compute: Callable[[], float], apply: Callable[[], Tensor | None]) -> LossAndNorm:
        losses: list[float] = []
        norms: list[Tensor | None] = [None]

        def closure() -> Tensor:
            losses.append(compute())
            return torch.tensor(losses[-1])

        def update(closure: Callable[[], Any] | None) -> Any:
            loss = closure and closure()
            norms[0] = apply()
            return loss

        optimizer = OptimizerProxy(self._optimizer, update)
        self.task.model.optimizer_step(self.trainer.current_epoch, self.trainer.batch_index, optimizer, closure)
        if not losses:
            raise TrainkitError(
                "optimizer_step did not run its closure. Call optimizer.step(closure=optimizer_closure)."
            )
        return losses[0], norms[0]

    def _compute(self, phase: Phase, batch: WeighedBatch, number: int) -> float:
        if "optimizer_zero_grad" in self.task.overridden:
            parameters = (each for group in self._optimizer.param_groups for each in group["params"])
            self._old_grads = {each: each.grad for each in parameters if each.grad is not None}
        self.task.returned = []
        loss = self._gradients.compute(phase, batch, number)
        self.settle()
        if phase.task is self.task:
            self.whole_outputs["loss"] = loss  # which follows `task.weight` too
        self.task.log.rows = sum(each.rows for each in batch.own)
        self._announce_zero_grad()  # in a process without rows
        for parameter, zeros in self._old_grads.items():
            parameter.grad = zeros if parameter.grad is None else parameter.grad
        self.hooks.call_within_step("on_after_backward")
        return loss

    def _forward(self, task: Task, micro_batch: MicroBatch) -> Result:
        self.task.log.rows = micro_batch.rows
        with self.part(micro_batch, micro_batch.rows):
            result = self.engine.forward(task, micro_batch)
            self._announce_zero_grad()
            if result.has_loss:
                self.hooks.call_within_step("on_before_backward", result.loss)
        return result

    def _announce_zero_grad(self) -> None:
        """Once in a step, after its first forward pass, which is where Lightning clears the gradients."""
        if self._zeroed_in_step != self.task.log.batch:
            self._zeroed_in_step = self.task.log.batch
            self.hooks.call_within_step("on_before_zero_grad", self._optimizer)
            if "optimizer_zero_grad" in self.task.overridden:
                self._call_zero_grad()

    def _call_zero_grad(self) -> None:
        """The hook clears the last step's gradients. Any that it zeroes stay so, unless this step has new ones."""
        for parameter, grad in self._old_grads.items():
            parameter.grad = grad
        trainer = self.trainer
        self.hooks.call_within_step("optimizer_zero_grad", trainer.current_epoch, trainer.batch_index, self._optimizer)
        self._old_grads = {each: each.grad for each in self._old_grads if each.grad is not None}
        for parameter, grad in self._old_grads.items():
            parameter.grad = None
            if grad.any():
                raise TrainkitError(
                    "optimizer_zero_grad keeps gradients for the next step, but trainkit clears them in each. To "
                    "accumulate, multiply the batch size, and set trainer.micro_batches to that factor."
                )

    def _apply(self, phase: Phase, number: int, measure: bool) -> Tensor | None:
        self._announce_update()
        return self._gradients.apply(phase, number, measure)

    def _announce_update(self) -> None:
        self.hooks.call_within_step("on_before_optimizer_step", self._optimizer)
        self.hooks.call_within_step(
            "configure_gradient_clipping", self._optimizer, self.trainer.gradient_clip_val, None
        )
