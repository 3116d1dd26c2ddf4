"""`command=check`: a few steps under the configured layout, beside plain PyTorch on the CPU."""

import contextlib
import itertools
import logging
from collections.abc import Iterator
from typing import Any

import torch

from trainkit.assemble.context import Context
from trainkit.assemble.model import build_model
from trainkit.assemble.placing import place_model
from trainkit.assemble.planning import plan_model
from trainkit.assemble.training import prepare_training
from trainkit.checking.comparison import Comparison
from trainkit.checking.reference import Reference
from trainkit.data.sources.source import Batch, Source
from trainkit.errors import TrainkitError
from trainkit.probes.process import in_child_process
from trainkit.report.summary import Summary

log = logging.getLogger(__name__)
_STEPS = 3
_TOLERANCES = {"fp32": 1e-3, "bf16": 1e-1, "fp16": 2e-2}  # relative to the largest value


def run(context: Context) -> Summary:
    config, world = context.config, context.world
    if config.data.sharded and world.size > 1:
        raise TrainkitError(
            "command=check compares with one process that reads the whole batch, but with data.sharded=true each "
            "process has a stream of its own. Check with data that all of them can read."
        )
    reference = Reference(context)
    built, source = build_model(context, context.given.get("model")), context.splits.get("train")
    if built.optimizer_tasks or built.task.is_manual:
        raise TrainkitError(
            "command=check compares one loss and one update in a step, but optimizers.<name>.step and Lightning's "
            "manual optimization make several. Compare the losses of a short run with those under placement=cpu."
        )
    planned = plan_model(context, built, source)
    state = prepare_training(context, planned, place_model(context, planned), "min").state
    state.loss_scale = None
    comparison = Comparison(state, reference, _TOLERANCES[config.trainer.precision])
    wholes = _first_batches(source)
    shares = source.batches(0, 0, world.rank, world.size, config.trainer.micro_batches)
    with contextlib.closing(shares), _without_tf32():
        batches = zip(range(1, _STEPS + 1), wholes, shares, strict=False)
        steps = [comparison.step(whole, own, number) for number, whole, own in batches if whole]
    log.info("The layout agrees with plain PyTorch.")
    worst = {kind: max(each.get(kind, 0.0) for each in steps) for kind in steps[0]}
    return {"steps": len(steps), "processes": world.size, "differences": worst}


def _first_batches(source: Source) -> list[Batch]:
    """The user's code is run in a child process, or its generators would give the second reading other samples."""

    def read() -> list[Batch]:
        with contextlib.closing(source.batches(0, 0, 0, 1)) as batches:
            return list(itertools.islice(batches, _STEPS))

    return in_child_process(list, read) if source.runs_user_code else read()


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """By default cuDNN multiplies float32 with ten bits of precision, which is more error than the check allows."""
    backends: Any = torch.backends
    parts = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul
    with contextlib.ExitStack() as stack:
        for part in parts:
            stack.callback(setattr, part, "fp32_precision", part.fp32_precision)
        for part in (backends.cudnn, backends.cuda.matmul):
            with contextlib.suppress(RuntimeError):  # torch hides the older switch once the newer ones disagree with it
                stack.callback(setattr, part, "allow_tf32", part.allow_tf32)
                part.allow_tf32 = False
        for part in parts:
            part.fp32_precision = "ieee"
        yield
