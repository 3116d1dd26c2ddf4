"""`command=evaluate`: score data.val and data.test."""

import logging
from typing import Any

from trainkit.build.session import Session
from trainkit.errors import TrainkitError
from trainkit.report.console import values_text
from trainkit.report.records import Records
from trainkit.trainer.scoring import make_metrics, score

log = logging.getLogger(__name__)


def run(session: Session) -> dict[str, Any]:
    config = session.config
    sources = {name: session.splits.get(name) for name in ("val", "test") if session.splits.has(name)}
    if not sources:
        raise TrainkitError("command=evaluate has nothing to score. Set data.val or data.test.")
    if not session.weights:
        log.warning("Scoring the model as it is built. For trained weights, set checkpoint.load to a run folder.")
    metrics = make_metrics(config.task.metrics, session.targets)
    session.decide(next(iter(sources.values())))
    placed, gauges = session.place(), session.gauges()
    values: dict[str, float] = {}
    for name, source in sources.items():
        values |= score(placed, source, metrics, name, config.trainer.micro_batches)
        gauges.samples += source.samples or 0
    step = session.checkpoint.step if session.checkpoint else 0
    if session.world.rank == 0:
        records = Records(session.folder)
        records.write(step, 0, values, {})
        records.close()
    log.info(values_text(values))
    summary = {"steps": step, "samples": gauges.samples, "metrics": values, "best": None}
    return summary | gauges.summary(session.world) | session.skipped()
