"""Gathering what the plan needs to know, by trial runs of the model on the host."""

import contextlib
import functools
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.base import memory
from trainkit.base.devices import CPU, Machine
from trainkit.base.nested import nbytes, tensors
from trainkit.config.paths import lineage, select_all, within
from trainkit.config.schema import Config
from trainkit.config.targets import Targets
from trainkit.data.source import Source
from trainkit.errors import TrainkitError, one_line
from trainkit.parallel import ddp, eligible
from trainkit.parallel.trial import untouched
from trainkit.placement.recompute import recompute
from trainkit.plan import auto, trace
from trainkit.plan.assign import Choice, assign
from trainkit.plan.costs import Costs, OptimizerCost
from trainkit.plan.hollow import Hollow
from trainkit.plan.inventory import Inventory
from trainkit.plan.make import layout_of, make_plan
from trainkit.plan.plan import Parallel, Plan
from trainkit.tables import rules, setup
from trainkit.tables.forward import Stock
from trainkit.trainer.optimization import sample_state
from trainkit.trainer.placed import PRECISIONS
from trainkit.trainer.task import Task

log = logging.getLogger(__name__)
Decisions = dict[str, tuple[Parallel, str]]
_PROBE_ROWS = 6
_LOOKED_AT = 32 << 20  # bytes of batches searched for the largest


@dataclass(frozen=True)
class Planning:
    config: Config
    inventory: Inventory
    tables: dict[str, Stock]
    task: Task
    source: Source | None
    machine: Machine
    processes: int

    @property
    def model(self) -> nn.Module:
        return self.inventory.modules[""]

    @property
    def trains(self) -> bool:
        return self.config.command not in ("evaluate", "predict")

    def decide(self, targets: Targets) -> tuple[Plan, dict[str, Choice], Costs]:
        choices: dict[str, Choice] = assign(self.inventory, self.config.placement, self.machine)
        on_host = all(choice.device == CPU or not (choice.device or self.machine.own) for choice in choices.values())
        with setup.stand_ins(self.tables):
            costs = self._costs(targets, traced=self.config.command == "plan" or not on_host)
            choices = auto.complete(choices, self.machine.own, costs)
            layout = layout_of(choices)
            self._check_wrappers(layout)
            decisions = self._data_parallel(layout) if self.config.parallel.mode == "dp" else {}
        if self.config.parallel.mode == "ddp":
            decisions = self._distributed(layout)
        replicas = {}
        for path in (path for path, (kind, _) in decisions.items() if kind == "dp"):
            home = next(layout[each] for each in [*sorted(self.inventory.holders), path] if within(each, path))
            replicas[path] = tuple(dict.fromkeys([home, *self.machine.own]))
            decisions |= {each: ("none", "") for each in decisions if each != path and within(each, path)}
        return make_plan(choices, costs, decisions, replicas), choices, costs

    def _run(self, fields: Any) -> Tensor:
        if self.config.command == "predict":
            self.task.predict(fields)
            return torch.zeros(())
        return self.task(fields).loss

    def _costs(self, targets: Targets, traced: bool) -> Costs:
        state = sample_state(targets.partial(self.config.optimizer, "optimizer")) if self.trains else {}
        large = {name: value for name, value in state.items() if isinstance(value, Tensor) and value.dim()}
        optimizer = OptimizerCost(
            sum(each.numel() for each in large.values()) / 64, bool(large.keys() - {"momentum_buffer"})
        )
        rule = self.config.tables.optimizer if self.trains else "sgd"
        ratios = {path: rules.state_ratio(rule, module.embedding_dim) for path, module in self.tables.items()}
        recorded = self._trace() if traced else None
        # Weights that were never written, as in `plan` or with tables.init_scale, take no memory yet.
        resident = sum(memory.resident(each) for own in self.inventory.tensors.values() for each in own)
        overhead = max(0, memory.usage()[0] - resident)

        def capacity(device: torch.device) -> int | None:
            return memory.limit() if device == CPU else self.machine.capacity(device)

        return Costs(self.inventory, capacity, recorded, optimizer, ratios, self.processes, overhead)

    def _trace(self) -> trace.Trace | None:
        if self.source is None:
            log.warning("There is no data, so the plan leaves activations out. Set data.train to count them.")
            return None
        config = self.config
        rows = -(-config.data.batch_size // self.processes)
        batches = self.source.peek(rows, config.trainer.micro_batches)
        if (
            batches
            and (count := min(64, _LOOKED_AT // max(1, sum(map(nbytes, tensors(batches)))))) > 1
            and self._varies
        ):
            batches = self.source.peek(rows, config.trainer.micro_batches, count)
        pieces = max(batches, key=lambda batch: sum(map(nbytes, tensors(batch))), default=[])[:2]
        precision = PRECISIONS[config.trainer.precision]

        def loss(fields: Any) -> Tensor:
            with torch.autocast("cpu", precision, enabled=bool(precision)), torch.set_grad_enabled(self.trains):
                return self._run(fields)

        try:
            with untouched(self.model), contextlib.ExitStack() as stack:
                self.model.train(self.trains)
                for path in self.selected("recompute"):
                    stack.callback(recompute(self.inventory.modules[path]))
                return trace.record(self.inventory, [functools.partial(loss, piece.fields) for piece in pieces], pieces)
        except TrainkitError:
            raise
        except Exception as error:
            log.warning(
                f"The plan leaves activations out, because a trial step on the CPU failed: {one_line(error)[:200]}."
            )
            return None

    @property
    def _varies(self) -> bool:
        """Whether batches may differ in size, as padded ones do."""
        fields = getattr(getattr(self.source, "store", None), "fields", {})
        return bool(self.config.data.collate) or any(field.kind != "number" for field in fields.values())

    def selected(self, key: str) -> list[str]:
        return select_all(getattr(self.config.trainer, key), self.inventory.modules, f"trainer.{key}")

    def _check_wrappers(self, layout: Mapping[str, torch.device]) -> None:
        for key in ("compile", "recompute"):
            for path in self.selected(key):
                inside = [each for each in self.inventory.holders if within(each, path)]
                problem = None
                if type(self.inventory.modules[path]).forward is nn.Module.forward:
                    problem = "has no forward of its own"
                elif any(each in self.tables for each in inside):
                    problem = "holds a table"
                elif key == "compile" and len({layout[each] for each in inside}) > 1:
                    problem = "is spread over several devices"
                if problem:
                    raise TrainkitError(f"trainer.{key}: {path} {problem}. Name modules inside it, as in {path}.*.")

    def _data_parallel(self, layout: Mapping[str, torch.device]) -> Decisions:
        if len(self.machine.own) < 2:
            raise TrainkitError(
                f"parallel.mode=dp needs two or more accelerators, and this process has {len(self.machine.own)}. "
                "To rehearse, set simulate.devices=2; on CPUs, use parallel.mode=ddp."
            )
        batches = self.source.peek(min(_PROBE_ROWS, self.config.data.batch_size)) if self.source else []
        if not batches:
            raise TrainkitError("parallel.mode=dp tries a real batch to see what it may wrap. Set data.train.")
        excluded = dict.fromkeys(self.tables, "is a table") | dict.fromkeys(
            self.selected("compile"), "is in trainer.compile"
        )
        compiled = (
            path for path in self.inventory.modules if any(each in self.selected("compile") for each in lineage(path))
        )
        excluded |= dict.fromkeys(compiled, "is under trainer.compile")
        with Hollow() if self.config.command == "plan" else contextlib.nullcontext():
            return eligible.choose(
                self.inventory, layout, self.config.parallel.modules, excluded, lambda: self._run(batches[0][0].fields)
            )

    def _distributed(self, layout: Mapping[str, torch.device]) -> Decisions:
        wanted = self.config.parallel.modules
        named = select_all(wanted, self.inventory.modules, "parallel.modules") if isinstance(wanted, list) else [""]
        own = {
            path: [each for each in held if isinstance(each, nn.Parameter) and each.requires_grad]
            for path, held in self.inventory.tensors.items()
            if path not in self.tables
        }
        dense = (
            path
            for path in own
            if any(within(path, each) for each in named) and not getattr(self.inventory.modules[path], "sparse", False)
        )
        wrapped = set(ddp.eligible({parameter: layout[path] for path in dense for parameter in own[path]}))
        decisions: Decisions = {}
        for path in self.inventory.modules:
            below = [parameter for each in own if within(each, path) for parameter in own[each]]
            if path in self.tables or (not below and any(within(each, path) for each in self.tables)):
                decisions[path] = "sharded", "rows are dealt out to the processes"
            elif below:
                decisions[path] = "ddp", "" if wrapped.intersection(own[path] or below) else BY_HOST
        return decisions


BY_HOST = "reduced after the backward pass, outside DistributedDataParallel"


def plan_without_data(inventory: Inventory, placement: Mapping[str, str], machine: Machine) -> Plan:
    """For `place`, which knows neither the batch nor the optimizer, and assumes Adam."""
    costs = Costs(inventory, lambda device: None if device == CPU else machine.capacity(device))
    return make_plan(auto.complete(assign(inventory, placement, machine), machine.own, costs), costs)
