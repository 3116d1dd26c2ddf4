"""`command=evaluate`: score data.val and data.test."""

import logging

from trainkit.assemble.context import Context
from trainkit.assemble.model import build_model
from trainkit.assemble.placing import place_model
from trainkit.assemble.planning import plan_model
from trainkit.base.console import values_text
from trainkit.commands.accounts import skipped
from trainkit.errors import TrainkitError
from trainkit.report.gauges import Gauges
from trainkit.report.records import Records
from trainkit.report.summary import Summary
from trainkit.trainer.metrics import Metrics
from trainkit.trainer.scoring import score

log = logging.getLogger(__name__)


def run(context: Context) -> Summary:
    config = context.config
    sources = {name: context.splits.get(name) for name in ("val", "test") if context.splits.has(name)}
    if not sources:
        raise TrainkitError("command=evaluate has nothing to score. Set data.val or data.test.")
    if not context.weights:
        log.warning("Scoring the model as it is built. For trained weights, set checkpoint.load to a run folder.")
    metrics = Metrics(config.task, context.targets)
    built = build_model(context, context.given.get("model"))
    engine = place_model(context, plan_model(context, built, next(iter(sources.values()))))
    gauges = Gauges(engine.devices, context.watch)
    values: dict[str, float] = {}
    step = context.checkpoint.step if context.checkpoint else 0
    for source in sources.values():
        values |= score(engine, source, metrics, step, config.trainer.micro_batches)
        gauges.samples += source.samples or 0
    if context.world.rank == 0:
        records = Records(context.folder)
        records.write(step, 0, values, {})
        records.close()
    log.info(values_text(values))
    summary: Summary = {"steps": step, "samples": gauges.samples, "metrics": values, "best": None}
    return summary | gauges.summary(context.world) | skipped(context.splits, context.world)
