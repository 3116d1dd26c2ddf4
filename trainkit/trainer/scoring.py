"""Validation: each sample counted once, on any number of processes."""

import contextlib
import logging
import math
from collections.abc import Callable

from trainkit.base import randomness
from trainkit.data.sources.source import Source
from trainkit.engine.accumulator import Accumulator
from trainkit.engine.ema import EMA
from trainkit.engine.engine import Engine
from trainkit.engine.pooling import Pools
from trainkit.errors import listing
from trainkit.tasks.task import Stage
from trainkit.trainer.metrics import Metrics
from trainkit.trainer.run import Run
from trainkit.trainer.stitched import scorer
from trainkit.trainer.sums import Sums

log = logging.getLogger(__name__)


class ValidationInterrupted(Exception):
    """A signal cut a validation short."""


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
    pools, sums, eval_batch = Pools(), Sums(engine), scorer(engine, source)
    metrics.reset()
    batches = source.batches(0, 0, world.rank, world.size, parts)
    averaged = ema.in_use() if ema else contextlib.nullcontext()
    with averaged, engine.evaluating(run.step), randomness.preserved(engine.devices), contextlib.closing(batches):
        run.begin(prefix)
        for batch in engine.task.deal(batches, engine.lockstep.in_scoring):
            stops, rows = world.sum(bool(stopping and stopping()), sum(each.rows for each in batch))
            if stops:
                run.end("cut scoring")
                raise ValidationInterrupted
            watched = []
            for micro_batch, result, count in eval_batch(batch):
                if result.terms:
                    watched.append((micro_batch, result.terms))
                elif count:
                    loss = {"loss": result.loss} if result.has_loss else {}
                    means.add_scaled({**loss, **result.scalars}, 1 if is_sum else count, count)
                metrics.update(result, micro_batch.fields)
                del result
            sums.learn(watched)
            for micro_batch, terms in watched:
                pools.add({name: sums.resolved(each) for name, each in terms.items()}, micro_batch.rows, int(rows))
        own = run.end(prefix) | (run.validating() if is_last else {})
    found = ({} if own else {"loss": math.nan}) | means.read(world) | pools.read(world) | metrics.compute(world)
    values = {f"{prefix}/{name}": value for name, value in found.items()} | own
    if undefined := [name for name, value in values.items() if math.isnan(value)]:
        log.warning(
            f"{listing(undefined)}: the value is NaN, which never counts as the best. Look for NaN in the model's "
            f"output in eval mode, or for a class or group that data.{prefix} lacks."
        )
    return values
