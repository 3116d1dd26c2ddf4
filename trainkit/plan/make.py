"""Putting the decisions together into a plan."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

import torch
from torch import nn

from trainkit.base.devices import CPU
from trainkit.config.paths import label, parent, within
from trainkit.errors import TrainkitError, size
from trainkit.plan.assign import Choice
from trainkit.plan.costs import Costs
from trainkit.plan.offload import cache_sizes
from trainkit.plan.plan import Estimate, ModulePlan, Parallelism, Plan

_LARGE_TABLE = 100_000_000  # bytes


def layout_of(choices: Mapping[str, Choice]) -> dict[str, torch.device]:
    return {path: choice.device or CPU for path, choice in choices.items()}


def make_plan(choices: Mapping[str, Choice], costs: Costs, parallel: Mapping[str, Parallelism]) -> Plan:
    layout = layout_of(choices)
    replicas = costs.inventory.replicas(layout)
    if path := next((path for path in replicas if path in costs.tables), None):
        raise TrainkitError(
            f"tables.modules: the table {path} is tied to one on another device ({choices[path].reason}), and would "
            "need a replica of all its rows. Give the two one device."
        )
    offload = {path: kind for path, kind in costs.offload.items() if layout[path] != CPU}
    modules = {
        path: ModulePlan(
            layout[path],
            CPU if offload.get(path) == "weights" else layout[path],
            choice.reason + ", with a replica of its tied weight" * (path in replicas),
            *costs.inventory.sizes[path],
            choice.named,
            parallel.get(path, Parallelism()),
            offload.get(path),
            any(within(holder, path) for holder in replicas),
        )
        for path, choice in choices.items()
    }
    estimate = costs.estimate(layout, {path: how.replicas for path, how in parallel.items() if how.replicas})
    had_a_choice = any(choices[path].by in ("auto", "lack of room") for path in costs.inventory.holders)
    chosen = {
        path or "default": str(device) for path, device in layout.items() if not path or device != layout[parent(path)]
    }
    return Plan(modules, estimate, chosen if had_a_choice else {}, _advice(choices, costs, estimate))


def with_caches(plan: Plan, asked: Literal["auto"] | int, tables: Mapping[str, int]) -> Plan:
    """Add the row caches to a plan. `tables` has the bytes that would cache all of each table."""
    whole: Counter[torch.device] = Counter()
    for path in (path for path in tables if plan.modules[path].offload == "weights"):
        whole[plan.modules[path].compute] += tables[path]
    memory = dict(plan.estimate.memory)
    for card, length in cache_sizes(asked, whole, memory).items():
        memory[card] = replace(memory[card], cache=length, peak=memory[card].peak + length)
    return replace(plan, estimate=replace(plan.estimate, memory=memory))


def _advice(choices: Mapping[str, Choice], costs: Costs, estimate: Estimate) -> tuple[str, ...]:
    advice = []
    tied = {path for paths in costs.inventory.ties.values() for path in paths}
    for path, module in costs.inventory.modules.items():
        is_dense = isinstance(module, nn.Embedding | nn.EmbeddingBag) and path not in costs.tables
        weight = costs.inventory.sizes[path][1]
        if is_dense and weight > _LARGE_TABLE and path not in tied and costs.training_bytes([path]) > weight:
            advice.append(
                f"{label(path)} is a {size(weight)} table, and training it with a dense optimizer needs about "
                f"{size(costs.training_bytes([path]))}. With tables.modules=[{path}] it trains row by row, "
                "in little more than its own size."
            )
    if any(choice.by == "lack of room" for choice in choices.values()):
        advice.append(
            "Part of the model is on the CPU for want of room. More trainer.micro_batches may make it fit, or with "
            "offload.<path>=optimizer or weights it computes on the card from host memory."
        )
    advice += [what_to_move(device, choices, costs) for device, memory in estimate.memory.items() if not memory.fits]
    return tuple(advice)


def what_to_move(device: torch.device, choices: Mapping[str, Choice], costs: Costs) -> str:
    there = [path for path in costs.inventory.holders if path and choices[path].device == device]
    resident = [path for path in there if costs.offload.get(path) != "weights" and costs.inventory.sizes[path][0]]
    largest = max(sorted(resident or there), key=lambda path: costs.training_bytes([path]), default=None)
    if device == CPU or largest is None:
        return (
            f"{device} is short of memory. Raise trainer.micro_batches, train tables row by row (tables.modules), "
            "or spread them over more machines (parallel.mode=ddp)."
        )
    shrink = "shrink activations with trainer.micro_batches or trainer.recompute"
    if any(costs.offload.get(path) == "weights" for path in there if path in costs.tables):
        shrink = f"lower tables.cache, or {shrink}"
    if costs.offload.get(largest) == "weights":
        return f"{device} is short of memory, although its weights are offloaded. To make room, {shrink}."
    advice = [
        f"Keep its largest module ({size(costs.training_bytes([largest]))} in training) in host memory with "
        f"offload.{largest}=weights, or all with 'offload.**=weights', or only their optimizer state with =optimizer.",
        f"Or move it with placement.{largest}=cpu, let placement=auto choose, or {shrink}.",
    ]
    if costs.processes == 1:
        advice.append("Several cards can also share the weights, by parallel.mode=ddp with parallel.shard=auto.")
    elif not costs.units:
        advice.insert(0, "First try parallel.shard=auto, with which the processes share the weights.")
    return " ".join([f"{device} is short of memory.", *advice])
