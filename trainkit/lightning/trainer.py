"""What a module finds under `self.trainer`, and a callback is given as `trainer`."""

import contextlib
import functools
import importlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from trainkit.base.world import World
from trainkit.config.schema import Config
from trainkit.data.splits import Splits
from trainkit.errors import TrainkitError
from trainkit.internals.lightning import private_part
from trainkit.lightning import hooks

# Lightning's settings that cannot change during a run, and the keys that take their place
_FIXED = {
    "accumulate_grad_batches": "trainer.micro_batches",
    "gradient_clip_val": "trainer.clip_norm",
    "gradient_clip_algorithm": "trainer.clip_norm",
    "log_every_n_steps": "trainer.log_every",
    "limit_val_batches": "trainer.val_batches",
    **dict.fromkeys(("val_check_interval", "val_check_batch", "check_val_every_n_epoch"), "trainer.val_every"),
    **dict.fromkeys(("max_epochs", "min_epochs", "reload_dataloaders_every_n_epochs"), "trainer.epochs"),
    **dict.fromkeys(("max_steps", "min_steps", "limit_train_batches"), "trainer.max_steps"),
}
_FUNCTIONS = {"train": "fit", "val": "validate", "test": "test", "predict": "predict"}  # by stage


class NoSuchAttribute(TrainkitError, AttributeError):
    """Bad input, which is also an AttributeError so that `hasattr` works."""

    @classmethod
    def named(cls, path: str) -> "NoSuchAttribute":
        return cls(
            f"The module or a callback uses self.trainer.{path}, which trainkit does not have. docs/lightning.md lists "
            "what it has; a trainkit.Callback can do the rest."
        )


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
    sanity_checking = fast_dev_run = should_stop = ends_epoch = interrupted = has_validated = _is_muted = False
    _has_told_last = False  # `is_last_batch`, of data without a length
    progress_bar_callback = gradient_clip_algorithm = min_epochs = min_steps = None
    accumulate_grad_batches = 1  # micro-batches split a batch; they do not join several
    limit_train_batches = limit_test_batches = 1.0
    current_epoch = global_step = batch_index = num_sanity_val_steps = 0
    logged_step = 0  # what loggers are told: the number of batches before the latest
    save_checkpoint: Callable[..., None]  # once the model is placed

    def __init__(self, model: Any, config: Config, world: World, folder: Path, splits: Splits, datamodule: Any) -> None:
        self.model = self.lightning_module = model
        self.datamodule, self.strategy = datamodule, self
        self.package = hooks.package_of(datamodule if model is None else model)
        self.world_size, self.global_rank, self.is_global_zero = world.size, world.rank, world.rank == 0
        self.local_rank, self.node_rank = world.local_rank, world.node
        self.num_devices, self.num_nodes = world.local_size, world.size // world.local_size
        self.log_dir = self.default_root_dir = str(folder)
        self.precision = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}[config.trainer.precision]
        self.callbacks: list[Any] = []
        self.given_loggers: list[Any] = []
        self.optimizers: list[Any] = []
        self.lr_scheduler_configs: list[SchedulerConfig] = []
        self.callback_metrics: dict[str, torch.Tensor] = {}
        self.logged_metrics = self.progress_bar_metrics = self.callback_metrics
        self.ckpt_path: str | None = None
        self.stage = {"evaluate": "val", "predict": "predict"}.get(config.command, "train")
        self.is_probed, self.is_sharded = True, config.data.sharded  # the former until the model is placed
        self.lengths_read: dict[str, Any] = {}  # a schedule may depend on them
        self._config, self._world, self._splits, self._fits = config.trainer, world, splits, self.stage == "train"

    training = property(lambda self: self.stage == "train")
    validating = property(lambda self: self.stage == "val")
    testing = property(lambda self: self.stage == "test")
    predicting = property(lambda self: self.stage == "predict")
    evaluating = property(lambda self: self.stage in ("val", "test"))
    root_device = property(lambda self: self.model.device)
    train_dataloader = property(lambda self: self._loader("train"))
    val_dataloaders = property(lambda self: self._loader("val"))
    test_dataloaders = property(lambda self: self._loader("test"))
    num_val_batches = property(lambda self: self._batches_in("val", self._config.val_batches))
    num_test_batches = property(lambda self: self._batches_in("test", None))
    enable_validation = property(lambda self: self._splits.has("val"))
    gradient_clip_val = property(lambda self: self._config.clip_norm)
    log_every_n_steps = property(lambda self: self._config.log_every)
    logs_this_step = property(lambda self: (self.logged_step + 1) % self._config.log_every == 0)
    limit_val_batches = property(lambda self: self._config.val_batches or 1.0)
    val_check_interval = property(lambda self: self._config.val_every or 1.0)
    check_val_every_n_epoch = property(lambda self: None if self._config.val_every else 1)
    checkpoint_callbacks = property(lambda self: [each for each in self.callbacks if hooks.is_a(each, "Checkpoint")])
    checkpoint_callback = property(lambda self: next(iter(self.checkpoint_callbacks), None))
    early_stopping_callbacks = property(lambda self: [c for c in self.callbacks if hooks.is_a(c, "EarlyStopping")])
    early_stopping_callback = property(lambda self: next(iter(self.early_stopping_callbacks), None))
    logger = property(lambda self: self.loggers[0])

    @property
    def state(self) -> Any:
        states = self._module("trainer.states")
        return states.TrainerState(
            states.TrainerStatus("interrupted" if self.interrupted else "running"),
            states.TrainerFn("fit" if self._fits else _FUNCTIONS[self.stage]),
            states.RunningStage("validate" if self.stage == "val" else self.stage),
        )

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
    def is_last_batch(self) -> bool:
        """Of a stream that never ends, no batch is the last. Any other is refused, once that is known."""
        self._has_told_last = self.num_training_batches == math.inf
        if self._config.max_steps is None:
            self.note_end_of_data()
        return self.ends_epoch

    def note_end_of_data(self) -> None:
        if self._has_told_last:
            raise TrainkitError(
                "The module or a callback uses self.trainer.is_last_batch, but data.train has no length. Give the "
                "dataset a __len__, or move that code into on_train_epoch_end."
            )

    def validates_after(self, step: int | None, batches: int) -> bool:
        """Whether a validation is due after this step, and after so many batches of the epoch."""
        every = self._config.val_every
        is_due = bool(step and step % every == 0) if every else batches == self.num_training_batches
        return is_due and self.enable_validation

    def batch_size_of(self, stage: str) -> int | None:
        return self._splits.get(stage).reading.batch_size if self._splits.has(stage) else None

    def count_batches_again(self) -> None:
        """A dataset's length may change between epochs."""
        vars(self).pop("num_training_batches", None)

    @property
    def estimated_stepping_batches(self) -> int:
        steps = self.num_training_batches
        if (total := self._config.total_steps(None if steps == math.inf else int(steps))) is None:
            raise TrainkitError(
                "estimated_stepping_batches is unknown, as the data has no length. Set trainer.max_steps."
            )
        return self.lengths_read.setdefault("estimated_stepping_batches", total)

    @property
    def loggers(self) -> list[Any]:
        if self.is_probed or self._is_muted or (self.global_rank and not self.given_loggers):
            return [self._module("loggers.logger").DummyLogger()]
        return self.given_loggers or [self._tensorboard]

    @contextlib.contextmanager
    def loggers_muted(self) -> Iterator[None]:
        self._is_muted = True
        try:
            yield
        finally:
            self._is_muted = False

    def loggers_in_use(self) -> list[Any]:
        own = [self._tensorboard] if "_tensorboard" in vars(self) else []
        return [*self.given_loggers, *own] if self.is_global_zero else []

    @functools.cached_property
    def _tensorboard(self) -> Any:
        return self._module("loggers.tensorboard").TensorBoardLogger(self.log_dir, "tensorboard", "module")

    def _module(self, name: str) -> Any:
        return importlib.import_module(f"{self.package}.{name}")

    def _loader(self, name: str) -> Any:
        return self._splits.loaders.get(name) if self._splits.has(name) and self._splits.get(name) else None

    def _batches_in(self, name: str, limit: int | None) -> list[float]:
        return [min(self._splits.get(name).steps or math.inf, limit or math.inf)] if self._splits.has(name) else []

    # What callbacks ask of `trainer.strategy`

    def barrier(self, name: str | None = None) -> None:
        if not self.is_probed:
            self._world.sum(0)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return obj if self.is_probed else self._world.gather(obj if self.global_rank == src else None)[src]

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        (count,) = self._world.sum(bool(decision))
        return count == self.world_size if all else count > 0

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            self._module("plugins.io").TorchCheckpointIO().remove_checkpoint(filepath)

    def print(self, *values: Any, **options: Any) -> None:
        if self.local_rank == 0:
            print(*values, **options)

    def __getstate__(self) -> dict[str, Any]:
        """For a probe in a new interpreter, to which open files cannot go."""
        left_out: dict[str, Any] = {"_splits": None, "callbacks": [], "given_loggers": []}
        return vars(self) | {"num_training_batches": self.num_training_batches} | left_out

    def __getattr__(self, name: str) -> Any:
        if (part := private_part(self, name, _Part)) is None:
            raise NoSuchAttribute.named(name)
        return part

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED:
            raise TrainkitError(
                f"The module or a callback sets trainer.{name}, which cannot change during a run. "
                f"Remove that, and set {_FIXED[name]} in the config."
            )
        super().__setattr__(name, value)


class _Part:
    """A part of Lightning's Trainer, with the few attributes that its callbacks read."""

    def __init__(self, path: str, **attributes: Any) -> None:
        vars(self).update(attributes, _path=path)

    def __getattr__(self, name: str) -> Any:
        raise NoSuchAttribute.named(f"{vars(self).get('_path')}.{name}")

    def __setattr__(self, name: str, value: Any) -> None:
        raise NoSuchAttribute.named(f"{self._path}.{name}")


class LoaderTrainerProxy:
    """The trainer as loaders see it. They give whole batches, so they must not divide them by the processes.

    Under data.sharded they see the true ranks, by which to shard.
    """

    def __init__(self, trainer: TrainerProxy) -> None:
        alone = {"world_size": 1, "num_devices": 1, "num_nodes": 1, "global_rank": 0, "local_rank": 0}
        vars(self).update({} if trainer.is_sharded else alone, _trainer=trainer)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_trainer"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._trainer, name, value)
