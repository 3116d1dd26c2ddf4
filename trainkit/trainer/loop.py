"""The training loop: steps, and between them logging, validation, saving and stopping."""

import contextlib
import dataclasses
import logging
import math
import signal
import time
from pathlib import Path
from typing import Any

from trainkit.base.console import Progress, values_text
from trainkit.base.signals import on_stop_signals
from trainkit.checkpoint import codec
from trainkit.checkpoint.reader import Checkpoint
from trainkit.config.schema import Config
from trainkit.data.sources.source import Batch
from trainkit.data.splits import Splits
from trainkit.engine.engine import WeighedBatch
from trainkit.engine.step import Outcome, Step
from trainkit.errors import Interrupted, TrainkitError, listing
from trainkit.report.gauges import Gauges
from trainkit.report.summary import Summary
from trainkit.trainer.audits import Audit
from trainkit.trainer.best import Best
from trainkit.trainer.metrics import Metrics
from trainkit.trainer.run import Position, Run
from trainkit.trainer.saving import Saving
from trainkit.trainer.scored import scored
from trainkit.trainer.scoring import ValidationInterrupted, score

log = logging.getLogger(__name__)


class Trainer:
    """Runs the epochs, and decides when to log, validate, save and stop."""

    def __init__(
        self,
        step: Step,
        splits: Splits,
        metrics: Metrics,
        best: Best,
        run: Run,
        config: Config,
        gauges: Gauges,
        planned: int,
    ) -> None:
        """`planned` is the host memory that the plan expects this process to need."""
        self._step = step
        self._engine = step.engine
        self._splits = splits
        self._val = scored(splits.get("val"), step.engine.task, config) if splits.has("val") else None
        self._metrics = metrics
        self._best = best
        self._run = run
        self._gauges = gauges
        self._config = config.trainer
        self._epochs = config.trainer.last_epoch or math.inf
        self._total_steps = config.trainer.total_steps(splits.get("train").steps)
        with gauges.paused():
            self._saving = Saving(run.folder, step, splits, run.callbacks, config, planned)
        self._signal, self._signalled = 0, 0.0

    @property
    def _at(self) -> Position:
        return self._run.at

    def fit(self, resume: Checkpoint | None, extended: Checkpoint | None, plan_text: str) -> Summary:
        run, marks = self._run, None
        if resume:
            with self._gauges.paused():
                run.at, self._best, marks = self._saving.restore(resume, self._best)
            log.info(f"Resuming from {resume.path}, at step {run.step}.")
        elif extended:
            with self._gauges.paused():
                self._saving.inherit(extended)
            log.info(f"Carrying on from {extended.path}, with its weights and optimizer state.")
        self._progress = Progress("training", self._total_steps, run.step, run.rank == 0)
        with run.recording(marks), on_stop_signals(self._on_signal), self._saving, self._progress:
            if run.records and not marks:
                run.records.text(run.step, "plan", plan_text)
            run.begin("fit", run.step)
            run.call("on_start")
            self._step.state.finish_resuming()
            with self._gauges.paused():
                self._check_state()
                self._audit = Audit(self._step.state)
            with contextlib.suppress(ValidationInterrupted):
                self._train()
            with self._gauges.paused():
                best = self._finish()
        return {"steps": run.step, "samples": run.at.samples, "metrics": run.at.metrics, "best": best.record()}

    def _check_state(self) -> None:
        """Refuse what a checkpoint cannot hold once the start hooks have made it, not at the first save."""
        holders: dict[str, Any] = {f"callbacks/{name}": each for name, each in self._run.callbacks.items()}
        for name, holder in (holders | dict(self._engine.task.callbacks)).items():
            try:
                state = holder.state_dict()
            except (AttributeError, LookupError, TypeError):  # it has none, or needs a step or a validation first
                continue
            codec.encode(state, name, {})

    def _train(self) -> None:
        every, at = self._config.val_every, self._at
        if every and at.step % every == 0 and at.validated != at.step > 0:  # a signal cut it short
            with self._gauges.paused():
                self._validate_and_save_best()
        self._gauges.restart()
        while self._has_more() and not self._engine.world.sum(self._run.is_stopping)[0] and self._run_epoch():
            pass

    def _validate_and_save_best(self) -> None:
        if self._validate():
            self._save()

    def _has_more(self) -> bool:
        config = self._config
        is_patient = not config.patience or self._best.checks_since < config.patience
        return (
            is_patient
            and self._at.epoch < self._epochs
            and (config.max_steps is None or self._at.step < config.max_steps)
        )

    def _run_epoch(self) -> bool:
        """Returns whether it reached the epoch's end."""
        at, world, gauges = self._at, self._engine.world, self._gauges
        batches = self._splits.get("train").batches(
            at.epoch, at.batch, world.rank, world.size, self._config.micro_batches
        )
        self._run.begin("epoch", at.batch)
        with contextlib.closing(batches):
            asked = time.perf_counter()
            for batch in batches:
                gauges.waited += time.perf_counter() - asked
                if not self._train_on(batch) or not self._has_more():
                    return False
                asked = time.perf_counter()
        if not at.batch or not at.step:
            raise TrainkitError(
                f"data.train gave no usable samples in epoch {at.epoch}. Give data that can be read in every epoch."
            )
        self._run.begin("end of data")
        with gauges.paused():
            improved = not self._config.val_every and self._validate()
            self._end_epoch()
            at.epoch, at.batch = at.epoch + 1, 0
            if improved:
                self._save()
        return True

    def _end_epoch(self) -> None:
        if values := self._run.end("epoch"):
            log.info(f"step {self._at.step}  epoch {self._at.epoch}  {values_text(values)}")
            self._run.record(values)

    def _train_on(self, batch: Batch) -> bool:
        """One step, then any logging, validation and saving. Returns False if a process has asked to stop."""
        at, config = self._at, self._config
        weighed = self._engine.weigh(batch, self._run.is_stopping)
        if weighed.stop:
            self._splits.get("train").put_back()
            return False
        at.batch += 1
        if not weighed.rows:  # all of it was skipped
            self._run.begin("skipped batch")
            return True
        logs = (at.step + 1) % config.log_every == 0
        measures = logs or at.step + 1 == self._total_steps
        rates = self._step.state.optimizers.rates() if measures else {}
        outcome = self._audited_step(weighed, measures)
        at.metrics["train/loss"], at.measured = outcome.loss, rates | outcome.norms
        at.step, at.samples = at.step + 1, at.samples + weighed.rows
        self._gauges.samples += weighed.rows
        self._progress.advance(at.step)
        self._run.call("on_step")
        if logs:
            self._log_training()
        validates = config.val_every and at.step % config.val_every == 0
        saves = self._saving.is_due(at.step)
        if validates or saves:
            with self._gauges.paused():
                if (validates and self._validate()) or saves:
                    self._save()
        if self._audit.steps == 1 and self._has_more() and at.batch != self._splits.get("train").steps:
            self._gauges.restart()  # the first step compiles and allocates
        return True

    def _audited_step(self, batch: WeighedBatch, measures: bool) -> Outcome:
        if is_audited := self._audit.is_due():
            with self._gauges.paused():
                self._audit.before_step()
        outcome = self._step.train(batch, self._at.step + 1, measures)
        if is_audited:
            with self._gauges.paused():
                self._audit.after_step()
        self._audit.count_step()
        return outcome

    def _step_values(self, keep: bool = False) -> dict[str, float]:
        self._step.state.require_same_rates(self._at.step)
        return {name: float(each) for name, each in self._at.measured.items()} | self._step.logged_values(keep)

    def _log_training(self) -> None:
        at, (gauges, words) = self._at, self._gauges.read()
        values = {"train/loss": at.metrics["train/loss"], **self._step_values()}
        loss = f"loss {values['train/loss']:.4g}"
        epoch = at.epoch - (not at.batch)  # the closing line may come after the epoch's end
        self._progress.note(f"step {at.step}  epoch {epoch}  {loss}  {words}", loss)
        self._run.record(values, gauges, epoch)

    def _validate(self, best: Best | None = None) -> bool:
        """Returns whether this is the best so far. With a `best` of its own, it changes nothing of the run."""
        if self._val is None:
            return False
        parts, ema = self._config.micro_batches, self._step.state.ema
        stopping = (lambda: bool(self._signal)) if self._engine.task.can_cut_scoring else None
        with self._run.scoring():
            values = score(self._engine, self._val, self._metrics, self._run, parts, stopping, ema=ema)
        log.info(f"step {self._at.step}  epoch {self._at.epoch}  {values_text(values)}")
        improved = self._has_monitored(values) and (best or self._best).consider(values, self._at.step)
        if improved:
            (best or self._best).checkpoint = str(self._saving.path_of(self._at.step))
        if not best:
            self._at.validated = self._at.step
            for scheduler in self._step.state.plateau_schedulers():
                scheduler.step(values[self._best.metric])
        self._run.record(values)
        return improved

    def _has_monitored(self, values: dict[str, float]) -> bool:
        """A task need not give a validation loss. That is an error only if something depends on it."""
        is_needed = self._best.metric != "val/loss" or self._config.patience or self._step.state.plateau_schedulers()
        if not (is_needed or "val/loss" in values) and self._at.validated is None:
            log.warning(
                f"There is no val/loss, so no best checkpoint. Set trainer.monitor to one of {listing(values)}."
            )
        return bool(is_needed) or "val/loss" in values

    def _save(self) -> Path:
        self._at.measured = self._step_values(keep=True)  # a run that ends here writes its closing line after this
        path = self._saving.save(self._at, self._best, self._run.records.marks() if self._run.records else None)
        self._saving.arrange(self._best)
        return path

    def _finish(self) -> Best:
        """Save, then run the closing validation. A resume discards that, as an unbroken run would not make it."""
        self._saving.finish()
        path = self._save()
        self._end_if_signalled(path)
        self._audit.finish()
        if self._config.patience and self._best.checks_since >= self._config.patience:
            log.info(f"Stopping early: {self._best.metric} has not improved in {self._best.checks_since} validations.")
        if self._at.step % self._config.log_every:
            self._log_training()
        best = dataclasses.replace(self._best)
        with contextlib.suppress(ValidationInterrupted):
            if self._at.validated != self._at.step and self._validate(best):
                self._saving.arrange(best, self._best)
        self._end_if_signalled(path)
        if self._at.batch:
            self._end_epoch()
        self._run.end("fit")
        self._run.call("on_end")
        return best

    def _end_if_signalled(self, path: Path) -> None:
        if number := max(self._engine.world.gather(self._signal)):
            log.info(f"Interrupted. Step {self._at.step} is saved in {path}.")
            raise Interrupted(number)

    def _on_signal(self, number: int) -> None:
        """The first signal finishes the step and saves. Ctrl-C a second later stops at once; sooner, it is an echo."""
        if not self._signal:
            self._run.is_stopping, self._signal, self._signalled = True, number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() > self._signalled + 1:
            raise Interrupted(number)
