"""The hooks through which a user's code follows a training run."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import torch


class Run(Protocol):
    """What a callback may read of the run."""

    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    folder: Path
    rank: int
    step: int
    epoch: int

    def stop(self) -> None:
        """End training in every process, after the current step."""


class Callback:
    """Override any of these hooks, and name the class under `callbacks`. They run in every process."""

    def on_start(self, run: Run) -> None:
        """Before the first step, and after any checkpoint was restored."""

    def on_step(self, run: Run) -> None:
        """After each optimizer step."""

    def on_log(self, run: Run, values: dict[str, float]) -> None:
        """With each set of `train/...` or `val/...` values that goes to metrics.jsonl."""

    def on_end(self, run: Run) -> None:
        """After the last checkpoint of a run that was not interrupted."""

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values to keep in each checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned. Tensors arrive on the CPU."""
