"""The callback that calls a LightningModule's hooks and schedulers, at the moments when Lightning's Trainer does."""

import contextlib
import math
from typing import Any

from trainkit.callback import Run
from trainkit.errors import TrainkitError, suggest
from trainkit.lightning import hooks
from trainkit.lightning.state import ModuleState
from trainkit.tasks.task import PlacedModel, Stage


class StageHooks:
    def __init__(self, state: ModuleState, engine: PlacedModel) -> None:
        self._state, self._trainer, self._log, self._engine = state, state.trainer, state.log, engine
        self._model, self._overridden = state.trainer.model, state.overridden
        self._run: Run | None = None
        self._place_in_epoch = 0  # kept during a validation

    def on_stage_start(self, run: Run, stage: Stage, batches_done: int) -> None:
        self._run = run
        self._enter("train" if stage in ("fit", "epoch") else stage, batches_done if stage == "epoch" else 0)
        if stage == "fit":
            self._state.has_begun, names = True, ["on_fit_start", "on_train_start"]
        elif stage == "epoch":
            names = ["on_train_epoch_start"]
        else:
            names = [f"on_{hooks.WORDS[stage]}_{each}" for each in ("model_eval", "start", "epoch_start")]
        # After a resume these run again, since they may set attributes that no checkpoint holds.
        with self._state.rewound(self._engine.devices) if batches_done else contextlib.nullcontext():
            for name in names:
                self.call(name)

    def _enter(self, stage: str, batch_index: int) -> None:
        if self._trainer.stage == "train":
            self._place_in_epoch = self._trainer.batch_index
        self._trainer.stage = self._log.stage = stage
        self._log.rows, self._trainer.batch_index = None, batch_index
        if self._run:
            self._trainer.current_epoch = self._run.epoch

    def on_stage_end(self, run: Run, stage: Stage) -> dict[str, float]:
        if stage == "fit":
            self._enter("train", 0)
            self.call("on_train_end")
            self.call("on_fit_end")
            return {}
        name, self._log.rows = "train" if stage == "epoch" else stage, None
        if stage == "epoch" and self._trainer.num_training_batches == math.inf:
            self.step_schedulers("epoch", plateaus=False)
        values = self._read_epoch(name) if stage == "epoch" else self._log.read_step(name) | self._read_epoch(name)
        self.call(f"on_{hooks.WORDS[name]}_epoch_end")
        values |= self._read_epoch(name)
        self._log.reset_metrics()
        if stage == "epoch":
            self.step_schedulers("epoch", plateaus=True)
        else:
            self.call(f"on_{hooks.WORDS[name]}_end")
            self._enter("train", self._place_in_epoch)
            if losses := [values[each] for each in (f"{name}_loss", f"{name}_loss_epoch") if each in values]:
                values.setdefault(f"{name}/loss", losses[-1])
        return self._log.to_write(values)

    def _read_epoch(self, stage: str) -> dict[str, float]:
        with self._engine.routed():
            return self._log.read_epoch(stage)

    def step_schedulers(self, interval: str, plateaus: bool) -> None:
        count = 1 + (self._trainer.batch_index if interval == "step" else self._trainer.current_epoch)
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

    def call(self, name: str, *arguments: Any) -> Any:
        """Call a hook between batches, where it may run the model. Every process must."""
        returned = None
        if name in self._overridden:
            with self._engine.callback_context():
                returned = hooks.call(getattr(self._model, name), *arguments)
        if self._trainer.should_stop and self._run:
            self._run.stop()
        return returned

    def call_within_step(self, name: str, *arguments: Any) -> None:
        if name in self._overridden:
            with self._engine.routed():
                hooks.call(getattr(self._model, name), *arguments)

    def state_dict(self) -> dict[str, Any]:
        self._enter("train", self._trainer.batch_index)
        with self._engine.callback_context():
            return self._state.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state.load_state_dict(state)
