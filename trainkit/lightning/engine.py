"""The engine with a LightningModule's hooks and schedulers, at the moments when Lightning's Trainer has them."""

import contextlib
import logging
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.callback import Run
from trainkit.checkpoint.reader import Checkpoint
from trainkit.data.sources.source import Batch, MicroBatch
from trainkit.engine.engine import Engine, Outcome, Phase, Stage, T, Training, Weighed
from trainkit.errors import TrainkitError, suggest
from trainkit.lightning import hooks
from trainkit.lightning.manual import Manual
from trainkit.lightning.optimizers import Lent
from trainkit.lightning.state import ModuleState
from trainkit.lightning.task import LightningTask
from trainkit.tasks.task import Moment, Result, joined

log = logging.getLogger(__name__)
_SEE_GRADIENTS = {"on_before_optimizer_step", "configure_gradient_clipping", "optimizer_step"}


class LightningEngine(Engine):
    task: LightningTask
    model: Any

    def take_over(self, checkpoint: Checkpoint | None, resumes: bool, cleanup: contextlib.ExitStack) -> None:
        """Become the module's trainer, once its weights are loaded. `checkpoint` is where they came from."""
        self._trainer, self._journal, self._cleanup = self.task.trainer, self.task.journal, cleanup
        self._trainer.is_probed = False
        self._state = cleanup.enter_context(ModuleState(self.task, self.world))
        self._run: Run | None = None
        self._has_zeroed, self._place_in_epoch = False, 0
        if checkpoint:
            with self.callback_context():
                self._state.load_own(checkpoint, resumes)

    def start_training(self, training: Training, kept_in_eval: list[nn.Module]) -> None:
        super().start_training(training, kept_in_eval)
        for module in self.was_in_eval:  # Lightning leaves each module in the mode that it was given in
            module.training = False
        self._trainer.optimizers = [each.optimizer for each in training.dense]
        if training.loss_scale and (seeing := self.task.own & _SEE_GRADIENTS):
            raise TrainkitError(f"Under fp16, {min(seeing)} would see scaled gradients. Use trainer.precision=bf16.")
        if self.task.is_manual:
            self.task.stepper = self._cleanup.enter_context(Manual(self, self.task, self._within_step))
        elif "configure_gradient_clipping" in self.task.own:
            training.clip_norm = None  # the hook is given the limit

    def follow(self, run: Run) -> None:
        self._run = run

    def begin(self, stage: Stage, batches_done: int = 0) -> None:
        self._enter("train" if stage in ("fit", "epoch") else stage, 0)
        if stage == "fit":
            self._state.has_begun, names = True, ["on_fit_start", "on_train_start"]
        elif stage == "epoch":
            self.task.batch_index, names = batches_done, ["on_train_epoch_start"]
        else:
            names = [f"on_{hooks.WORDS[stage]}_{each}" for each in ("model_eval", "start", "epoch_start")]
        # After a resume these run again, since they may set attributes that no checkpoint holds.
        with self._state.rewound(self.devices) if batches_done else contextlib.nullcontext():
            for name in names:
                self._hook(name)

    def _enter(self, stage: str, batch_index: int) -> None:
        if self._trainer.stage == "train":
            self._place_in_epoch = self.task.batch_index
        self._trainer.stage = self._journal.stage = stage
        self._journal.rows, self.task.batch_index = None, batch_index
        self._trainer.current_epoch = self._run.epoch if self._run else self._trainer.current_epoch

    def end(self, stage: Stage) -> dict[str, float]:
        if stage == "fit":
            self._enter("train", 0)
            self._hook("on_train_end")
            self._hook("on_fit_end")
            return {}
        name, self._journal.rows = "train" if stage == "epoch" else stage, None
        if stage == "epoch" and self._trainer.num_training_batches == math.inf:
            self._step_schedulers("epoch", plateaus=False)
        values = self._read_epoch(name) if stage == "epoch" else self._journal.read_step(name) | self._read_epoch(name)
        self._hook(f"on_{hooks.WORDS[name]}_epoch_end")
        values |= self._read_epoch(name)
        self._journal.reset_metrics()
        if stage == "epoch":
            self._step_schedulers("epoch", plateaus=True)
        else:
            self._hook(f"on_{hooks.WORDS[name]}_end")
            self._enter("train", self._place_in_epoch)
            if losses := [values[each] for each in (f"{name}_loss", f"{name}_loss_epoch") if each in values]:
                values.setdefault(f"{name}/loss", losses[-1])
        return self._written(values)

    def _read_epoch(self, stage: str) -> dict[str, float]:
        with self.routed():
            return self._journal.read_epoch(stage)

    def _written(self, values: dict[str, float]) -> dict[str, float]:
        unwritten = self._journal.unwritten - {self.task.config.trainer.monitor}
        return {name: value for name, value in values.items() if name not in unwritten}

    def train_batch(self, batch: Weighed, step: int, measure: bool = False) -> Outcome:
        task, trainer, own = self.task, self._trainer, self._own_or_borrowed(batch.own)
        has_hooks = {"on_train_batch_start", "on_train_batch_end"} & task.own
        fields, rows = (
            joined([each.fields for each in own]) if has_hooks else None,
            sum(each.rows for each in batch.own),
        )
        trainer.is_last_batch = task.batch_index + 1 == trainer.num_training_batches
        self._journal.batch, self._journal.rows, self._has_zeroed = step, rows, False
        if self._hook("on_train_batch_start", fields, task.batch_index) == -1:
            raise TrainkitError("on_train_batch_start gave -1, but an epoch cannot end early. Use trainer.max_steps.")
        outcome = super().train_batch(batch._replace(own=own) if task.is_manual else batch, step, measure)
        self._step_schedulers("step", plateaus=False)
        if trainer.is_last_batch:
            self._step_schedulers("epoch", plateaus=False)
        self._journal.rows = rows
        self._hook("on_train_batch_end", task.returned, fields, task.batch_index)
        self._step_schedulers("step", plateaus=True)
        task.batch_index += 1
        self._journal.rows = None
        return outcome

    def _own_or_borrowed(self, own: Batch) -> Batch:
        """Hooks may change weights, so a process without rows in this batch runs them too, with another's."""
        if self.world.size == 1 or not self.world.sum(not own)[0]:
            return own
        everyones = self.world.gather(own)
        return own or next(filter(None, everyones))

    def _take_phase(self, phase: Phase, batch: Weighed, step: int, measure: bool) -> tuple[float, Tensor | None]:
        if isinstance(manual := self.task.stepper, Manual):
            self.task.moment = Moment(step - 1)
            return manual.take(batch, step, lambda part: self._forward(self.task, part, training=True)), None
        if "optimizer_step" in self.task.own and phase.task is self.task:
            outcome = self._by_own_optimizer_step(phase, batch, step, measure)
        else:
            outcome = super()._take_phase(phase, batch, step, measure)
        self._trainer.global_step += 1
        return outcome

    def _by_own_optimizer_step(
        self, phase: Phase, batch: Weighed, step: int, measure: bool
    ) -> tuple[float, Tensor | None]:
        losses: list[float] = []
        norms: list[Tensor | None] = [None]

        def closure() -> Tensor:
            losses.append(self.compute_gradients(phase, batch, step))
            return torch.tensor(losses[-1])

        def update(closure: Callable[[], Any] | None) -> Any:
            loss = closure and closure()
            norms[0] = self.update(phase, step, measure)
            return loss

        optimizer = Lent(self._trainer.optimizers[0], update)
        self.model.optimizer_step(self._trainer.current_epoch, self.task.batch_index, optimizer, closure)
        if not losses:
            raise TrainkitError(
                "optimizer_step did not run its closure. Call optimizer.step(closure=optimizer_closure)."
            )
        return losses[0], norms[0]

    def compute_gradients(self, phase: Phase, batch: Weighed, step: int) -> float:
        loss = super().compute_gradients(phase, batch, step)
        self._journal.rows = sum(each.rows for each in batch.own)
        self._before_backward()  # in a process without rows
        self._within_step("on_after_backward")
        return loss

    def update(self, phase: Phase, step: int, measure: bool = False) -> Tensor | None:
        optimizer, limit = self._trainer.optimizers[0], self._trainer.gradient_clip_val
        self._within_step("on_before_optimizer_step", optimizer)
        self._within_step("configure_gradient_clipping", optimizer, limit, None)
        return super().update(phase, step, measure)

    def _forward(self, function: Callable[[Any], T], micro_batch: MicroBatch, training: bool) -> T:
        if not (training and self.task.is_manual):
            self._journal.rows = micro_batch.rows
        result = super()._forward(function, micro_batch, training)
        if training and not self.task.is_manual and isinstance(result, Result):
            self._before_backward()
            if result.has_loss:
                self._within_step("on_before_backward", result.loss)
        return result

    def _before_backward(self) -> None:
        if not self._has_zeroed:
            self._has_zeroed = True
            self._within_step("on_before_zero_grad", self._trainer.optimizers[0])

    def _end_eval_batch(self) -> None:
        super()._end_eval_batch()
        self.task.batch_index += 1
        self._journal.batch, self._journal.rows = self.task.batch_index, None

    def _step_schedulers(self, interval: str, plateaus: bool) -> None:
        count = 1 + (self.task.batch_index if interval == "step" else self._trainer.current_epoch)
        for config in () if self.task.is_manual else self._trainer.lr_scheduler_configs:
            if (config.interval, config.reduce_on_plateau) != (interval, plateaus) or count % config.frequency:
                continue
            known = self._trainer.callback_metrics
            if plateaus:
                self._journal.read_step("train", keep=True)
            if not plateaus or config.monitor in known:
                self.model.lr_scheduler_step(
                    config.scheduler, known[config.monitor] if plateaus and config.monitor else None
                )
            elif config.strict:
                raise TrainkitError(
                    f"A scheduler of configure_optimizers monitors {config.monitor}, which has not been logged yet. "
                    f"{suggest(config.monitor, known, 'logged values')}"
                )

    def _hook(self, name: str, *arguments: Any) -> Any:
        returned = None
        if name in self.task.own:
            with self.callback_context():
                returned = hooks.call(getattr(self.model, name), *arguments)
        if self._trainer.should_stop and self._run:
            self._run.stop()
        return returned

    def _within_step(self, name: str, *arguments: Any) -> None:
        if name in self.task.own:
            with self.routed():
                hooks.call(getattr(self.model, name), *arguments)

    def step_values(self) -> dict[str, float]:
        return super().step_values() | self._written(self._journal.read_step("train"))

    def state_dict(self) -> dict[str, Any]:
        self._enter("train", self.task.batch_index)
        with self.callback_context():
            return super().state_dict() | {"lightning": self._state.state_dict()}

    def load_state_dict(self, saved: dict[str, Any], decode: Callable[[Any], Any]) -> None:
        super().load_state_dict(saved, decode)
        if "lightning" in saved:
            self._state.load_state_dict(decode(saved["lightning"]))
