"""The third stage: probing the model, and deciding where everything goes. Nothing moves to a card here."""

import logging
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from trainkit.assemble.context import Context
from trainkit.assemble.passes import check_pipeline, is_pipelined, reduced_after_backward
from trainkit.assemble.sharding import check_units, plan_units, shard_size
from trainkit.base import memory, wrappers
from trainkit.base.devices import CPU, Machine
from trainkit.base.files import write_json
from trainkit.config.paths import label, lineage
from trainkit.data.sources.source import Source
from trainkit.errors import TrainkitError
from trainkit.parallel import ddp
from trainkit.placement.inputs import unroute
from trainkit.placement.move import move_model
from trainkit.plan import auto, offload
from trainkit.plan.assign import Choice, assign
from trainkit.plan.costs import Costs, Layout, OptimizerCost, Passes
from trainkit.plan.inventory import Inventory
from trainkit.plan.make import layout_of, make_plan, with_caches
from trainkit.plan.plan import Offloaded, Parallelism, Plan
from trainkit.probes import replicas
from trainkit.probes.built import BuiltModel
from trainkit.probes.memory import optimizer_cost, trace_step
from trainkit.probes.splitting import Checked, check_splitting
from trainkit.report import plan_text
from trainkit.sharding.units import Unit, holders_of
from trainkit.tables import rules, setup
from trainkit.tables.cache import slot_bytes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Planned:
    built: BuiltModel
    plan: Plan
    text: str
    choices: Mapping[str, Choice]  # these two explain a device that runs out of memory
    costs: Costs
    source: Source | None  # that the probes read
    checked: Checked
    units: list[Unit]  # of `parallel.shard`


def plan_model(context: Context, built: BuiltModel, source: Source | None) -> Planned:
    """Decide where each module lives. The first process runs the probes, so that all decide from the same facts."""
    config, world = context.config, context.world
    only_planning = config.command == "plan"
    processes = config.parallel.processes if only_planning else world.size
    choices = assign(built.inventory, config.placement, context.machine)
    uses_cards = any(each.device != CPU and (each.device or context.machine.own) for each in choices.values())
    if not only_planning and (uses_cards or processes > 1 or config.trainer.micro_batches > 1):
        _bring_to_host(built.inventory)

    offloads = offload.resolve(built.inventory, config.offload)
    kinds = {path: each.kind for path, each in offloads.items() if choices[path].device != CPU}
    costs = _costs(context, built, source, processes, kinds, traced=uses_cards or only_planning)
    if units := plan_units(context, built, processes):
        costs = replace(costs, units=[each.parameters for each in units], shard_size=shard_size(config, processes))
    has_choice = any(each.device is None for each in choices.values())
    count, room = _least_of(context, context.machine.own if has_choice else ())
    choices = auto.complete(choices, context.machine.own[:count], room, costs)
    layout = layout_of(choices)
    offload.check(built.inventory, config.offload, offloads, choices)
    offloaded = [path for path, kind in kinds.items() if kind == "weights" and layout[path] != CPU]
    _check_wrappers(built, layout, offloaded)
    check_pipeline(built, layout, processes)
    parallel: dict[str, Parallelism] = {}
    if config.parallel.mode == "dp":
        parallel = _data_parallel(built, source, layout, offloaded, context.machine)
    elif config.parallel.mode == "ddp":
        parallel = _distributed(built, layout, offloaded, holders_of(built.inventory, units))
    plan = with_caches(make_plan(choices, costs, parallel), config.tables.cache, _cacheable(built, processes))
    checked = Checked()
    if source and not only_planning:
        checked = world.first(lambda: check_splitting(built, source, processes))
    check_units(built, units, layout, [path for path in kinds if layout[path] != CPU], checked.changing)

    text = plan_text.describe(plan, with_memory=only_planning or len(plan.devices) > 1)
    log.info(f"\n{text}\n")
    for advice in plan.advice:
        log.warning(advice)
    world.first(lambda: write_json(context.folder / "plan.json", plan.to_json()))
    return Planned(built, plan, text, choices, costs, source, checked, units)


def plan_without_data(inventory: Inventory, placement: Mapping[str, str], machine: Machine) -> Plan:
    """The plan for `trainkit.place`, which knows neither the batch nor the optimizer, and so assumes Adam."""
    costs = Costs(inventory, lambda device: None if device == CPU else machine.capacity(device))
    choices = assign(inventory, placement, machine)
    own = machine.own if any(each.device is None for each in choices.values()) else ()
    return make_plan(auto.complete(choices, own, _room(machine, own), costs), costs, {})


def _bring_to_host(inventory: Inventory) -> None:
    """Probes run on the CPU, and a model from an earlier run may still be on its cards."""
    is_away = any(not each.is_cpu for own in inventory.tensors.values() for each in own)
    if is_away and inventory.sizes[""][1] < memory.limit() / 2:
        unroute(inventory.model)
        move_model(inventory, dict.fromkeys(inventory.modules, CPU))


def _costs(
    context: Context,
    built: BuiltModel,
    source: Source | None,
    processes: int,
    kinds: Mapping[str, Offloaded],
    traced: bool,
) -> Costs:
    config, world, inventory = context.config, context.world, built.inventory
    optimizer = OptimizerCost(0, False)
    if built.trains:
        specs = {f"optimizers.{name}.optimizer": each.optimizer or {} for name, each in config.optimizers.items()}
        makers = [context.targets.partial(spec, key) for key, spec in {"optimizer": config.optimizer, **specs}.items()]
        optimizer = world.first(lambda: max(map(optimizer_cost, makers), key=lambda each: each.state))
    ratios = {
        path: rules.state_ratio(table_rule(built), each.embedding_dim, each.weight.dtype)
        for path, each in built.tables.items()
    }
    offloaded = [path for path, kind in kinds.items() if kind == "weights"]
    trace = (
        world.first(lambda: trace_step(built, source, processes, offloaded))
        if any(world.gather(bool(traced)))
        else None
    )
    # Weights that were never written, as in `plan` or with tables.init_scale, take no memory yet.
    resident = sum(memory.resident(each) for own in inventory.tensors.values() for each in own)
    overhead = max(0, memory.usage()[0] - resident)
    host_limit = memory.limit()

    def capacity(device: torch.device) -> int | None:
        return host_limit if device == CPU else context.machine.capacity(device)

    recomputed = {path for each in built.selected("recompute") for path in inventory.tree.subtree(each)}
    passes = Passes(
        config.trainer.micro_batches, built.trains, bool(config.trainer.clip_norm), recomputed, is_pipelined(built)
    )
    return Costs(inventory, capacity, trace, optimizer, ratios, processes, overhead, kinds, passes)


def table_rule(built: BuiltModel) -> Any:
    """The tables' optimizer. A command that does not train gets SGD, which has no state to allocate."""
    return built.config.tables.optimizer if built.trains else "sgd"


def _cacheable(built: BuiltModel, processes: int) -> dict[str, int]:
    """For each table that could have a cache, the size of one that holds all of this process's rows."""
    return {
        path: -(-table.num_embeddings // processes)
        * slot_bytes(table_rule(built), table.embedding_dim, table.weight.dtype)
        for path, table in setup.distinct(built.tables).items()
        if table.weight.dtype in rules.FUSED_DTYPES
    }


def _room(machine: Machine, accelerators: tuple[torch.device, ...]) -> float:
    return min((machine.capacity(each) or math.inf for each in accelerators), default=math.inf)


def _least_of(context: Context, accelerators: tuple[torch.device, ...]) -> tuple[int, float]:
    """The number and size of accelerators that every process has, so that `auto` gives all the same layout."""
    counts, rooms = zip(*context.world.gather((len(accelerators), _room(context.machine, accelerators))), strict=True)
    if min(counts) < max(counts):
        log.warning(
            f"The processes have from {min(counts)} to {max(counts)} accelerators, so auto uses {min(counts)} in each. "
            "To use all, give each process as many."
        )
    return min(counts), min(rooms)


def _check_wrappers(built: BuiltModel, layout: Layout, offloaded: Collection[str]) -> None:
    built.selected("eval")
    for path in built.selected("compile"):
        if related := [each for each in (*built.inventory.tree.subtree(path), *lineage(path)) if each in offloaded]:
            raise TrainkitError(
                f"trainer.compile: {label(related[0])} is under offload with its weights, which come to the card "
                "one operator at a time, and compiled code has no such steps. Offload only its optimizer state, or "
                f"take {label(path)} out of trainer.compile."
            )
    for key in ("compile", "recompute"):
        for path in built.selected(key):
            inside = built.inventory.holders_within(path)
            problem = None
            if not wrappers.has_forward(built.inventory.modules[path]):
                problem = "has no forward of its own"
            elif any(each in built.tables for each in inside):
                problem = "holds a table"
            elif key == "compile" and len({layout[each] for each in inside}) > 1:
                problem = "is spread over several devices"
            if problem:
                raise TrainkitError(f"trainer.{key}: {path} {problem}. Name modules inside it, as in {path}.*.")


def _data_parallel(
    built: BuiltModel, source: Source | None, layout: Layout, offloaded: Collection[str], machine: Machine
) -> dict[str, Parallelism]:
    if len(machine.own) < 2:
        raise TrainkitError(
            f"parallel.mode=dp needs two or more accelerators, and this process has {len(machine.own)}. "
            "To rehearse, set simulate.devices=2; on CPUs, use parallel.mode=ddp."
        )
    decided = {}
    for path, verdict in replicas.choose(built, source, layout, offloaded).items():
        decided[path] = Parallelism("none", verdict.reason)
        if verdict.is_wrapped:
            home = layout[next(iter(built.inventory.holders_within(path)), path)]
            decided[path] = Parallelism("replicas", verdict.reason, tuple(dict.fromkeys([home, *machine.own])))
    return decided


def _distributed(
    built: BuiltModel, layout: Layout, offloaded: Collection[str], divided: Collection[str]
) -> dict[str, Parallelism]:
    inventory, wanted = built.inventory, built.config.parallel.modules
    named = inventory.tree.select_all(wanted, "parallel.modules") if isinstance(wanted, list) else [""]
    allowed = {path for each in named for path in inventory.tree.subtree(each)}
    allowed -= reduced_after_backward(built, layout)
    allowed -= set(offloaded)  # a bucket would hold their gradients on the card
    own = {
        path: [each for each in held if isinstance(each, nn.Parameter) and each.requires_grad]
        for path, held in inventory.tensors.items()
        if path not in built.tables and path not in divided
    }
    dense = (path for path in own if path in allowed and not getattr(inventory.modules[path], "sparse", False))
    overlapped = set(ddp.overlappable({parameter: layout[path] for path in dense for parameter in own[path]}))

    sharded = Parallelism("sharded", "rows are dealt out to the processes")
    in_shards = Parallelism("sharded", "each process holds a part of its weights")
    during, after = Parallelism("overlapped"), Parallelism("after backward", "reduced after the backward pass")
    by_own = {path: during if overlapped.intersection(each) else after for path, each in own.items() if each}
    # A module without parameters of its own is shown as what is below it, and the last of these kinds wins.
    decided: dict[str, Parallelism] = {}
    for kind, paths in (
        (sharded, built.tables),
        (in_shards, divided),
        *((each, [p for p in by_own if by_own[p] is each]) for each in (after, during)),
    ):
        decided |= {ancestor: kind for path in paths for ancestor in lineage(path)}
    return decided | by_own | dict.fromkeys(divided, in_shards) | dict.fromkeys(built.tables, sharded)
