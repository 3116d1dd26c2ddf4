"""Lightning's private attributes."""

from typing import Any

import torch


def set_device(module: Any, device: torch.device) -> None:
    """Make `module.device` say this, without moving anything."""
    module._device = device


def trainer_of(module: Any) -> Any:
    """The module's trainer, or None where `module.trainer` would raise."""
    return module._trainer


COPIES = frozenset({"_hparams_initial"})  # attributes in which a module keeps copies of its arguments, only to log them
