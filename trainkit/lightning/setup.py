"""What the rest of trainkit calls. Each function does nothing for a model that has nothing to do with Lightning."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainkit.base.world import World
from trainkit.config.schema import Config
from trainkit.config.targets import Targets
from trainkit.data.splits import Splits
from trainkit.engine.state import TrainingState
from trainkit.engine.step import Step
from trainkit.internals.lightning import set_device
from trainkit.lightning import hooks
from trainkit.lightning.automatic import AutomaticStep
from trainkit.lightning.data import set_up_module
from trainkit.lightning.manual import ManualStep
from trainkit.lightning.task import LightningTask
from trainkit.lightning.trainer import TrainerProxy
from trainkit.tasks.task import Task


def make_task(
    model: nn.Module,
    config: Config,
    targets: Targets,
    world: World,
    folder: Path,
    splits: Splits,
    datamodule: Any,
    cleanup: contextlib.ExitStack,
) -> Task | None:
    """Call a LightningModule's `setup`, which may add modules, and take its loaders for splits that are not set."""
    uses_steps = hooks.is_module(model) and hooks.uses_own_steps(model, config.task)
    if datamodule:
        called = (*hooks.TRANSFERS, "state_dict") if uses_steps else ()
        hooks.warn_of_uncalled(datamodule, called, also=["state_dict"])
    if not uses_steps:
        return None
    trainer = TrainerProxy(model, config, world, folder, splits, datamodule)
    task = cleanup.enter_context(LightningTask(config, targets, trainer, world).attached())
    set_up_module(trainer, config, world, splits, cleanup)
    return task


def set_devices(modules: Iterable[tuple[nn.Module, torch.device]]) -> None:
    """Make each LightningModule's `self.device` say where it computes."""
    for module, device in modules:
        if hooks.is_module(module):
            set_device(module, device)


def make_step(state: TrainingState) -> Step | None:
    task = state.engine.task
    if not isinstance(task, LightningTask):
        return None
    return ManualStep(task, state) if task.is_manual else AutomaticStep(task, state)
