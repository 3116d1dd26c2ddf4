"""Calls the hooks of a LightningModule and its callbacks, and its schedulers, when Lightning's Trainer does."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from trainkit.base import randomness
from trainkit.callback import Run
from trainkit.errors import TrainkitError, suggest
from trainkit.lightning import callbacks, hooks, loggers
from trainkit.lightning.moment import Moment, groups_kept
from trainkit.lightning.state import ModuleState
from trainkit.tasks.task import PlacedModel, Stage


class StageHooks:
    def __init__(self, state: ModuleState, engine: PlacedModel, after_batches: Callable[[], None]) -> None:
        """`after_batches` is called when a validation or test has had its last batch."""
        self.state, self._trainer, self._log, self._engine = state, state.trainer, state.log, engine
        self._model, self._listeners, self._after_batches = state.trainer.model, state.listeners, after_batches
        self._run: Run | None = None
        self._place_in_epoch = 0  # kept during a validation
        self._modes = _modes_of(self._model)  # before a validation, and then at its end
        self._scored = "val"
        self._before_scoring: Moment | None = None  # in a fit, where a signal may cut a validation short

    def on_stage_start(self, run: Run, stage: Stage, batches_done: int) -> None:
        self._run, self._trainer.logged_step = run, run.step
        if stage == "fit":
            self._begin_fit()
        elif stage == "epoch":
            self._begin_epoch(run.epoch, batches_done)
        elif stage == "skipped batch":
            self.begin_batch(run.step + 1)
            self.end_batch(None, None, is_skipped=True)
        elif stage == "end of data":
            self._trainer.note_end_of_data()
        elif stage == "scoring":
            self._prepare_for_scoring()
        else:
            self._begin_scoring(stage, run.step)

    def on_stage_end(self, run: Run, stage: Stage) -> dict[str, float]:
        if stage == "epoch":
            return self._end_epoch(run.step)
        if stage == "fit":
            self._enter("train", 0)
            self.call("on_train_end")
            self.call("on_fit_end")
        elif stage == "scoring":
            self._after_scoring(run)
        elif stage == "cut scoring" and self._before_scoring is not None:  # the resumed run will begin it again
            self._before_scoring.close()
        elif stage in hooks.WORDS:
            return self._end_scoring(stage)
        return {}

    def _enter(self, stage: str, batch_index: int) -> None:
        if self._trainer.stage == "train":
            self._place_in_epoch = self._trainer.batch_index
        self._trainer.stage = self._log.stage = stage
        self._log.rows, self._trainer.batch_index = None, batch_index
        if self._run:
            self._trainer.current_epoch = self._run.epoch

    # After a resume the start hooks run again, since they may set attributes that no checkpoint holds.

    def _begin_fit(self) -> None:
        self._enter("train", 0)
        is_repeated = self.state.begun_epoch is not None
        with self._undone("on_fit_start", "on_train_start") if is_repeated else contextlib.nullcontext():
            self.call("on_fit_start")
            self._log_hyperparameters()
            self.call("on_train_start")
        with self._engine.callback_context():
            self.state.after_start_hooks(self._listeners.are_users("on_fit_start", "on_train_start"))
        if not is_repeated:
            self.state.begun_epoch = -1
        elif callbacks.have_lost_patience(self._trainer.callbacks) and self._run:
            self._run.stop()

    def _begin_epoch(self, epoch: int, batches_done: int) -> None:
        self._enter("train", batches_done)
        with contextlib.ExitStack() as stack:
            if self._listeners.have("on_train_epoch_start") and (batches_done or self.state.begun_epoch == epoch):
                # Checkpoints without `begun_epoch` do not say what was frozen, so there the hooks must.
                for each in self._model.parameters() if self.state.begun_epoch == epoch else ():
                    stack.callback(each.requires_grad_, each.requires_grad)
                stack.enter_context(self._undone("on_train_epoch_start", has_started=True))
                stack.enter_context(self._trainer.loggers_muted())
                stack.enter_context(warnings.catch_warnings(action="ignore"))  # that the optimizer has the parameters
            self.call("on_train_epoch_start")
        self.state.begun_epoch = epoch
        self._trainer.count_batches_again()

    @contextlib.contextmanager
    def _undone(self, *names: str, has_started: bool = False) -> Iterator[None]:
        with randomness.preserved(self._engine.devices):
            with self._engine.callback_context():
                moment = Moment(self.state)
                moment.add_schedules()
                if is_users := self._listeners.are_users(*names):
                    moment.add_weights()
                if has_started:  # before that, hooks cannot be asked for their state
                    moment.add_own_state(with_entries=is_users)
            with contextlib.ExitStack() as stack:
                for optimizer in self._trainer.optimizers:
                    stack.enter_context(groups_kept(optimizer))
                yield
            with self._engine.callback_context():
                moment.close()

    def _log_hyperparameters(self) -> None:
        if self._trainer.given_loggers:
            with self._engine.callback_context():
                loggers.log_hyperparameters(self._trainer)

    def begin_batch(self, number: int) -> None:
        trainer = self._trainer
        trainer.batch_index = self._run.batch - 1 if self._run else 0
        trainer.ends_epoch = trainer.batch_index + 1 == trainer.num_training_batches
        trainer.logged_step, self._log.batch = number - 1, number

    def end_batch(self, outputs: Any, batch: Any, is_skipped: bool = False) -> None:
        trainer = self._trainer
        self.step_schedulers("step", plateaus=False)
        if trainer.ends_epoch:
            self.step_schedulers("epoch", plateaus=False)
        self.call("on_train_batch_end", outputs, batch, trainer.batch_index)
        if trainer.given_loggers and trainer.logs_this_step:
            loggers.log_values(trainer, self._log.for_loggers(self._log.read_step("train", keep=True)))
        if not trainer.validates_after(None if is_skipped else trainer.logged_step + 1, trainer.batch_index + 1):
            self.step_schedulers("step", plateaus=True)
        trainer.batch_index += 1
        self._log.rows = None

    def _end_epoch(self, step: int) -> dict[str, float]:
        self._log.rows, self._trainer.logged_step = None, step
        if self._trainer.num_training_batches == math.inf:
            self.step_schedulers("epoch", plateaus=False)
        values = self._read_epoch("train")
        for monitoring in (False, True):
            self.call("on_train_epoch_end", monitoring=monitoring)
            values |= self._read_epoch("train")
        self._log.reset_metrics()
        self.step_schedulers("epoch", plateaus=True)
        self._trainer.logged_step = step - 1
        loggers.log_values(self._trainer, self._log.for_loggers(values))
        return self._log.to_write(values)

    def _prepare_for_scoring(self) -> None:
        if self.state.begun_epoch is not None:
            self._before_scoring = Moment(self.state) if self._listeners.allow_cutting_validation() else None
            self._enter("val", 0)
            self.call("on_validation_model_zero_grad")
        self._modes = _modes_of(self._model)

    def _after_scoring(self, run: Run) -> None:
        if self._listeners.have(name := f"on_{hooks.WORDS[self._scored]}_model_train"):
            _set_modes(self._modes)  # the hook decides, in place of going back to the modes of before
            self._enter(self._scored, 0)
            self.call(name)
            self._enter("train", self._place_in_epoch)
        if self.state.begun_epoch is not None and self._trainer.validates_after(run.step, run.batch):
            self.step_schedulers("step", plateaus=True, batches=run.batch)
        self._before_scoring = None

    def _begin_scoring(self, stage: str, step: int) -> None:
        self._enter(stage, 0)
        self._scored, word = stage, hooks.WORDS[stage]
        if self.state.begun_epoch is None:
            self._log_hyperparameters()
        else:
            self._trainer.logged_step = max(step - 1, 0)
        if self._listeners.have(f"on_{word}_model_eval"):
            _set_modes(self._modes)  # the hook decides, in place of `eval()`
        for moment in ("model_eval", "start", "epoch_start"):
            self.call(f"on_{word}_{moment}")

    def _end_scoring(self, stage: str) -> dict[str, float]:
        self._after_batches()
        self._log.rows, self._trainer.has_validated, word = None, True, hooks.WORDS[stage]
        values = self._log.read_step(stage) | self._read_epoch(stage)
        self.call(f"on_{word}_epoch_end")
        values |= self._read_epoch(stage)
        self._log.reset_metrics()
        loggers.log_values(self._trainer, self._log.for_loggers(values))
        self.call(f"on_{word}_end")
        self._modes = _modes_of(self._model)
        self._enter("train", self._place_in_epoch)
        if losses := [values[each] for each in (f"{stage}_loss", f"{stage}_loss_epoch") if each in values]:
            values.setdefault(f"{stage}/loss", losses[-1])
        return self._log.to_write(values)

    def _read_epoch(self, stage: str) -> dict[str, float]:
        with self._engine.routed():
            return self._log.read_epoch(stage)

    def step_schedulers(self, interval: str, plateaus: bool, batches: int | None = None) -> None:
        count = batches or 1 + (self._trainer.batch_index if interval == "step" else self._trainer.current_epoch)
        for config in self._trainer.lr_scheduler_configs if self._model.automatic_optimization else ():
            if (config.interval, config.reduce_on_plateau) != (interval, plateaus) or count % config.frequency:
                continue
            known = self._trainer.callback_metrics
            if plateaus:
                self._log.read_step("train", keep=True)
            if not plateaus or config.monitor in known:
                self._model.lr_scheduler_step(
                    config.scheduler, known[config.monitor] if plateaus and config.monitor else None
                )
            elif config.strict:
                raise TrainkitError(
                    f"A scheduler of configure_optimizers monitors {config.monitor}, which has not been logged yet. "
                    f"{suggest(config.monitor, known, 'logged values')}"
                )

    def call(self, name: str, *arguments: Any, monitoring: bool | None = None) -> Any:
        """Call a hook between batches, where it may run the model. Every process must."""
        returned = None
        if self._listeners.of(name, monitoring):
            with self._engine.callback_context():
                returned = self._listeners.call(name, *arguments, monitoring=monitoring)
        if self._trainer.should_stop and self._run:
            self._run.stop()
        return returned

    def call_within_step(self, name: str, *arguments: Any) -> None:
        if self._listeners.of(name):
            with self._engine.routed():
                self._listeners.call(name, *arguments)

    def state_dict(self) -> dict[str, Any]:
        self._enter("train", self._trainer.batch_index)
        with self._engine.callback_context():
            return self.state.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state.load_state_dict(state)


def _modes_of(model: nn.Module) -> dict[nn.Module, bool]:
    return {module: module.training for module in model.modules()}


def _set_modes(modes: dict[nn.Module, bool]) -> None:
    for module, training in modes.items():
        module.training = training
