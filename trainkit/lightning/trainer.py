"""What a module finds under `self.trainer`."""

import functools
import importlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from trainkit.base.world import World
from trainkit.config.schema import Config
from trainkit.data.splits import Splits
from trainkit.errors import TrainkitError
from trainkit.lightning import hooks


class NoSuchAttribute(TrainkitError, AttributeError):
    """Bad input, which is also an AttributeError so that `hasattr` works."""


@dataclass
class SchedulerConfig:
    """Lightning's scheduler config."""

    scheduler: Any
    interval: str = "epoch"
    frequency: int = 1
    monitor: str | None = None
    strict: bool = True
    reduce_on_plateau: bool = False
    name: str | None = None


class TrainerProxy:
    sanity_checking = fast_dev_run = should_stop = is_last_batch = False
    progress_bar_callback = checkpoint_callback = early_stopping_callback = None
    accumulate_grad_batches = 1  # micro-batches split a batch; they do not join several
    current_epoch = global_step = batch_index = 0

    def __init__(self, model: Any, config: Config, world: World, folder: Path, splits: Splits, datamodule: Any) -> None:
        self.model = self.lightning_module = model
        self.datamodule, self.strategy = datamodule, self
        self.world_size, self.global_rank, self.is_global_zero = world.size, world.rank, world.rank == 0
        self.local_rank, self.node_rank = world.local_rank, world.node
        self.num_devices, self.num_nodes = world.local_size, world.size // world.local_size
        self.log_dir = self.default_root_dir = str(folder)
        self.log_every_n_steps, self.gradient_clip_val = config.trainer.log_every, config.trainer.clip_norm
        self.precision = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}[config.trainer.precision]
        self.callbacks: list[Any] = []
        self.optimizers: list[Any] = []
        self.lr_scheduler_configs: list[SchedulerConfig] = []
        self.callback_metrics: dict[str, torch.Tensor] = {}
        self.logged_metrics = self.progress_bar_metrics = self.callback_metrics
        self.stage, self.is_probed = "train", True  # until the model is placed
        self.lengths_read: dict[str, Any] = {}  # a schedule may depend on them
        self._config, self._world, self._splits = config.trainer, world, splits

    training = property(lambda self: self.stage == "train")
    validating = property(lambda self: self.stage == "val")
    testing = property(lambda self: self.stage == "test")
    predicting = property(lambda self: self.stage == "predict")
    evaluating = property(lambda self: self.stage in ("val", "test"))
    loggers = property(lambda self: [self.logger])
    root_device = property(lambda self: self.model.device)
    train_dataloader = property(lambda self: self._loader("train"))
    val_dataloaders = property(lambda self: self._loader("val"))
    test_dataloaders = property(lambda self: self._loader("test"))
    num_val_batches = property(lambda self: [self._splits.get("val").steps] if self._splits.has("val") else [])

    @property
    def max_epochs(self) -> int:
        return self.lengths_read.setdefault("max_epochs", self._config.last_epoch or -1)

    @property
    def max_steps(self) -> int:
        return self.lengths_read.setdefault("max_steps", self._config.max_steps or -1)

    @functools.cached_property
    def num_training_batches(self) -> float:
        return (self._splits.has("train") and self._splits.get("train").steps) or math.inf

    @property
    def estimated_stepping_batches(self) -> int:
        steps = self.num_training_batches
        if (total := self._config.total_steps(None if steps == math.inf else int(steps))) is None:
            raise TrainkitError(
                "estimated_stepping_batches is unknown, as the data has no length. Set trainer.max_steps."
            )
        return self.lengths_read.setdefault("estimated_stepping_batches", total)

    @property
    def logger(self) -> Any:
        return self._loggers("logger").DummyLogger() if self.is_probed or self.global_rank else self._tensorboard

    @functools.cached_property
    def _tensorboard(self) -> Any:
        return self._loggers("tensorboard").TensorBoardLogger(self.log_dir, "tensorboard", "module")

    def _loggers(self, name: str) -> Any:
        return importlib.import_module(f"{hooks.package_of(self.model, 'LightningModule')}.loggers.{name}")

    def _loader(self, name: str) -> Any:
        return self._splits.loaders.get(name) if self._splits.has(name) and self._splits.get(name) else None

    def barrier(self, name: str | None = None) -> None:
        if not self.is_probed:
            self._world.sum(0)

    def close(self) -> None:
        if "_tensorboard" in vars(self):
            self._tensorboard.finalize("success")

    def __getstate__(self) -> dict[str, Any]:
        """For a probe in a new interpreter, to which open files cannot go."""
        return vars(self) | {"num_training_batches": self.num_training_batches, "_splits": None}

    def __getattr__(self, name: str) -> Any:
        raise NoSuchAttribute(
            f"The module uses self.trainer.{name}, which trainkit does not have. docs/lightning.md lists what it has; "
            "a trainkit.Callback can do the rest."
        )


class LoaderTrainerProxy:
    """The trainer as loaders see it. They give whole batches, so they must not divide them by the processes."""

    world_size = num_devices = num_nodes = 1
    global_rank = local_rank = 0

    def __init__(self, trainer: TrainerProxy) -> None:
        self._trainer = trainer

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_trainer"), name)
