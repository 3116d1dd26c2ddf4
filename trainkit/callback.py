"""The hooks through which a user's code follows a training run."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import torch


class Run(Protocol):
    """What a callback may read of the run, and ask of it."""

    model: torch.nn.Module
    folder: Path
    rank: int

    @property
    def config(self) -> Any:
        """The resolved settings, as in run.config.trainer.epochs or run.config["vars"]."""

    @property
    def step(self) -> int: ...

    @property
    def epoch(self) -> int: ...

    @property
    def batch(self) -> int:
        """How many batches of this epoch have been begun."""

    @property
    def optimizer(self) -> torch.optim.Optimizer: ...

    @property
    def optimizers(self) -> dict[str, torch.optim.Optimizer]:
        """Those under the key `optimizers` by their names, and the main one as "optimizer"."""

    def log(self, name: str, value: float | torch.Tensor) -> None:
        """Write a number to metrics.jsonl and TensorBoard. The first process's value is kept."""

    def log_image(self, name: str, image: torch.Tensor) -> None:
        """Show [height, width] or [1, 3 or 4 channels, height, width] in TensorBoard: floats from 0 to 1, or bytes."""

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

    def on_validate(self, run: Run) -> None:
        """After each validation, in eval mode and without gradients. `trainer.monitor` may name what it logs."""

    def on_end(self, run: Run) -> None:
        """After the last checkpoint of a run that was not interrupted, or at the end of `evaluate`."""

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values to keep in each checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned. Tensors arrive on the CPU."""
