"""The steps that the commands share, in their fixed order."""

import contextlib
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainkit.base import devices, memory, randomness
from trainkit.base.files import write_json
from trainkit.base.world import World
from trainkit.build.faults import explained
from trainkit.build.model import build_model
from trainkit.build.planning import BY_HOST, Planning
from trainkit.build.splitting import check_splitting
from trainkit.checkpoint import folder as checkpoints
from trainkit.checkpoint import weights
from trainkit.checkpoint.reader import Checkpoint
from trainkit.config.schema import Config
from trainkit.config.targets import Targets
from trainkit.data.encoding import Encoding
from trainkit.data.source import Source
from trainkit.data.splits import Splits
from trainkit.errors import TrainkitError, one_line
from trainkit.parallel import dp
from trainkit.parallel.ddp import Replication
from trainkit.parallel.hosts import Hosts
from trainkit.placement.move import apply_plan, move
from trainkit.placement.recompute import compile_forward, recompute
from trainkit.plan.hollow import Hollow
from trainkit.plan.inventory import loose_tensors
from trainkit.plan.make import what_to_move
from trainkit.report import plan_text
from trainkit.report.gauges import Gauges
from trainkit.tables import setup
from trainkit.tables.construct import require_room
from trainkit.trainer.optimization import Optimization
from trainkit.trainer.placed import PRECISIONS, Placed
from trainkit.trainer.step import Step
from trainkit.trainer.task import Task

log = logging.getLogger(__name__)


class Session(contextlib.ExitStack):
    """One command in one process. Leaving it takes all wrappers off the model again."""

    def __init__(self, config: Config, folder: Path, run_folder: Path, world: World, given: Mapping[str, Any]) -> None:
        """`folder` takes the results. It is inside `run_folder` if that belongs to a training run."""
        super().__init__()
        self.run_folder = run_folder
        self.config = config
        self.folder = folder
        self.world = world
        self.given = given

    def open(self) -> None:
        """Find the devices, the checkpoint and its vocabularies."""
        config, world = self.config, self.world
        self.watch = self.enter_context(memory.PeakWatch())
        names, simulate, place = config.placement.values(), config.simulate, world
        if config.command == "plan":  # as the first of the processes would see it
            simulate = devices.for_planning(names, simulate)
            place = World(size=config.parallel.processes, local_size=config.parallel.processes)
        self.machine = devices.survey(names, simulate, config.parallel, place)
        self.hosts = Hosts(world)
        if world.size > 1:
            self.hosts.announce()
        self.checkpoint = self._find_checkpoint()
        self.weights = self.checkpoint or (
            weights.open_weights(config.checkpoint.weights) if config.checkpoint.weights else None
        )
        saved = self.weights and weights.saved_encoding(self.weights)
        self.splits = Splits(config.data, config.seed, Encoding.from_json(saved) if saved else None, self.given)
        self.targets = Targets(
            {
                "vocab": lambda name: self.splits.fitted().vocab(name),
                "width": lambda name: self.splits.fitted().width(name, config.task.target),
                "total_steps": lambda _: self._known_total_steps(),
            }
        )

    def _find_checkpoint(self) -> Checkpoint | None:
        load = self.config.checkpoint.load
        if load == "auto":
            return checkpoints.newest_good(self.run_folder / "checkpoints", self.world)
        return checkpoints.open_path(load, "checkpoint.load") if load else None

    def total_steps(self) -> int | None:
        trainer, steps = self.config.trainer, self.splits.get("train").steps
        epochs = trainer.epochs or (1 if trainer.max_steps is None else None)
        return min(
            (each for each in (trainer.max_steps, epochs and steps and epochs * steps) if each is not None),
            default=None,
        )

    def _known_total_steps(self) -> int:
        if (total := self.total_steps()) is None:
            raise TrainkitError(
                "The schedule needs the number of steps, but data.train has no length. Set trainer.max_steps."
            )
        return total

    def decide(self, source: Source | None) -> None:
        """Build the model on the host, and plan its layout."""
        config = self.config
        only_planning = config.command == "plan"
        processes = config.parallel.processes if only_planning else self.world.size
        with Hollow() if only_planning else contextlib.nullcontext():
            self.inventory, self.table_modules = build_model(
                config, self.targets, self.given.get("model"), self.hosts.neighbours
            )
        self.model = self.inventory.modules[""]
        self.task = Task(config.task, self.targets, self.model)
        self.planning = Planning(config, self.inventory, self.table_modules, self.task, source, self.machine, processes)
        with explained(config, self.inventory):
            self.plan, self._choices, self._costs = self.planning.decide(self.targets)
            if source and not only_planning:
                with setup.stand_ins(self.table_modules):
                    check_splitting(config, self.task, source, processes)
        self.plan_text = plan_text.describe(self.plan, with_memory=only_planning or len(self.plan.devices) > 1)
        log.info(f"\n{self.plan_text}\n")
        for advice in self.plan.advice:
            log.warning(advice)
        self.world.first(lambda: write_json(self.folder / "plan.json", self.plan.to_json()))
        self.enter_context(explained(config, self.inventory, self._out_of_memory))

    def _out_of_memory(self, error: BaseException) -> str:
        named = re.search(r"(sim|GPU)[: ](\d+)", str(error))
        device = torch.device("sim" if named[1] == "sim" else "cuda", int(named[2])) if named else devices.CPU
        advice = what_to_move(device, self._choices, self._costs)
        return f"{one_line(error)[:200]}. {advice}\n{plan_text.memory(self.plan)}"

    def place(self) -> Placed:
        """Act on the plan: make the tables' rows, move and wrap the modules, and load any weights."""
        config = self.config
        world = self.world
        plan = self.plan
        modules = self.inventory.modules
        host = plan.estimate.memory[devices.CPU]
        if world.size > 1:
            self.hosts.require_room(host.peak)
        elif self.table_modules:
            require_room(host.parameters + host.optimizer, "The model, with its tables and their optimizer state,")
        setup.make_rows(self.table_modules, config.tables.init_scale, config.seed, world, fill=not self.checkpoint)
        apply_plan(self.inventory, plan)
        self._place_loss()
        for path in self.planning.selected("recompute"):
            self.callback(recompute(modules[path]))
        for path in self.planning.selected("compile"):
            self.callback(compile_forward(modules[path], next(modules[path].parameters(), torch.empty(0)).device))
        for path, replicas in plan.replicas.items():
            self.callback(dp.wrap(path, modules[path], replicas))
        tables = self.enter_context(
            setup.attached(self.table_modules, config.tables, world, overlap=len(plan.devices) > 1)
        )
        if self.weights:
            shards = {id(table.weight): (table.rows, table.own) for table in tables.tables}
            weights.load(self.model, self.weights, shards, strict=self.checkpoint is not None)
        self.placed = Placed(self.model, self.task, plan, tables, world, PRECISIONS[config.trainer.precision])
        return self.placed

    def _place_loss(self) -> None:
        """Class weights and the like go where the output is likely to be. The router mends a wrong guess."""
        loss, order = self.task.loss, self._costs.trace.order if self._costs.trace else []
        last = next((path for path in reversed(order) if path in self.inventory.holders), "")
        known = {id(each) for own in self.inventory.tensors.values() for each in own}
        held = (
            [each for each in loss.buffers() if id(each) not in known]
            if isinstance(loss, nn.Module)
            else loose_tensors(loss, known)
        )
        move(held, self.plan.modules[last].device)

    def make_step(self, mode: str) -> Step:
        config, placed = self.config, self.placed
        names = {each: name for name, each in self.model.named_parameters()}
        if isinstance(self.task.loss, nn.Module):
            names |= {each: name for name, each in self.task.loss.named_parameters("task.loss") if each not in names}
        rows = {table.weight for table in placed.tables.tables}
        parameters = {name: each for each, name in names.items() if each.requires_grad and each not in rows}
        if not parameters and not any(table.weight.requires_grad for table in placed.tables.tables):
            raise TrainkitError(
                "The model has no trainable parameters. Check trainer.freeze, and that its layers are registered."
            )
        optimization = Optimization(parameters, self.model, placed.tables, config, self.targets, mode)
        is_simple = len({each.device for each in parameters.values()}) == 1 and not placed.tables.tables
        if optimization.needs_closure and (
            not is_simple or config.trainer.clip_norm or config.trainer.precision == "fp16"
        ):
            raise TrainkitError(
                "optimizer: this one takes all gradients as one vector, so it cannot be used with tables, several "
                "devices, trainer.clip_norm or fp16. Drop those, or choose another optimizer."
            )
        replication = None
        if self.world.size > 1:
            own = (
                each
                for path, held in self.inventory.tensors.items()
                if self.plan.modules[path].parallel_reason != BY_HOST
                for each in held
            )
            wrapped = set(own) & set(parameters.values())
            listed = list(parameters.values())
            replication = Replication(listed, [each for each in listed if each in wrapped], self.model, self.world)
            self.callback(replication.close)
            randomness.seed_all(config.seed, 0, self.world.rank)  # each rank drops out its own units
        self.model.train()
        return Step(placed, optimization, replication, config.trainer.clip_norm)

    def gauges(self) -> Gauges:
        return Gauges(self.plan.devices, self.watch)

    def skipped(self) -> dict[str, Any]:
        """For the summary: the samples that `data.on_error=skip` left out."""
        records = {key: each for own in self.world.gather(self.splits.skipped.records) for key, each in own.items()}
        if records:
            log.warning(f"{len(records)} bad samples or files were left out. summary.json lists them.")
        return {"skipped": [records[key] for key in sorted(records)]} if self.splits.skipped.allowed else {}
