"""The last stage: the optimizers, and the exchange of gradients."""

import functools
import logging

from torch import nn

from trainkit.assemble.context import Context
from trainkit.assemble.planning import Planned
from trainkit.base import randomness
from trainkit.config.paths import Tree
from trainkit.engine.dense import DenseOptimizer
from trainkit.engine.engine import Engine, Training
from trainkit.engine.groups import make_groups
from trainkit.engine.optimizers import Optimizer, Optimizers
from trainkit.engine.precision import LossScale
from trainkit.engine.schedules import Schedule
from trainkit.errors import TrainkitError
from trainkit.parallel.ddp import Replication
from trainkit.tasks.task import Task

log = logging.getLogger(__name__)


def prepare_training(context: Context, planned: Planned, engine: Engine, mode: str) -> None:
    """`mode` says whether the monitored value should fall or rise."""
    config, tables = context.config, engine.tables
    rows = {table.weight for table in tables.tables}
    parameters = {name: each for name, each in trainable(engine.task).items() if each not in rows}
    if not parameters and not any(each.requires_grad for each in rows):
        raise TrainkitError(
            "The model has no trainable parameters. Check trainer.freeze, and that its layers are registered."
        )
    dense = dense_optimizer(context, engine.model, parameters, mode)
    is_simple = len({each.device for each in parameters.values()}) == 1 and not rows
    if dense.needs_closure and (not is_simple or config.trainer.clip_norm or config.trainer.precision == "fp16"):
        raise TrainkitError(
            "optimizer: this one takes all gradients as one vector, so it cannot be used with tables, several "
            "devices, trainer.clip_norm or fp16. Drop those, or choose another optimizer."
        )
    optimizers: dict[str, Optimizer] = {"optimizer": dense}
    if rows:
        optimizers["tables"], tables.factor = tables, dense.factor
    replication = _replication(context, planned, list(parameters.values())) if context.world.size > 1 else None
    loss_scale = LossScale() if config.trainer.precision == "fp16" else None
    training = Training(parameters, Optimizers(optimizers), dense, replication, config.trainer.clip_norm, loss_scale)
    engine.start_training(training, [planned.built.inventory.modules[path] for path in planned.built.selected("eval")])


def trainable(task: Task) -> dict[str, nn.Parameter]:
    names = {each: name for name, each in task.model.named_parameters()}
    if isinstance(task.loss, nn.Module):
        names |= {each: name for name, each in task.loss.named_parameters("task.loss") if each not in names}
    return {name: each for each, name in names.items() if each.requires_grad}


def dense_optimizer(
    context: Context, model: nn.Module, parameters: dict[str, nn.Parameter], mode: str
) -> DenseOptimizer:
    config, targets = context.config, context.targets
    tree = Tree({**dict(model.named_modules(remove_duplicate=False)), **dict(model.named_parameters())})
    groups = make_groups(parameters, tree, config.param_groups, targets)
    schedule = functools.partial(Schedule, spec=config.scheduler, targets=targets, mode=mode)
    return DenseOptimizer(parameters, groups, targets.partial(config.optimizer, "optimizer"), schedule)


def _replication(context: Context, planned: Planned, parameters: list[nn.Parameter]) -> Replication:
    modules, held = planned.plan.modules, planned.built.inventory.tensors
    during = {each for path in held if modules[path].parallel.reduction == "overlapped" for each in held[path]}
    replication = Replication(
        parameters, [each for each in parameters if each in during], planned.built.model, context.world
    )
    context.cleanup.callback(replication.close)
    randomness.seed_all(context.config.seed, 0, context.world.rank)  # each rank drops out its own units
    return replication
