"""The training loop: steps, and between them logging, validation, saving and stopping."""

import contextlib
import dataclasses
import logging
import math
import signal
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainkit.base.console import Progress, values_text
from trainkit.base.signals import on_stop_signals
from trainkit.callback import Callback
from trainkit.checkpoint.reader import Checkpoint
from trainkit.config.schema import Config
from trainkit.data.source import Batch
from trainkit.data.splits import Splits
from trainkit.engine.engine import Engine, Outcome, Weighed
from trainkit.engine.means import Means
from trainkit.errors import Interrupted, TrainkitError
from trainkit.report.gauges import Gauges
from trainkit.report.records import Records
from trainkit.report.summary import Summary
from trainkit.trainer.audits import Audit
from trainkit.trainer.metrics import Metrics
from trainkit.trainer.saving import Position, Saving
from trainkit.trainer.scoring import Abandoned, Best, score

log = logging.getLogger(__name__)


class Trainer:
    """Runs the epochs, and decides when to log, validate, save and stop. Callbacks receive it as their `Run`."""

    def __init__(
        self,
        engine: Engine,
        splits: Splits,
        metrics: Metrics,
        best: Best,
        callbacks: Mapping[str, Callback],
        config: Config,
        folder: Path,
        gauges: Gauges,
    ) -> None:
        self.model = engine.model
        self.optimizer = engine.training.dense.optimizer
        self.folder = folder
        self.rank = engine.world.rank
        self._engine = engine
        self._splits = splits
        self._metrics = metrics
        self._gauges = gauges
        self._config, self._every, self._callbacks = config.trainer, config.checkpoint.every, list(callbacks.values())
        self._epochs = config.trainer.last_epoch or math.inf
        with gauges.paused():
            self._saving = Saving(folder, engine, splits, callbacks, config)
        self._at, self._best = Position(), best
        self._records: Records | None = None
        self._scalars = Means()  # of the last step
        self._stopping, self._signal, self._signalled = False, 0, 0.0

    @property
    def step(self) -> int:
        return self._at.step

    @property
    def epoch(self) -> int:
        return self._at.epoch

    def stop(self) -> None:
        self._stopping = True

    def fit(self, resume: Checkpoint | None, extended: Checkpoint | None, plan_text: str) -> Summary:
        marks, total_steps = None, self._config.total_steps(self._splits.get("train").steps)
        if resume:
            with self._gauges.paused():
                self._at, self._best, marks = self._saving.restore(resume, self._best)
            log.info(f"Resuming from {resume.path}, at step {self.step}.")
        elif extended:
            with self._gauges.paused():
                self._saving.inherit(extended)
            log.info(f"Carrying on from {extended.path}, with its weights and optimizer state.")
        with contextlib.ExitStack() as stack:
            if self.rank == 0:
                self._records = stack.enter_context(contextlib.closing(Records(self.folder, marks)))
                if not marks:
                    self._records.text(self.step, "plan", plan_text)
            stack.enter_context(on_stop_signals(self._on_signal))
            self._progress = stack.enter_context(Progress("training", total_steps, self.step, self.rank == 0))
            self._call("on_start")
            with self._gauges.paused():
                self._audit = Audit(self._engine)
            with contextlib.suppress(Abandoned):
                self._train()
            with self._gauges.paused():
                best = self._finish()
        return {"steps": self.step, "samples": self._at.samples, "metrics": self._at.metrics, "best": best.record()}

    def _train(self) -> None:
        every = self._config.val_every
        if every and self.step % every == 0 and self._at.validated != self.step > 0:  # a signal cut it short
            with self._gauges.paused():
                self._validate_and_keep()
        self._gauges.restart()
        while self._has_more() and self._run_epoch():
            pass

    def _validate_and_keep(self) -> None:
        if self._validate():
            self._save()

    def _has_more(self) -> bool:
        config = self._config
        is_patient = not config.patience or self._best.checks_since < config.patience
        return is_patient and self.epoch < self._epochs and (config.max_steps is None or self.step < config.max_steps)

    def _run_epoch(self) -> bool:
        """Returns whether it reached the epoch's end."""
        at, world, gauges = self._at, self._engine.world, self._gauges
        batches = self._splits.get("train").batches(
            at.epoch, at.batch, world.rank, world.size, self._config.micro_batches
        )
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
        with gauges.paused():
            improved = not self._config.val_every and self._validate()
            at.epoch, at.batch = at.epoch + 1, 0
            if improved:
                self._save()
        return True

    def _train_on(self, batch: Batch) -> bool:
        """One step, and what falls due after it. All processes decide together whether to take it."""
        at, config = self._at, self._config
        weighed = self._engine.weigh(batch, self._stopping)
        if weighed.stop:
            return False
        at.batch += 1
        if not weighed.rows:  # all of it was skipped
            return True
        logs = (at.step + 1) % config.log_every == 0
        rates = self._engine.rates() if logs else {}
        outcome = self._audited_step(weighed, logs)
        at.metrics["train/loss"], self._scalars = outcome.loss, outcome.scalars
        at.step, at.samples = at.step + 1, at.samples + weighed.rows
        self._gauges.samples += weighed.rows
        self._progress.advance(at.step)
        self._call("on_step")
        if logs:
            self._log_training(rates | ({} if outcome.norm is None else {"train/grad_norm": outcome.norm.item()}))
        validates = config.val_every and at.step % config.val_every == 0
        saves = self._every and at.step % self._every == 0
        if validates or saves:
            with self._gauges.paused():
                if (validates and self._validate()) or saves:
                    self._save()
        if self._audit.steps == 1 and self._has_more() and at.batch != self._splits.get("train").steps:
            self._gauges.restart()  # the first step compiles and allocates
        return True

    def _audited_step(self, batch: Weighed, logs: bool) -> Outcome:
        if is_audited := self._audit.is_due():
            with self._gauges.paused():
                self._audit.before_step()
        outcome = self._engine.train_batch(batch, self.step + 1, logs)
        if is_audited:
            with self._gauges.paused():
                self._audit.after_step()
        self._audit.count_step()
        return outcome

    def _log_training(self, extra: dict[str, float]) -> None:
        gauges, words = self._gauges.read()
        values = {"train/loss": self._at.metrics["train/loss"], **self._engine.read(self._scalars, "train"), **extra}
        loss = f"loss {values['train/loss']:.4g}"
        epoch = self.epoch - (not self._at.batch)  # the closing line may come after the epoch's end
        self._progress.note(f"step {self.step}  epoch {epoch}  {loss}  {words}", loss)
        self._record(values, gauges, epoch)

    def _record(self, values: dict[str, float], gauges: dict[str, float], epoch: int) -> None:
        self._at.metrics |= values
        if self._records:
            self._records.write(self.step, epoch, values, gauges)
        self._call("on_log", values)

    def _validate(self, best: Best | None = None) -> bool:
        """Returns whether this is the best so far. With a `best` of its own, it changes nothing of the run."""
        if not self._splits.has("val"):
            return False
        parts = self._config.micro_batches
        values = score(
            self._engine, self._splits.get("val"), self._metrics, self.step, parts, lambda: bool(self._signal)
        )
        log.info(f"step {self.step}  epoch {self.epoch}  {values_text(values)}")
        improved = (best or self._best).consider(values, self.step)
        if improved:
            (best or self._best).checkpoint = str(self._saving.path_of(self.step))
        if not best:
            self._at.validated = self.step
            self._engine.after_validation(values[self._best.metric])
        self._record(values, {}, self.epoch)
        return improved

    def _save(self) -> Path:
        path = self._saving.save(self._at, self._best, self._records.marks() if self._records else None)
        self._saving.arrange(self._best)
        return path

    def _finish(self) -> Best:
        """Save, then run the closing validation. A resume discards that, as an unbroken run would not make it."""
        path = self._save()
        self._end_if_signalled(path)
        self._audit.finish()
        if self._config.patience and self._best.checks_since >= self._config.patience:
            log.info(f"Stopping early: {self._best.metric} has not improved in {self._best.checks_since} validations.")
        if self.step % self._config.log_every:
            self._log_training({})
        best = dataclasses.replace(self._best)
        with contextlib.suppress(Abandoned):
            if self._at.validated != self.step and self._validate(best):
                self._saving.arrange(best, self._best)
        self._end_if_signalled(path)
        self._call("on_end")
        return best

    def _end_if_signalled(self, path: Path) -> None:
        if number := max(self._engine.world.gather(self._signal)):
            log.info(f"Interrupted. Step {self.step} is saved in {path}.")
            raise Interrupted(number)

    def _call(self, hook: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            if hasattr(callback, hook):
                getattr(callback, hook)(self, *arguments)

    def _on_signal(self, number: int) -> None:
        """The first finishes the step and saves. A later Ctrl-C stops at once; launchers repeat the first."""
        if not self._signal:
            self._stopping, self._signal, self._signalled = True, number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() > self._signalled + 1:
            raise Interrupted(number)
