"""Validation: each sample counted once, on any number of processes."""

import contextlib
import logging
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainkit.base import randomness
from trainkit.base.nested import map_tensors
from trainkit.config.schema import Config, Target
from trainkit.config.targets import Targets
from trainkit.data.source import Source
from trainkit.engine.engine import Engine
from trainkit.errors import TrainkitError, listing, one_line, suggest
from trainkit.internals import torchmetrics
from trainkit.report.summary import BestRecord
from trainkit.tasks.task import Result

log = logging.getLogger(__name__)


def make_metrics(specs: dict[str, Target], targets: Targets) -> dict[str, Any]:
    metrics = {name: targets.create(spec, f"task.metrics.{name}") for name, spec in specs.items()}
    for name, metric in metrics.items():
        if not hasattr(metric, "metric_state"):
            raise TrainkitError(f"task.metrics.{name} is a {type(metric).__name__}. Give a torchmetrics.Metric.")
        torchmetrics.keep_local(metric)
    return metrics


def monitor_mode(config: Config, metrics: dict[str, Any]) -> str:
    monitor = config.trainer.monitor
    name = monitor.removeprefix("val/").partition("/")[0]
    if not monitor.startswith("val/") or name not in ("loss", *metrics):
        known = [f"val/{each}" for each in ("loss", *metrics)]
        raise TrainkitError(f"trainer.monitor is {monitor}, which is not measured. {suggest(monitor, known)}")
    if config.trainer.monitor_mode != "auto":
        return config.trainer.monitor_mode
    higher_is_better = False if name == "loss" else metrics[name].higher_is_better
    if higher_is_better is None:
        raise TrainkitError(
            f"trainer.monitor: {monitor} does not say which way is better. Set trainer.monitor_mode to min or max."
        )
    return "max" if higher_is_better else "min"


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


def score(engine: Engine, source: Source, metrics: dict[str, Any], prefix: str, parts: int) -> dict[str, float]:
    world, is_sum = engine.world, engine.task.weighting.is_sum
    sums: dict[torch.device, Tensor] = {}
    weight = 0.0
    for metric in metrics.values():
        metric.reset()
    batches = source.batches(0, 0, world.rank, world.size, parts)
    with engine.evaluating(), randomness.preserved(engine.devices), contextlib.closing(batches):
        for batch in batches:
            for result, count in engine.eval_batch(batch):
                if count:
                    term = result.loss.float() * (1 if is_sum else count)
                    term = term if term.device.type == "mps" else term.double()
                    sums[term.device], weight = sums.get(term.device, 0) + term, weight + count
                for name, metric in metrics.items():
                    _update(name, metric, result)
                del result
    total, weight = world.sum(sum(map(float, sums.values())), weight)
    values = {f"{prefix}/loss": total / weight if weight else math.nan}
    for name, metric in metrics.items():
        metric.cpu()
        if world.size > 1:
            torchmetrics.merge(metric, world.gather)
        values |= _flattened(f"{prefix}/{name}", metric.compute())
    if undefined := [name for name, value in values.items() if math.isnan(value)]:
        log.warning(
            f"{listing(undefined)}: the value is NaN, which never counts as the best. Look for NaN in the model's "
            f"output in eval mode, or for a class or group that data.{prefix} lacks."
        )
    return values


def _update(name: str, metric: Any, result: Result) -> None:
    if result.output is None:
        raise TrainkitError(
            f"task.metrics.{name} has no output to score. "
            "Return `output` and `target` from task.step, or set task.output."
        )
    device = result.output.device if isinstance(result.output, Tensor) else metric.device
    halves = torch.float16, torch.bfloat16
    output, target = map_tensors(
        lambda t: t.to(device, torch.float32 if t.dtype in halves else t.dtype), (result.output, result.target)
    )
    if isinstance(output, Tensor) and isinstance(target, Tensor):
        if output.shape != target.shape and output.dim() == target.dim() + 1 and output.shape[-1] == 1:
            output = output.squeeze(-1)
        elif target.dim() == output.dim() + 1 and target.shape[-1] == 1:
            target = target.squeeze(-1)
        if target.is_floating_point() and type(metric).__module__.startswith("torchmetrics.classification"):
            target = target.long()  # torch's binary losses want floats, and these metrics integers
    try:
        (metric if metric.device == device else metric.to(device)).update(
            *([output] if target is None else [output, target])
        )
    except (ValueError, RuntimeError, TypeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise TrainkitError(
            f"task.metrics.{name} cannot score this output: {one_line(error)}. Check its arguments."
        ) from error


def _flattened(name: str, value: Any) -> dict[str, float]:
    if isinstance(value, Tensor) and value.numel() > 1:
        value = value.flatten().tolist()
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: number for part, item in items for key, number in _flattened(f"{name}/{part}", item).items()}
    return {name: float(value)}
