"""The last stage: the optimizers, the exchange of gradients, and the kind of step."""

import contextlib
import copy
import functools
import logging
from collections.abc import Collection

from torch import Tensor, nn

from trainkit.assemble.context import Context
from trainkit.assemble.passes import pass_order
from trainkit.assemble.planning import Planned
from trainkit.base import randomness
from trainkit.base.mapped import is_mapped
from trainkit.base.shards import own_rows
from trainkit.checkpoint import weights
from trainkit.config.paths import Tree, within
from trainkit.config.targets import call
from trainkit.engine.closure import ClosureStep
from trainkit.engine.dense import DenseOptimizer
from trainkit.engine.ema import EMA
from trainkit.engine.engine import Engine
from trainkit.engine.groups import Groups, Parameters, assign_parameters, make_groups, refuse_idle_groups
from trainkit.engine.optimizers import Optimizer, Optimizers
from trainkit.engine.ordinary import OrdinaryStep
from trainkit.engine.precision import LossScale
from trainkit.engine.schedules import Schedule
from trainkit.engine.state import Phase, TrainingState
from trainkit.engine.step import Step
from trainkit.engine.tracker import ParameterTracker, named_parameters
from trainkit.errors import TrainkitError, listing, suggest
from trainkit.lightning import setup as lightning
from trainkit.offload.state import making_optimizer
from trainkit.parallel.ddp import ReplicatedReducer
from trainkit.parallel.reducer import GradReducer
from trainkit.tasks.task import Task

log = logging.getLogger(__name__)


def prepare_training(context: Context, planned: Planned, engine: Engine, mode: str) -> Step:
    """`mode` says whether the monitored value should fall or rise."""
    config, built, tables = context.config, planned.built, engine.tables
    rows = {table.weight for table in tables.tables}
    if not trainable(engine.task):
        raise TrainkitError(
            "The model has no trainable parameters. Check trainer.freeze, and that its layers are registered."
        )
    with engine.sharded.holding_own_rows() if engine.sharded else contextlib.nullcontext():
        own_optimizers = engine.task.make_optimizers(rows)
    dense = own_optimizers or dense_optimizers(context, engine.task, rows, mode)
    _check_closures(context, list(dense.values()), has_tables=bool(rows))
    for line in (line for each in dense.values() for line in each.sizes()):
        log.info(line)

    order = pass_order(built, planned.plan, tables, context.cleanup)

    def phase(task: Task, own: list[DenseOptimizer], prefix: str = "") -> Phase:
        optimizers: dict[str, Optimizer] = {each.key: each for each in own}
        if rows and task is engine.task:
            optimizers["tables"], tables.factor = tables, dense[""].factor
        return Phase(task, Optimizers(optimizers), _reducer(context, planned, engine), prefix, order)

    phases = [phase(task, [dense[name]], f"{name}/") for name, task in built.optimizer_tasks.items()]
    phases.append(phase(engine.task, [each for name, each in dense.items() if name not in built.optimizer_tasks]))
    loss_scale = LossScale() if config.trainer.precision == "fp16" else None
    holds_frozen = context.checkpoint.state.get("holds_frozen", False) if context.checkpoint else True
    devices = {path: each.compute for path, each in planned.plan.modules.items()}
    optimizers, load_added = list(dense.values()), functools.partial(_load_added, context, built.model)
    state = TrainingState(
        engine,
        optimizers,
        phases,
        built.eval_modes(holds_frozen),
        ParameterTracker(engine.task, optimizers, devices, load_added),
        None if own_optimizers else functools.partial(_groups, context, built.model, rows),
        config.trainer.clip_norm,
        loss_scale,
        _ema(context, engine),
        holds_frozen,
    )
    step = lightning.make_step(state) or (ClosureStep if dense[""].needs_closure else OrdinaryStep)(state)
    context.cleanup.callback(step.close)
    if context.world.size > 1:
        randomness.seed_all(config.seed, 0, context.world.rank)  # each rank drops out its own units
    return step


def trainable(task: Task) -> Parameters:
    return {name: each for name, each in named_parameters(task).items() if each.requires_grad}


def dense_optimizers(context: Context, task: Task, rows: Collection[Tensor], mode: str) -> dict[str, DenseOptimizer]:
    """The torch optimizers by name; that of the key `optimizer` comes first, as "".

    `rows` are the tables' weights, which none of them gets.
    """
    names = {each: name for name, each in trainable(task).items() if each not in rows}
    groups = _groups(context, task.model, rows, {name: each for each, name in names.items()})
    members = {name: {each for group in own.values() for each in group["params"]} for name, own in groups.items()}
    for name in (name for name in context.config.optimizers if not members[name]):
        raise TrainkitError(f"optimizers.{name}.modules names no trainable parameter. Check it, and trainer.freeze.")
    if context.config.param_groups and context.splits.encoding.rules.refuses:
        refuse_idle_groups(task.model, rows, context.config.param_groups)
    return {
        name: _dense(context, name, {names[each]: each for each in names if each in members[name]}, own, mode)
        for name, own in groups.items()
    }


def _groups(context: Context, model: nn.Module, rows: Collection[Tensor], parameters: Parameters) -> dict[str, Groups]:
    """The groups that the config puts these parameters in, by optimizer."""
    config, modules = context.config, dict(model.named_modules(remove_duplicate=False))
    every_name = Tree(modules | {name: own_rows(each) for name, each in model.named_parameters(remove_duplicate=False)})
    assigned = assign_parameters(parameters, rows, every_name, config.optimizers)
    groups = make_groups(assigned, Tree(modules | dict(model.named_parameters())), config.param_groups, context.targets)
    return {name: groups[name] for name in ("", *config.optimizers)}


def _dense(context: Context, name: str, parameters: Parameters, groups: Groups, mode: str) -> DenseOptimizer:
    config, targets, own = context.config, context.targets, context.config.optimizers.get(name)
    spec, key = (own.optimizer, f"optimizers.{name}.optimizer") if own else (config.optimizer, "optimizer")
    make = targets.partial(spec or {}, key)
    with making_optimizer(parameters.values()):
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


def _reducer(context: Context, planned: Planned, engine: Engine) -> GradReducer:
    if context.world.size == 1:
        return GradReducer()
    modules, held, built = planned.plan.modules, planned.built.inventory.tensors, planned.built
    during = {each for path in held if modules[path].parallel.reduction == "overlapped" for each in held[path]}
    trained, kinds = set(trainable(built.task).values()), {each.device.type for each in during}
    is_free = context.config.parallel.modules == "auto" and not built.inventory.replicas(
        {path: each.compute for path, each in modules.items()}
    )

    def overlaps(parameter: nn.Parameter) -> bool:
        """The plan knows only the parameters that were trained at the start."""
        if parameter in during or parameter in trained:
            return parameter in during and not built.task.is_manual
        is_ordinary = parameter.is_floating_point() and parameter.numel() > 0 and not is_mapped(parameter)
        return is_free and is_ordinary and parameter.device.type in kinds and not built.task.is_manual

    reducer = ReplicatedReducer(built.model, context.world, overlaps)
    if engine.sharded:
        from trainkit.sharding.reducer import ShardedReducer  # which imports DTensor

        reducer = ShardedReducer(built.model, context.world, overlaps, engine.sharded)
    context.cleanup.callback(reducer.close)
    return reducer


def _ema(context: Context, engine: Engine) -> EMA | None:
    if not (config := context.config.trainer.ema):
        return None
    if trained := [table.path for table in engine.tables.tables if table.weight.requires_grad]:
        raise TrainkitError(
            f"trainer.ema would go through all rows of the table {trained[0]} in every step, and double its size. "
            "Remove trainer.ema, or train it as an ordinary module, with tables.modules=[]."
        )
    return EMA(engine.model, config.decay, context.machine.resolve(config.device, "trainer.ema.device"))


def _load_added(context: Context, model: nn.Module, paths: list[str]) -> None:
    """Fill the modules and parameters that the resumed run had added to its model."""
    assert context.checkpoint
    present = {name for named in (model.named_modules(), model.named_parameters()) for name, _ in named}
    if missing := [path for path in paths if path not in present]:
        raise TrainkitError(
            f"checkpoint.load: the run had added {listing(missing)} to its model. Make that again in a callback's "
            "load_state_dict or on_start; its weights and optimizer state are then filled in."
        )
    weights.load(model, context.checkpoint, {}, True, lambda name: any(within(name, path) for path in paths))
