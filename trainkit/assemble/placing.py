"""The fourth stage: acting on the plan. It makes the tables' rows, moves and wraps the modules, and loads weights."""

import functools
import re
from dataclasses import replace

import torch
from torch import nn

from trainkit.assemble.context import Context
from trainkit.assemble.faults import explained
from trainkit.assemble.passes import is_pipelined
from trainkit.assemble.planning import Planned, table_rule
from trainkit.assemble.sharding import sharded
from trainkit.base import memory
from trainkit.base.devices import CPU
from trainkit.base.transfers import CARDS
from trainkit.base.wrappers import wrap
from trainkit.checkpoint import weights
from trainkit.checkpoint.reader import Checkpoint
from trainkit.config.paths import lineage
from trainkit.engine.engine import Engine
from trainkit.engine.precision import PRECISIONS
from trainkit.errors import TrainkitError, one_line, size
from trainkit.lightning import setup as lightning
from trainkit.offload import state
from trainkit.offload.weights import streaming_weights
from trainkit.parallel.batch_norm import SharedStatistics
from trainkit.parallel.dp import DataParallel
from trainkit.parallel.lockstep import Lockstep
from trainkit.placement.compile import Compile
from trainkit.placement.inputs import route
from trainkit.placement.move import move, move_model
from trainkit.placement.recompute import Recompute
from trainkit.plan.inventory import Inventory, loose_tensors
from trainkit.plan.make import what_to_move
from trainkit.plan.plan import Plan
from trainkit.probes.splitting import check_where_placed
from trainkit.report import plan_text
from trainkit.tables import setup
from trainkit.tables.construct import require_room
from trainkit.tables.optimizer import Cards, RowOptimizer
from trainkit.tables.unseen import UnseenRows


def place_model(context: Context, planned: Planned) -> Engine:
    config, world, built, plan = context.config, context.world, planned.built, planned.plan
    context.cleanup.enter_context(explained(config, built.inventory, functools.partial(_out_of_memory, planned)))
    host = plan.estimate.memory[CPU]
    if world.size > 1:
        context.hosts.require_room(host.peak)
    elif host.registered:
        _require_room_to_offload(host.parameters + host.optimizer + host.registered)
    elif built.tables:
        require_room(host.parameters + host.optimizer, "The model, with its tables and their optimizer state,")
    lockstep, modules = Lockstep(world), None
    is_adapter = isinstance(context.weights, weights.Foreign) and context.weights.is_adapter
    if planned.units:
        if context.weights and is_adapter:  # peft loads it, and needs whole weights
            weights.load(built.model, context.weights, {}, strict=False)
        layout = {path: each.compute for path, each in plan.modules.items()}
        modules = context.cleanup.enter_context(sharded(context, built, planned.units, layout, lockstep))
    setup.make_rows(built.tables, config.tables.init_scale, config.seed, world, fill=not context.checkpoint)
    apply_plan(built.inventory, plan)
    _place_loss(planned)
    _wrap(context, planned)
    _offload(context, planned)
    tables = _attach_tables(context, planned)
    if context.weights and not (modules and is_adapter):
        shards = {id(table.weight): (table.rows, table.own) for table in tables.tables}
        later = _added_by_callbacks(context)
        is_strict, trains = context.checkpoint is not None, config.command in ("train", "plan", "check")
        weights.load(
            built.model, context.weights, shards, is_strict, lambda name: later.isdisjoint(lineage(name)), trains
        )
    unseen = UnseenRows(context.splits.encoding, built.model, tables.tables, world)
    engine = Engine(
        built.task, tables, unseen, plan.devices, PRECISIONS[config.trainer.precision], world, lockstep, modules
    )
    checked = planned.checked
    if checked.is_put_off and planned.source:
        checked = check_where_placed(built, engine, planned.source)
    context.cleanup.enter_context(unseen.watching())
    engine.splits_exactly, engine.tested = not config.parallel.allow_coupled, checked.tested
    if world.size > 1 and not is_pipelined(built):
        engine.lockstep.in_training |= bool(checked.changing)  # so that no process leaves a forward pass out
        engine.shared_statistics = context.cleanup.enter_context(SharedStatistics(built.model, engine.lockstep))
    start = context.weights if isinstance(context.weights, Checkpoint) else None
    context.cleanup.enter_context(built.task.placed(engine, start, context.checkpoint is not None))
    return engine


def _added_by_callbacks(context: Context) -> set[str]:
    """The paths that the resumed run had added to its model, and which its callbacks have yet to make again."""
    if context.config.command != "train" or not context.checkpoint:
        return set()
    return set(context.checkpoint.state.get("parameters", {}).get("added", ()))


def apply_plan(inventory: Inventory, plan: Plan) -> None:
    offloaded = {path for path, module in plan.modules.items() if module.storage != module.compute}
    move_model(inventory, {path: module.compute for path, module in plan.modules.items()}, offloaded)
    route(inventory, plan)
    lightning.set_devices((module, plan.modules[path].compute) for path, module in inventory.modules.items())


def _wrap(context: Context, planned: Planned) -> None:
    built, modules = planned.built, planned.built.inventory.modules
    for module in dict.fromkeys(modules[path] for path in built.selected("recompute")):
        context.cleanup.callback(wrap(module, Recompute()))
    for module, path in {modules[path]: path for path in built.selected("compile")}.items():
        device = planned.plan.modules[next(iter(built.inventory.holders_within(path)), path)].compute
        context.cleanup.callback(wrap(module, Compile(device)))
    replicated = {modules[path]: path for path, each in planned.plan.modules.items() if each.parallel.replicas}
    for module, path in replicated.items():
        context.cleanup.callback(wrap(module, DataParallel(path, planned.plan.modules[path].parallel.replicas)))


def _offload(context: Context, planned: Planned) -> None:
    built, inventory = planned.built, planned.built.inventory
    dense = {path: each for path, each in planned.plan.modules.items() if each.offload and path not in built.tables}
    parameters = (each for path in dense for each in inventory.modules[path].parameters(recurse=False))
    context.cleanup.enter_context(state.offloading_state(parameters))
    if paths := [path for path, each in dense.items() if each.offload == "weights"]:
        in_transit = {card: use.in_transit for card, use in planned.plan.estimate.memory.items()}
        context.cleanup.enter_context(streaming_weights(inventory, paths, built.selected("recompute"), in_transit))


def _require_room_to_offload(needed: int) -> None:
    if needed > memory.limit():
        raise TrainkitError(
            f"offload: with all that is offloaded, the model needs {size(needed)} of host memory, but this machine has "
            f"{size(memory.limit())}. Offload less, choose an optimizer with less state, or shard tables over more "
            "machines with parallel.mode=ddp."
        )


def _attach_tables(context: Context, planned: Planned) -> RowOptimizer:
    built, plan = planned.built, planned.plan
    cards = Cards(
        first=next((each for each in plan.devices if each.type in CARDS), None),
        offloaded=[path for path in built.tables if plan.modules[path].offload],
        cache={card: each.cache for card, each in plan.estimate.memory.items()},
    )
    config = replace(context.config.tables, optimizer=table_rule(built))
    attached = setup.attached(built.tables, config, context.world, len(plan.devices) > 1, cards, context.config.seed)
    return context.cleanup.enter_context(attached)


def _place_loss(planned: Planned) -> None:
    """Move the loss's tensors, such as class weights, to where the output is likely to be."""
    loss, inventory, trace = planned.built.task.loss, planned.built.inventory, planned.costs.trace
    last = next((path for path in reversed(trace.order if trace else []) if path in inventory.holders), "")
    known = {id(each) for own in inventory.tensors.values() for each in own}
    held = list(loss.buffers()) if isinstance(loss, nn.Module) else loose_tensors(loss, known)
    move([each for each in held if id(each) not in known], planned.plan.modules[last].compute)


def _out_of_memory(planned: Planned, error: BaseException) -> str:
    named = re.search(r"(sim|GPU)[: ](\d+)", str(error))
    device = torch.device("sim" if named[1] == "sim" else "cuda", int(named[2])) if named else CPU
    advice = what_to_move(device, planned.choices, planned.costs)
    return f"{one_line(error)[:200]}. {advice}\n{plan_text.memory(planned.plan)}"
