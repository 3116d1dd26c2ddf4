"""Validation: each sample counted once, on any number of processes."""

import contextlib
import logging
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from trainkit.base import randomness
from trainkit.config.schema import Config
from trainkit.data.sources.source import Source
from trainkit.engine.accumulator import Accumulator
from trainkit.engine.ema import EMA
from trainkit.engine.engine import Engine
from trainkit.engine.pooling import Pools
from trainkit.errors import TrainkitError, listing, suggest
from trainkit.report.summary import BestRecord
from trainkit.tasks.task import Stage
from trainkit.trainer.metrics import Metrics
from trainkit.trainer.run import Run
from trainkit.trainer.stitched import scorer

log = logging.getLogger(__name__)


class ValidationInterrupted(Exception):
    """A signal cut a validation short."""


def monitor_mode(config: Config, metrics: Mapping[str, Any], scalars: Collection[str] | None = ()) -> str:
    """Whether the monitored value should fall or rise. `scalars` are the task's own values, if known yet."""
    monitor, name = config.trainer.monitor, config.trainer.monitor.removeprefix("val/")
    metric = next((each for key, each in metrics.items() if f"{name}/".startswith(f"{key}/")), None)
    known = ["loss", *metrics, *(scalars or ())]
    if scalars is not None and (not monitor.startswith("val/") or (metric is None and name not in known)):
        hint = suggest(monitor, [f"val/{each}" for each in known])
        raise TrainkitError(f"trainer.monitor is {monitor}, which is not measured. {hint}")
    if config.trainer.monitor_mode != "auto":
        return config.trainer.monitor_mode
    if metric is None and "loss" not in name:
        log.warning(
            f"trainer.monitor: a lower {monitor} counts as better. If that is wrong, set trainer.monitor_mode=max."
        )
    if metric is not None and metric.higher_is_better is None:
        raise TrainkitError(
            f"trainer.monitor: {monitor} does not say which way is better. Set trainer.monitor_mode to min or max."
        )
    return "max" if metric is not None and metric.higher_is_better else "min"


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


def score(
    engine: Engine,
    source: Source,
    metrics: Metrics,
    run: Run,
    parts: int,
    stopping: Callable[[], bool] | None = None,
    is_last: bool = True,
    ema: EMA | None = None,
) -> dict[str, float]:
    """Score a split, with the weights of `ema` if given. It is interrupted in all processes once one is `stopping`."""
    world, is_sum, means = engine.world, engine.task.weighting.is_sum, Accumulator()
    prefix: Stage = "test" if source.reading.key == "data.test" else "val"
    pools, eval_batch = Pools(), scorer(engine, source)
    metrics.reset()
    batches = source.batches(0, 0, world.rank, world.size, parts)
    averaged = ema.in_use() if ema else contextlib.nullcontext()
    with engine.evaluating(run.step), averaged, randomness.preserved(engine.devices), contextlib.closing(batches):
        run.begin(prefix)
        for batch in batches:
            stops, rows = world.sum(bool(stopping and stopping()), sum(each.rows for each in batch))
            if stops:
                raise ValidationInterrupted
            for micro_batch, result, count in eval_batch(batch):
                if result.terms:
                    pools.add(dict(result.terms), micro_batch.rows, int(rows))
                elif count:
                    loss = {"loss": result.loss} if result.has_loss else {}
                    means.add_scaled({**loss, **result.scalars}, 1 if is_sum else count, count)
                metrics.update(result, micro_batch.fields)
                del result
        own = run.end(prefix) | (run.validating() if is_last else {})
    found = ({} if own else {"loss": math.nan}) | means.read(world) | pools.read(world) | metrics.compute(world)
    values = {f"{prefix}/{name}": value for name, value in found.items()} | own
    if undefined := [name for name, value in values.items() if math.isnan(value)]:
        log.warning(
            f"{listing(undefined)}: the value is NaN, which never counts as the best. Look for NaN in the model's "
            f"output in eval mode, or for a class or group that data.{prefix} lacks."
        )
    return values
