"""The model as it was built, and running probes on it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn

from trainkit.config.paths import Tree
from trainkit.config.schema import Config
from trainkit.data.sources.source import Batch
from trainkit.engine.modes import EvalModes
from trainkit.internals import pytorch
from trainkit.placement.inputs import unroute
from trainkit.plan.inventory import Inventory
from trainkit.probes.process import in_child_process
from trainkit.tables import setup
from trainkit.tables.forward import Stock
from trainkit.tasks.task import Result, Task

T = TypeVar("T")


@dataclass(frozen=True)
class BuiltModel:
    """A model as it was built: on the host, without wrappers, and with tables that have no rows yet."""

    config: Config
    inventory: Inventory
    tables: dict[str, Stock]
    task: Task
    optimizer_tasks: dict[str, Task] = field(default_factory=dict)  # the steps of `optimizers`
    given_in_eval: list[nn.Module] = field(default_factory=list)

    @property
    def model(self) -> nn.Module:
        return self.inventory.model

    @property
    def trains(self) -> bool:
        return self.config.command not in ("evaluate", "predict")

    def selected(self, key: str) -> list[str]:
        """The modules that a list under `trainer` names."""
        return self.inventory.tree.select_all(getattr(self.config.trainer, key), f"trainer.{key}")

    def eval_modes(self, holds_frozen: bool = True) -> EvalModes:
        modules = self.inventory.modules
        named = [modules[path] for path in self.selected("eval")]
        if not holds_frozen:
            return EvalModes(self.model, named, (), ())
        every = Tree({**modules, **dict(self.model.named_parameters(remove_duplicate=False))})
        parts = [
            modules[path] for path in every.select_all(self.config.trainer.freeze, "trainer.freeze") if path in modules
        ]
        frozen = {module for part in parts for module in part.modules()}
        return EvalModes(self.model, named, frozen, () if self.task.sets_own_modes else self.given_in_eval)

    def batch_norms(self) -> list[str]:
        """The batch norms that will use the batch's own statistics."""
        kept = self.eval_modes().modules() if self.trains else set(self.model.modules())
        norms = {path: each for path, each in self.inventory.modules.items() if isinstance(each, pytorch.BatchNorm)}
        return [path for path, norm in norms.items() if norm not in kept or norm.running_mean is None]

    def set_mode(self, training: bool) -> None:
        self.model.train(training)
        self.eval_modes().apply()

    def run(self, fields: Any) -> Result:
        if self.config.command == "predict":
            return Result(torch.zeros(()), self.task.predict(fields), None)
        return self.task(fields)

    def probe(self, work: Callable[["BuiltModel", list[Batch]], T], read: Callable[[], list[Batch]]) -> T:
        """Read some batches and run `work` on them, all in a child process."""

        def prepare() -> list[Batch]:
            unroute(self.model)
            for module in self.tables.values():  # or they would be written out, if the model has to be pickled
                module.weight.data = module.weight.new_zeros(()).expand_as(module.weight)
            for tensor in (each for own in self.inventory.tensors.values() for each in own):
                if tensor.layout == torch.strided and tensor.is_shared():
                    tensor.data = tensor.data.clone()
            return read()

        def run(batches: list[Batch]) -> T:
            setup.use_stand_ins(self.tables)
            self.set_mode(self.trains)
            return work(self, batches)

        return in_child_process(run, prepare)
