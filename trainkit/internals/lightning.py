"""Lightning's private attributes."""

from collections.abc import Callable
from typing import Any

import torch

COPIES = frozenset({"_hparams_initial"})  # in which a module keeps copies of its arguments, only to log them


def set_device(module: Any, device: torch.device) -> None:
    """Make `module.device` say this, without moving anything."""
    module._device = device


def trainer_of(module: Any) -> Any:
    """The module's trainer, or None where `module.trainer` would raise."""
    return module._trainer


def logs_hyperparameters(holder: Any) -> bool:
    """False after `save_hyperparameters(logger=False)`, or without that call."""
    return bool(holder._log_hyperparams)


def hyperparameters_name(module: Any) -> str | None:
    """The argument through which `load_from_checkpoint` gives the hyperparameters back."""
    return getattr(module, "_hparams_name", None)


def private_part(trainer: Any, name: str, make: Callable[..., Any]) -> Any:
    """What Lightning's own callbacks read of its Trainer's insides, or None. `make(path, **attributes)` builds it."""
    if name == "_logger_connector":
        return make(name, should_update_logs=trainer.logs_this_step)
    if name != "fit_loop":
        return None
    epoch_loop = make(
        "fit_loop.epoch_loop",
        _batches_that_stepped=trainer.logged_step,
        batch_progress=make("fit_loop.epoch_loop.batch_progress", is_last_batch=trainer.ends_epoch),
        val_loop=make("fit_loop.epoch_loop.val_loop", _has_run=trainer.has_validated),
    )
    return make(name, epoch_loop=epoch_loop)
