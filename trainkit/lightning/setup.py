"""What the rest of trainkit calls. Each function does nothing for a model that has nothing to do with Lightning."""

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from trainkit.base.world import World
from trainkit.config.schema import Config
from trainkit.config.targets import Targets, call
from trainkit.data.splits import Splits
from trainkit.engine.state import TrainingState
from trainkit.engine.step import Step
from trainkit.errors import TrainkitError, listing
from trainkit.internals.lightning import set_device
from trainkit.lightning import callbacks, hooks
from trainkit.lightning.automatic import AutomaticStep
from trainkit.lightning.data import set_up_module
from trainkit.lightning.loggers import LoggerCallback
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
    if not (hooks.is_module(model) and hooks.uses_own_steps(model, config, splits.encoding.rules.refuses)):
        if unused := sorted(hooks.overridden(datamodule) & set(hooks.TRANSFERS)):
            raise TrainkitError(
                f"{type(datamodule).__name__} has {listing(unused)}, which is called only for a LightningModule's own "
                "steps. Move that code into a function, and name it under data.transform."
            )
        return None
    makers = {name: targets.partial(spec, f"callbacks.{name}") for name, spec in config.callbacks.items()}
    made = {name: call(make, f"callbacks.{name}") for name, make in makers.items() if callbacks.may_make_one(make.func)}
    given = made | splits.given.get("callbacks", {})
    trainer = TrainerProxy(model, config, world, folder, splits, datamodule)
    trainer.callbacks = callbacks.arranged(given, model, config)
    if config.command not in ("plan", "check"):
        trainer.given_loggers = list(filter(callbacks.is_logger, given.values()))
    task = cleanup.enter_context(LightningTask(config, targets, trainer, world).attached())
    task.made_callbacks = made
    set_up_module(trainer, task.listeners, config, world, splits, cleanup)
    return task


def made_callbacks(task: Task) -> dict[str, Any]:
    """Those of the config's callbacks that the task has made already."""
    return task.made_callbacks if isinstance(task, LightningTask) else {}


def for_the_loop(given: Mapping[str, Any], task: Task, datamodule: Any) -> dict[str, Any]:
    """The callbacks that trainkit's own loop calls. Beside a LightningModule, its task calls Lightning's."""
    if isinstance(task, LightningTask):
        return {
            name: each for name, each in given.items() if not (callbacks.is_callback(each) or callbacks.is_logger(each))
        }
    for name in (name for name, each in given.items() if callbacks.is_callback(each)):
        raise TrainkitError(
            f"callbacks.{name} is one of Lightning's callbacks, which need a LightningModule that runs its own steps. "
            "Use a trainkit.Callback, or trainer.monitor, trainer.patience and checkpoint.every."
        )
    adapted = {name: LoggerCallback(each) if callbacks.is_logger(each) else each for name, each in given.items()}
    if "state_dict" in hooks.overridden(datamodule):
        methods = {"state_dict": datamodule.state_dict, "load_state_dict": datamodule.load_state_dict}
        adapted["data.module"] = SimpleNamespace(**methods, on_start=lambda run: None)
    return adapted


def monitors(task: Task) -> tuple[str | None, dict[str, str]]:
    """The value that a ModelCheckpoint monitors, and the mode of each value that any callback does."""
    watching = callbacks.with_monitor(task.trainer.callbacks if isinstance(task, LightningTask) else [])
    checkpointed = next((each.monitor for each in watching if hooks.is_a(each, "Checkpoint")), None)
    return checkpointed, {each.monitor: each.mode for each in watching}


def monitor(task: Task, name: str) -> None:
    """Have this value reach the trainer, even if it is logged with logger=False."""
    if isinstance(task, LightningTask):
        task.log.monitor = name


def scores_whole_batches(task: Task) -> tuple[bool, bool]:
    """Whether scoring makes no micro-batches, and whether the processes take whole batches in turn."""
    return (True, task.takes_turns) if isinstance(task, LightningTask) else (False, False)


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
