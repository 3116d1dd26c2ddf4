"""The last stage: the optimizers, the exchange of gradients, and the kind of step."""

import copy
import functools
import logging
from collections.abc import Collection

from torch import Tensor, nn

from trainkit.assemble.context import Context
from trainkit.assemble.passes import pass_order
from trainkit.assemble.planning import Planned
from trainkit.base import randomness
from trainkit.config.paths import Tree
from trainkit.config.targets import call
from trainkit.engine.closure import ClosureStep
from trainkit.engine.dense import DenseOptimizer
from trainkit.engine.ema import EMA
from trainkit.engine.engine import Engine
from trainkit.engine.groups import Groups, Parameters, assign_parameters, make_groups
from trainkit.engine.optimizers import Optimizer, Optimizers
from trainkit.engine.ordinary import OrdinaryStep
from trainkit.engine.precision import LossScale
from trainkit.engine.schedules import Schedule
from trainkit.engine.state import Phase, TrainingState
from trainkit.engine.step import Step
from trainkit.errors import TrainkitError, suggest
from trainkit.lightning import setup as lightning
from trainkit.offload.state import being_made
from trainkit.parallel.ddp import ReplicatedReducer
from trainkit.parallel.reducer import GradReducer
from trainkit.tasks.task import Task

log = logging.getLogger(__name__)


def prepare_training(context: Context, planned: Planned, engine: Engine, mode: str) -> Step:
    """`mode` says whether the monitored value should fall or rise."""
    config, built, tables = context.config, planned.built, engine.tables
    rows = {table.weight for table in tables.tables}
    parameters = {name: each for name, each in trainable(engine.task).items() if each not in rows}
    if not parameters and not any(each.requires_grad for each in rows):
        raise TrainkitError(
            "The model has no trainable parameters. Check trainer.freeze, and that its layers are registered."
        )
    dense = engine.task.make_optimizers(rows) or dense_optimizers(context, engine.task, rows, mode)
    parameters |= {name: each for own in dense.values() for name, each in own.parameters.items()}
    _check_closures(context, list(dense.values()), has_tables=bool(rows))
    for line in (line for each in dense.values() for line in each.sizes()):
        log.info(line)

    order = pass_order(built, planned.plan, tables, context.cleanup)

    def phase(task: Task, own: list[DenseOptimizer], prefix: str = "") -> Phase:
        optimizers: dict[str, Optimizer] = {each.key: each for each in own}
        if rows and task is engine.task:
            optimizers["tables"], tables.factor = tables, dense[""].factor
        return Phase(task, Optimizers(optimizers), _reducer(context, planned, own), prefix, order)

    phases = [phase(task, [dense[name]], f"{name}/") for name, task in built.optimizer_tasks.items()]
    phases.append(phase(engine.task, [each for name, each in dense.items() if name not in built.optimizer_tasks]))
    loss_scale = LossScale() if config.trainer.precision == "fp16" else None
    kept_in_eval = [built.inventory.modules[path] for path in built.selected("eval")]
    ema = _ema(context, engine, parameters)
    state = TrainingState(
        engine, parameters, list(dense.values()), phases, kept_in_eval, config.trainer.clip_norm, loss_scale, ema
    )
    step = lightning.make_step(state) or (ClosureStep if dense[""].needs_closure else OrdinaryStep)(state)
    context.cleanup.callback(step.close)
    if context.world.size > 1:
        randomness.seed_all(config.seed, 0, context.world.rank)  # each rank drops out its own units
    return step


def trainable(task: Task) -> Parameters:
    names = {each: name for name, each in task.model.named_parameters()}
    if isinstance(task.loss, nn.Module):
        names |= {each: name for name, each in task.loss.named_parameters("task.loss") if each not in names}
    return {name: each for each, name in names.items() if each.requires_grad}


def dense_optimizers(context: Context, task: Task, rows: Collection[Tensor], mode: str) -> dict[str, DenseOptimizer]:
    """The torch optimizers by name; that of the key `optimizer` comes first, as "".

    `rows` are the tables' weights, which none of them gets.
    """
    config, model = context.config, task.model
    parameters = {name: each for name, each in trainable(task).items() if each not in rows}
    modules = dict(model.named_modules(remove_duplicate=False))
    every_name = Tree(modules | dict(model.named_parameters(remove_duplicate=False)))
    assigned = assign_parameters(parameters, rows, every_name, config.optimizers)
    groups = make_groups(assigned, Tree(modules | dict(model.named_parameters())), config.param_groups, context.targets)
    return {name: _dense(context, name, assigned[name], groups[name], mode) for name in ("", *config.optimizers)}


def _dense(context: Context, name: str, parameters: Parameters, groups: Groups, mode: str) -> DenseOptimizer:
    config, targets, own = context.config, context.targets, context.config.optimizers.get(name)
    spec, key = (own.optimizer, f"optimizers.{name}.optimizer") if own else (config.optimizer, "optimizer")
    make = targets.partial(spec or {}, key)
    with being_made(parameters.values()):
        optimizer = call(make, key, [copy.copy(group) for group in groups.values()])
    for pattern, group in groups.items():
        for argument in group.keys() - {"params", *optimizer.defaults}:
            hint = suggest(argument, optimizer.defaults, "arguments")
            raise TrainkitError(f"param_groups.{pattern}.{argument}: the {key} takes no such argument. {hint}")
    schedule = functools.partial(Schedule, spec=config.scheduler, targets=targets, mode=mode)
    if own and own.scheduler != "same":
        schedule = functools.partial(schedule, spec=own.scheduler, key=f"optimizers.{name}.scheduler")
    return DenseOptimizer(parameters, optimizer, list(groups), make, schedule, name)


def _check_closures(context: Context, dense: list[DenseOptimizer], has_tables: bool) -> None:
    trainer = context.config.trainer
    for each in (each for each in dense if each.needs_closure):
        is_alone = len(dense) == 1 and len({own.device for own in each.parameters.values()}) == 1 and not has_tables
        if not is_alone or trainer.clip_norm or trainer.precision == "fp16":
            raise TrainkitError(
                f"{each.key}: this one takes all gradients as one vector, so it cannot be used with tables, several "
                "devices or optimizers, trainer.clip_norm or fp16. Drop those, or choose another optimizer."
            )


def _reducer(context: Context, planned: Planned, dense: list[DenseOptimizer]) -> GradReducer:
    if context.world.size == 1:
        return GradReducer()
    modules, held, built = planned.plan.modules, planned.built.inventory.tensors, planned.built
    parameters = list(dict.fromkeys(parameter for each in dense for parameter in each.parameters.values()))
    during = {each for path in held if modules[path].parallel.reduction == "overlapped" for each in held[path]}
    overlapped = [each for each in parameters if each in during and each.requires_grad and not built.task.is_manual]
    reducer = ReplicatedReducer(built.model, context.world)
    context.cleanup.callback(reducer.close)
    reducer.set_parameters(parameters, overlapped)
    return reducer


def _ema(context: Context, engine: Engine, parameters: Parameters) -> EMA | None:
    if not (config := context.config.trainer.ema):
        return None
    if trained := [table.path for table in engine.tables.tables if table.weight.requires_grad]:
        raise TrainkitError(
            f"trainer.ema would go through all rows of the table {trained[0]} in every step, and double its size. "
            "Remove trainer.ema, or train it as an ordinary module, with tables.modules=[]."
        )
    wanted, saved = set(parameters.values()), reversed(engine.model.state_dict(keep_vars=True).items())
    names = {each: name for name, each in saved if isinstance(each, nn.Parameter) and each in wanted}
    device = context.machine.resolve(config.device, "trainer.ema.device")
    return EMA({name: each for each, name in reversed(names.items())}, config.decay, device)
