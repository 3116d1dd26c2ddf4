"""The best checkpoint: which value decides it, and whether that value should fall or rise."""

import contextlib
import functools
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from trainkit.base.world import World
from trainkit.config.schema import TrainerConfig
from trainkit.data.sources.source import Batch, Source
from trainkit.errors import TrainkitError, suggest
from trainkit.lightning import setup as lightning
from trainkit.probes.built import BuiltModel
from trainkit.probes.process import ProbeFailed
from trainkit.report.summary import BestRecord
from trainkit.trainer.metrics import Metrics

_PROBE_ROWS = 4
_MODES = {True: "max", False: "min", None: None}  # by a metric's higher_is_better


@dataclass
class Best:
    metric: str
    mode: str
    value: float | None = None
    step: int | None = None
    checkpoint: str | None = None
    checks_since: int = 0

    def record(self) -> BestRecord | None:
        if self.value is None or self.step is None:
            return None
        return BestRecord(
            metric=self.metric, mode=self.mode, value=self.value, step=self.step, checkpoint=self.checkpoint
        )

    def consider(self, values: dict[str, float], step: int) -> bool:
        if self.metric not in values:
            raise TrainkitError(
                f"trainer.monitor is {self.metric}, which is not measured. {suggest(self.metric, values)}"
            )
        value, sign = values[self.metric], 1 if self.mode == "max" else -1
        improved = not math.isnan(value) and (self.value is None or sign * value > sign * self.value)
        self.checks_since = 0 if improved else self.checks_since + 1
        if improved:
            self.value, self.step = value, step
        return improved


def choose_best(
    built: BuiltModel, metrics: Metrics, val: Source, world: World, callbacks_log: bool, resumed: Best | None
) -> Best:
    """What to monitor. Mistakes in that and in the metrics show now, not after an epoch.

    `callbacks_log` says that a callback may log any name, and `resumed` is the best of a run that is carried on.
    """
    config, task = built.config.trainer, built.task
    monitor, is_default = config.monitor, config.monitor == TrainerConfig.monitor
    scalars = None
    if metrics.named or (task.has_scalars and not is_default and not task.logs_any_name):
        scalars = world.first(lambda: metrics.check_in_probe(built, val))
    if not (task.logs_any_name or callbacks_log):
        _check_is_measured(monitor, metrics.named, scalars if task.has_scalars and not is_default else ())
    if config.monitor_mode != "auto":
        return Best(monitor, config.monitor_mode)

    @functools.cache
    def logged() -> dict[str, bool | None]:
        return world.first(lambda: _logged_in_probe(built, val)) if task.logs_any_name else {}

    checkpointed, followed = lightning.monitors(task)
    if is_default and checkpointed and checkpointed in logged():
        monitor = checkpointed
        lightning.monitor(task, monitor)
    mode = (
        stated_mode(monitor, metrics.named)
        or _MODES[logged().get(monitor)]
        or followed.get(monitor)
        or (
            world.first(lambda: _direction_in_loss(built, val, monitor))
            if monitor.removeprefix("val/") in (scalars or ())
            else None
        )
        or (resumed.mode if resumed and resumed.metric == monitor else None)
    )
    if mode is None:
        is_unknown = _metric_of(monitor, metrics.named) is None and logged() and monitor not in logged()
        raise TrainkitError(
            f"trainer.monitor: {monitor} does not say which way is better. Set trainer.monitor_mode to min or max."
            + (f" It was not logged in a test of validation. {suggest(monitor, logged())}" if is_unknown else "")
        )
    return Best(monitor, mode)


def stated_mode(monitor: str, metrics: Mapping[str, Any]) -> str | None:
    """The direction that the value's metric gives, or its being a loss. It needs no model."""
    mode = _MODES[getattr(_metric_of(monitor, metrics), "higher_is_better", None)]
    return mode or ("min" if _is_a_loss(monitor) else None)


def _is_a_loss(name: str) -> bool:
    return bool({"loss", "losses"} & {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)})


def _metric_of(monitor: str, metrics: Mapping[str, Any]) -> Any:
    name = monitor.removeprefix("val/")
    return next((each for key, each in metrics.items() if f"{name}/".startswith(f"{key}/")), None)


def _check_is_measured(monitor: str, metrics: Mapping[str, Any], scalars: Collection[str] | None) -> None:
    """`scalars` are the task's own values, or None if a probe could not tell them."""
    known = [f"val/{each}" for each in ("loss", *metrics, *(scalars or ()))]
    is_known = monitor in known or (monitor.startswith("val/") and _metric_of(monitor, metrics) is not None)
    if scalars is not None and not is_known:
        raise TrainkitError(f"trainer.monitor is {monitor}, which is not measured. {suggest(monitor, known)}")


def _direction_in_loss(built: BuiltModel, val: Source, monitor: str) -> str | None:
    """Which way training pushes a value that the step returns, if the loss is made from it."""

    def work(built: BuiltModel, batches: list[Batch]) -> str | None:
        built.set_mode(training=False)
        result = built.run(batches[0][0].fields)
        term: Any = result.scalars[monitor.removeprefix("val/")]
        (slope,) = torch.autograd.grad(result.loss, term)
        return "min" if slope > 0 else "max" if slope < 0 else None

    with contextlib.suppress(ProbeFailed):  # as when the value is no part of the loss
        return built.probe(work, lambda: val.peek(min(_PROBE_ROWS, val.reading.batch_size)))
    return None


def _logged_in_probe(built: BuiltModel, val: Source) -> dict[str, bool | None]:
    """The names that the model logs in a validation, each with its metric's `higher_is_better`."""

    def work(built: BuiltModel, batches: list[Batch]) -> dict[str, bool | None]:
        built.set_mode(training=False)
        with torch.no_grad():
            for micro_batch in batches[0] if batches else ():
                built.run(micro_batch.fields)
            return _directions(built)

    with contextlib.suppress(ProbeFailed):
        return built.probe(work, lambda: val.peek(min(_PROBE_ROWS, val.reading.batch_size)))
    return _directions(built)


def _directions(built: BuiltModel) -> dict[str, bool | None]:
    return {name: getattr(each, "higher_is_better", None) for name, each in built.task.directed_metrics().items()}
