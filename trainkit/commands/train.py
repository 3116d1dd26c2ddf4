"""`command=train`."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch

from trainkit.build.session import Session
from trainkit.callback import Callback
from trainkit.errors import TrainkitError
from trainkit.report.console import shown
from trainkit.report.text import rate
from trainkit.trainer.loop import Trainer
from trainkit.trainer.scoring import Best, make_metrics, monitor_mode

log = logging.getLogger(__name__)
_PROFILED_STEPS = 5


def run(session: Session) -> dict[str, Any]:
    config, splits = session.config, session.splits
    source = splits.get("train")
    has_val = splits.has("val") and bool(splits.get("val"))
    metrics = make_metrics(config.task.metrics, session.targets) if has_val else {}
    best = Best(config.trainer.monitor, monitor_mode(config, metrics) if has_val else "min")
    session.decide(source)
    session.place()
    step = session.make_step(best.mode)
    if not has_val:
        if config.trainer.patience or config.trainer.val_every or step.optimization.on_plateau:
            raise TrainkitError(
                "trainer.patience, trainer.val_every and plateau schedules need validation. "
                "Set data.val, as in data.val=0.1."
            )
        log.info("There is no data.val, so no validation and no best checkpoint. data.val=0.1 holds out a tenth.")
    callbacks = {name: session.targets.create(spec, f"callbacks.{name}") for name, spec in config.callbacks.items()}
    for name, callback in callbacks.items():
        _check_hooks(name, callback)

    gauges = session.gauges()
    with _profiling(session) as profiler:
        trainer = Trainer(step, splits, metrics, best, callbacks | profiler, config, session.folder, gauges)
        summary = trainer.fit(session.checkpoint, session.total_steps(), session.plan_text)
    summary |= gauges.summary(session.world) | session.skipped()
    log.info(f"\nTrained {summary['steps']:,} steps, at {rate(summary['samples_per_second'])} samples/s.")
    if summary["best"]:
        log.info("Best {metric}: {value:.4g}, at step {step}.".format(**summary["best"]))
    log.info(f"To see the curves: tensorboard --logdir {shown(session.folder)}")
    return summary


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
def _profiling(session: Session) -> Iterator[dict[str, Any]]:
    """Trace a few steps after the first."""
    if not session.config.trainer.profile:
        yield {}
        return
    path = session.folder / f"profile-{session.world.rank}.trace.json"
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(
        activities=[
            kinds.CPU,
            *([kinds.CUDA] if any(device.type == "cuda" for device in session.plan.devices) else []),
        ],
        schedule=torch.profiler.schedule(wait=0, warmup=1, active=_PROFILED_STEPS, repeat=1),
        on_trace_ready=lambda profiler: profiler.export_chrome_trace(str(path)),
    ) as profiler:
        yield {"trainer.profile": _Profile(profiler)}
    log.info(f"The profile is in {path}. Open it in Perfetto or chrome://tracing.")
