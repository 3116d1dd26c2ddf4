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
from trainkit.callback import Callback
from trainkit.checkpoint.grown import Grown
from trainkit.commands.accounts import skipped
from trainkit.config.schema import TaskConfig
from trainkit.errors import TrainkitError
from trainkit.probes.subject import Subject
from trainkit.report.gauges import Gauges
from trainkit.report.summary import Summary
from trainkit.report.text import rate
from trainkit.trainer.loop import Trainer
from trainkit.trainer.metrics import Metrics
from trainkit.trainer.scoring import Best, monitor_mode

log = logging.getLogger(__name__)
_PROFILED_STEPS = 5


def run(context: Context) -> Summary:
    config, splits = context.config, context.splits
    source = splits.get("train")
    has_val = splits.has("val") and bool(splits.get("val"))
    metrics = Metrics(config.task if has_val else TaskConfig(), context.targets)
    planned = plan_model(context, build_model(context, context.given.get("model")), source)
    best = Best(config.trainer.monitor, _rehearsed_mode(context, planned.built, metrics) if has_val else "min")
    engine = place_model(context, planned)
    prepare_training(context, planned, engine, best.mode)
    if not has_val:
        if config.trainer.patience or config.trainer.val_every or engine.training.dense.schedule.on_plateau:
            raise TrainkitError(
                "trainer.patience, trainer.val_every and plateau schedules need validation. "
                "Set data.val, as in data.val=0.1."
            )
        log.info("There is no data.val, so no validation and no best checkpoint. data.val=0.1 holds out a tenth.")
    callbacks = {name: context.targets.create(spec, f"callbacks.{name}") for name, spec in config.callbacks.items()}
    for name, callback in callbacks.items():
        _check_hooks(name, callback)

    gauges = Gauges(engine.devices, context.watch)
    with _profiling(context, engine.devices) as profiler:
        trainer = Trainer(engine, splits, metrics, best, callbacks | profiler, config, context.folder, gauges)
        extended = context.weights if isinstance(context.weights, Grown) else None
        summary = trainer.fit(context.checkpoint, extended, planned.text)
    summary |= gauges.summary(context.world) | skipped(splits, context.world)
    log.info(f"\nTrained {summary['steps']:,} steps, at {rate(summary['samples_per_second'])} samples/s.")
    if summary["best"]:
        log.info("Best {metric}: {value:.4g}, at step {step}.".format(**summary["best"]))
    log.info(f"To see the curves: tensorboard --logdir {shown(context.folder)}")
    return summary


def _rehearsed_mode(context: Context, built: Subject, metrics: Metrics) -> str:
    """Mistakes in the metrics and in `trainer.monitor` show now, rather than after an epoch."""
    may_be_own = built.task.has_scalars and context.config.trainer.monitor != "val/loss"
    scalars = None
    if metrics.named or may_be_own:
        scalars = context.world.first(lambda: metrics.rehearse(built, context.splits.get("val")))
    return monitor_mode(context.config, metrics.named, scalars if may_be_own else ())


def _check_hooks(name: str, callback: object) -> None:
    hooks = [each for each in vars(Callback) if each.startswith("on_")]
    own = [each for each in dir(callback) if each.startswith("on_")]
    if not own or set(own) - set(hooks):
        found = (
            f"has {', '.join(sorted(set(own) - set(hooks)))}, which would never be called" if own else "has no hooks"
        )
        raise TrainkitError(f"callbacks.{name} {found}. The hooks of trainkit.Callback are {', '.join(hooks)}.")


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
