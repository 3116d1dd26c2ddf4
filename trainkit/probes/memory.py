"""What training will need beyond the weights: the optimizer's state, and a trace of one step's tensors."""

import functools
import logging
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from trainkit.base.nested import nbytes, tensors
from trainkit.base.wrappers import wrap
from trainkit.config.schema import RatesConfig
from trainkit.data.sources.source import Batch, Source
from trainkit.engine.dense_state import sample_state
from trainkit.engine.precision import PRECISIONS
from trainkit.offload import slices, weights
from trainkit.placement.recompute import Recompute
from trainkit.plan import trace
from trainkit.plan.costs import OptimizerCost
from trainkit.plan.shape_only import forget_large_values
from trainkit.probes.built import BuiltModel
from trainkit.probes.process import ProbeFailed, in_child_process

log = logging.getLogger(__name__)
_LOOKED_AT = 32 << 20  # bytes of batches searched for the largest


def optimizer_cost(make: Callable[..., Any]) -> OptimizerCost:
    def measure(make: Callable[..., Any]) -> OptimizerCost:
        large = {name: value for name, value in sample_state(make).items() if isinstance(value, Tensor) and value.dim()}
        state, takes_roots = (
            sum(value.numel() for value in large.values()) / 64,
            bool(large.keys() - {"momentum_buffer"}),
        )
        return OptimizerCost(state, takes_roots, getattr(make, "func", None) in slices.ELEMENTWISE)

    try:
        return in_child_process(measure, lambda: make)
    except ProbeFailed as failure:
        log.info(f"The plan takes the optimizer to need what Adam does, because a test of it failed: {failure}.")
        return OptimizerCost()


def trace_step(
    built: BuiltModel, source: Source | None, processes: int, offloaded: Collection[str]
) -> trace.Trace | None:
    """Record the allocations of one step. `offloaded` modules work on copies of their weights, as in training."""
    if source is None:
        log.warning("There is no data, so the plan leaves activations out. Set data.train to count them.")
        return None

    def read() -> list[Batch]:
        forget_large_values(built.inventory)
        return _largest_batch(built, source, processes)

    try:
        return built.probe(functools.partial(_record, offloaded), read)
    except ProbeFailed as failure:
        log.warning(
            f"The plan leaves activations out, because a test step on the CPU failed: {failure}. If a card then runs "
            "short, set placement by hand, or raise trainer.micro_batches."
        )
        return None


def _size(batches: Any) -> int:
    return sum(map(nbytes, tensors(batches)))


def _largest_batch(built: BuiltModel, source: Source, processes: int) -> list[Batch]:
    rows, parts = -(-source.reading.batch_size // processes), built.config.trainer.micro_batches
    batches = source.peek(rows, parts)
    if source.varies and (count := min(64, _LOOKED_AT // max(1, _size(batches)))) > 1:
        batches = source.peek(rows, parts, count)
    return [max(batches, key=_size, default=[])]


def _record(offloaded: Collection[str], built: BuiltModel, batches: list[Batch]) -> trace.Trace:
    precision, micro_batches = PRECISIONS[built.config.trainer.precision], batches[0][:2]

    def loss(fields: Any) -> Tensor:
        with torch.autocast("cpu", precision, enabled=bool(precision)), torch.set_grad_enabled(built.trains):
            return built.run(fields).loss

    for path in built.selected("recompute"):
        wrap(built.inventory.modules[path], Recompute(changing=set()))
    losses = [functools.partial(loss, part.fields) for part in micro_batches]
    dense = [path for path in offloaded if path not in built.tables]
    for parameter in {weight for path in dense for weight in built.inventory.modules[path].parameters(recurse=False)}:
        if parameter.requires_grad:  # its gradient leaves the card at once
            parameter.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
    with weights.streaming_weights(built.inventory, dense, built.selected("recompute")):
        rates = (built.config.simulate.rates or RatesConfig()) if built.config.parallel.pipeline else None
        return trace.record(built.inventory, losses, micro_batches, rates)
