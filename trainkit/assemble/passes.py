"""Choosing the order of a batch's passes, and refusing a pipeline that cannot run."""

import contextlib
import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from trainkit.base.devices import CPU
from trainkit.base.transfers import CARDS
from trainkit.engine.passes import Backward, Forward, PassOrder, in_turn
from trainkit.errors import TrainkitError
from trainkit.pipeline.schedule import Pipeline
from trainkit.placement.ties import KeptReplicas
from trainkit.plan.plan import Plan
from trainkit.probes.built import BuiltModel
from trainkit.tables.optimizer import RowOptimizer

Layout = Mapping[str, torch.device]


def is_pipelined(built: BuiltModel) -> bool:
    """Commands that do not train have no backward pass to reorder."""
    return built.config.parallel.pipeline and built.trains


def pass_order(built: BuiltModel, plan: Plan, tables: RowOptimizer, cleanup: contextlib.ExitStack) -> PassOrder:
    order: PassOrder = in_turn
    replicas = KeptReplicas()
    if is_pipelined(built):
        kind = next(device.type for device in plan.devices if device != CPU)
        trained = {weight.device for weight in built.model.parameters() if weight.requires_grad}
        order = pipeline = Pipeline(kind, len(trained), [tables, replicas])
        cleanup.callback(pipeline.close)
    if built.inventory.replicas({path: module.compute for path, module in plan.modules.items()}):
        return functools.partial(_keeping, replicas, order)
    return order


def _keeping(replicas: KeptReplicas, order: PassOrder, count: int, forward: Forward, backward: Backward) -> None:
    def collecting_backward(index: int, loss: Tensor) -> None:
        replicas.collecting = True
        try:
            backward(index, loss)
        finally:
            replicas.collecting = False

    with replicas.in_use():
        order(count, forward, collecting_backward)


def reduced_after_backward(built: BuiltModel, layout: Layout) -> set[str]:
    """The modules whose gradients are not complete when the last backward pass reaches them, as DDP would assume."""
    if is_pipelined(built):
        return set(layout)
    replicated = (weight for weights in built.inventory.replicas(layout).values() for weight in weights)
    return {path for weight in replicated for path in built.inventory.ties[weight]}


def check_pipeline(built: BuiltModel, layout: Layout, processes: int) -> None:
    if is_pipelined(built) and (obstacle := _obstacle(built, layout, processes)):
        raise TrainkitError(f"parallel.pipeline=true {obstacle}, or set parallel.pipeline=false.")


def _obstacle(built: BuiltModel, layout: Layout, processes: int) -> str | None:
    """Why a pipeline cannot run, and the fix."""
    config, cards = built.config, {layout[path] for path in built.inventory.holders} - {CPU}
    if config.trainer.micro_batches < 2:
        return "overlaps the micro-batches of a batch, and there is only one. Set trainer.micro_batches=8 or so"
    if config.data.batch_size == 1:
        return "overlaps the micro-batches of a batch, and a single row makes only one. Raise data.batch_size"
    if config.parallel.mode == "dp":
        return "gives each card a part of the model, and parallel.mode=dp gives each a copy. Use parallel.mode=ddp"
    if len(cards) < 2:
        return (
            f"needs a model that is split over two or more cards, and this one is on {next(iter(cards), CPU)}. "
            "Spread it with placement (to rehearse, set simulate.devices=2)"
        )
    if other := next((card for card in cards if card.type not in CARDS), None):
        return f"needs CUDA's streams, and {other} has none. Use CUDA cards"
    if built.task.is_manual:
        return "runs the backward passes itself, but this module does (automatic_optimization=False). Leave them to it"
    if processes > 1 and (norms := built.batch_norms()):
        return (
            f"reorders the backward passes, in which the processes exchange sums for the batch norm {norms[0]}. "
            "Name it in trainer.eval, use one process"
        )
    return None
