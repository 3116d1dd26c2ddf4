"""`command=evaluate`: score data.val and data.test."""

import logging
from typing import Any

from torch import nn

from trainkit.assemble.context import Context
from trainkit.assemble.model import build_model
from trainkit.assemble.placing import place_model
from trainkit.assemble.planning import plan_model
from trainkit.assemble.training import dense_optimizers
from trainkit.base.console import shown, values_text
from trainkit.checkpoint.reader import Checkpoint
from trainkit.engine.dense import DenseOptimizer
from trainkit.engine.engine import Engine
from trainkit.errors import TrainkitError
from trainkit.report.gauges import Gauges
from trainkit.report.summary import Summary
from trainkit.trainer.metrics import Metrics
from trainkit.trainer.run import Run, make_callbacks
from trainkit.trainer.scored import scored
from trainkit.trainer.scoring import score
from trainkit.trainer.skipped import skipped

log = logging.getLogger(__name__)


def run(context: Context) -> Summary:
    config, splits, checkpoint = context.config, context.splits, context.checkpoint
    built = build_model(context, context.given.get("model"))
    sources = [splits.get(name) for name in ("val", "test") if splits.has(name)]
    if not sources:
        raise TrainkitError("command=evaluate has nothing to score. Set data.val or data.test.")
    if context.weights:
        log.info(f"Scoring {shown(context.weights.path)}" + (f", of step {checkpoint.step}." if checkpoint else "."))
    elif "model" not in context.given:
        log.warning("Scoring the model as it is built. For trained weights, set checkpoint.load to a run folder.")
    metrics = Metrics(config.task, context.targets)
    engine = place_model(context, plan_model(context, built, sources[0]))
    _load_loss(context, engine.task.loss)
    gauges, run = Gauges(engine.devices, context.watch), _run_of(context, engine)
    with run.recording():
        run.call("on_start")
        values: dict[str, float] = {}
        for source in (scored(each, engine.task, config) for each in sources):
            is_last = source.reading.key == sources[-1].reading.key
            with run.scoring():
                values |= score(engine, source, metrics, run, config.trainer.micro_batches, is_last=is_last)
            gauges.samples += source.samples or 0
        run.record(values, epoch=0)
        log.info(values_text(values))
        run.call("on_end")
    summary: Summary = {"steps": run.step, "samples": gauges.samples, "metrics": run.at.metrics, "best": None}
    summary["checkpoint"] = str(context.weights.path) if context.weights else None
    return summary | gauges.summary(context.world) | skipped(splits, context.world)


def _load_loss(context: Context, loss: Any) -> None:
    """What it has learnt, unless it is another loss than the run's."""
    if not (isinstance(loss, nn.Module) and isinstance(saved := context.weights, Checkpoint)):
        return
    if _target_of(saved.config().get("task", {}).get("loss")) == _target_of(context.config.task.loss):
        loss.load_state_dict(saved.decode(saved.state["loss"]), strict=False)


def _target_of(spec: Any) -> Any:
    return spec.get("_target_") if isinstance(spec, dict) else spec


def _run_of(context: Context, engine: Engine) -> Run:
    """The `Run` for callbacks, which see the checkpoint's step and epoch, and get their saved state back."""
    given = context.given.get("callbacks", {})
    callbacks = make_callbacks(context.config, context.targets, given, engine.task, context.datamodule)
    rows = {each.weight for each in engine.tables.tables}

    def optimizers() -> list[DenseOptimizer]:
        return list(dense_optimizers(context, engine.task, rows, "min").values())

    run = Run(engine, callbacks, context.config, context.folder, optimizers)
    run.start_at(context.checkpoint)
    if checkpoint := context.checkpoint:
        for name in callbacks.keys() & checkpoint.state["callbacks"].keys():
            callbacks[name].load_state_dict(checkpoint.decode(checkpoint.state["callbacks"][name]))
    return run
