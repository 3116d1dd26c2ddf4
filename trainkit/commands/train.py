"""`command=train`."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch

from trainkit.assemble.context import Context
from trainkit.assemble.model import build_model
from trainkit.assemble.placing import place_model
from trainkit.assemble.planning import plan_model
from trainkit.assemble.training import prepare_training
from trainkit.base.console import shown
from trainkit.base.devices import CPU
from trainkit.callback import Callback
from trainkit.checkpoint.grown import Grown
from trainkit.config.schema import TaskConfig
from trainkit.engine.step import Step
from trainkit.errors import TrainkitError
from trainkit.probes.built import BuiltModel
from trainkit.report.gauges import Gauges
from trainkit.report.summary import Summary
from trainkit.report.text import rate
from trainkit.trainer.best import Best, choose_best
from trainkit.trainer.loop import Trainer
from trainkit.trainer.metrics import Metrics
from trainkit.trainer.run import Run, make_callbacks, overriding
from trainkit.trainer.skipped import skipped

log = logging.getLogger(__name__)
_PROFILED_STEPS = 5


def run(context: Context) -> Summary:
    config, splits = context.config, context.splits
    for name in filter(splits.has, ("train", "val")):  # mistakes in the data show before a large model is built
        splits.get(name)
    built, source = build_model(context, context.given.get("model")), splits.get("train")
    has_val = splits.has("val") and bool(splits.get("val"))
    metrics = Metrics(config.task if has_val else TaskConfig(), context.targets)
    planned = plan_model(context, built, source)
    best = _best(context, built, metrics) if has_val else Best(config.trainer.monitor, "min")
    engine = place_model(context, planned)
    step = prepare_training(context, planned, engine, best.mode)
    callbacks = make_callbacks(
        config, context.targets, context.given.get("callbacks", {}), engine.task, context.datamodule
    )
    if not has_val:
        _check_without_validation(context, step, callbacks)

    gauges = Gauges(engine.devices, context.watch)
    with _profiling(context, engine.devices) as profiler:
        run = Run(engine, callbacks | profiler, config, context.folder, lambda: step.state.dense)
        extended = context.weights if isinstance(context.weights, Grown) else None
        summary = Trainer(step, splits, metrics, best, run, config, gauges, planned.plan.estimate.memory[CPU].peak).fit(
            context.checkpoint, extended, planned.text
        )
    summary |= gauges.summary(context.world) | skipped(splits, context.world)
    log.info(f"\nTrained {summary['steps']:,} steps, at {rate(summary['samples_per_second'])} samples/s.")
    if summary["best"]:
        log.info("Best {metric}: {value:.4g}, at step {step}.".format(**summary["best"]))
    log.info(f"To see the curves: tensorboard --logdir {shown(context.folder)}")
    return summary


def _check_without_validation(context: Context, step: Step, callbacks: dict[str, Callback]) -> None:
    config = context.config.trainer
    if config.patience or config.val_every or config.val_batches or step.state.plateau_schedulers():
        raise TrainkitError(
            "trainer.patience, trainer.val_every, trainer.val_batches and plateau schedules need validation. "
            "Set data.val, as in data.val=0.1."
        )
    log.info("There is no data.val, so no validation and no best checkpoint. data.val=0.1 holds out a tenth.")
    for name in overriding(callbacks, "on_validate"):
        log.warning(f"callbacks.{name} has on_validate, which trainkit does not call without data.val.")


def _best(context: Context, built: BuiltModel, metrics: Metrics) -> Best:
    specs, checkpoint = context.config.callbacks, context.checkpoint
    classes = {name: context.targets.partial(spec, f"callbacks.{name}").func for name, spec in specs.items()}
    callbacks_log = bool(overriding(classes | context.given.get("callbacks", {}), "on_validate"))
    resumed = Best(**checkpoint.decode(checkpoint.state["best"])) if checkpoint else None
    return choose_best(built, metrics, context.splits.get("val"), context.world, callbacks_log, resumed)


class _Profile:
    def __init__(self, profiler: Any) -> None:
        self.profiler = profiler

    def on_step(self, run: object) -> None:
        self.profiler.step()


@contextlib.contextmanager
def _profiling(context: Context, devices: list[torch.device]) -> Iterator[dict[str, Any]]:
    """Trace a few steps after the first."""
    if not context.config.trainer.profile:
        yield {}
        return
    path = context.folder / f"profile-{context.world.rank}.trace.json"
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(
        activities=[
            kinds.CPU,
            *([kinds.CUDA] if any(device.type == "cuda" for device in devices) else []),
        ],
        schedule=torch.profiler.schedule(wait=0, warmup=1, active=_PROFILED_STEPS, repeat=1),
        on_trace_ready=lambda profiler: profiler.export_chrome_trace(str(path)),
    ) as profiler:
        yield {"trainer.profile": _Profile(profiler)}
    log.info(f"The profile is in {path}. Open it in Perfetto or chrome://tracing.")
