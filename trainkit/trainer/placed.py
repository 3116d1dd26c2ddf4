"""The surroundings in which a forward pass runs: routing, precision, and the tables' exchange."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trainkit.base.devices import CPU
from trainkit.base.world import World
from trainkit.placement.router import Frame, router
from trainkit.plan.plan import Plan
from trainkit.tables.group import Tables
from trainkit.trainer.task import Result, Task

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Placed:
    """A model on its devices, ready to run."""

    model: nn.Module
    task: Task
    plan: Plan
    tables: Tables
    world: World
    precision: torch.dtype | None = None

    def __post_init__(self) -> None:
        self.devices = self.plan.devices
        self._is_plain = self.devices == [CPU] and self.precision is None

    def forward(self, fields: Any) -> Result:
        if self._is_plain:
            return self.task(fields)
        with self.running():
            return self.task(fields)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The loss and `task.step` are routed like a module above the whole model."""
        with contextlib.ExitStack() as stack:
            for kind in {device.type for device in self.devices} if self.precision else ():
                stack.enter_context(torch.autocast(kind, self.precision))
            if self.devices != [CPU]:
                stack.enter_context(router().running(Frame(CPU, sealed=False)))
            yield

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.model.train(modes[0][1])  # some models do more here than set the flags
            for module, training in modes:
                module.training = training
