"""`task.sample_weight`: the loss is the mean of the rows' losses, each counted by its weight."""

from typing import Any

import torch
from torch import Tensor

from trainkit.config.kinds import Key
from trainkit.errors import TrainkitError
from trainkit.tasks.task import pick


def weights_of(fields: Any, key: Key) -> Tensor:
    weights = pick(fields, key, "task.sample_weight")
    if not isinstance(weights, Tensor) or weights.numel() != len(weights):
        raise TrainkitError(f"task.sample_weight: {key} must be one number for each row. Name another field.")
    return weights.reshape(-1)


def total(fields: Any, key: Key, counts: Any = 1.0) -> float:
    """The sum of the weights, each times `counts`, the number of terms that the loss has in its row."""
    weights = weights_of(fields, key).double().numpy(force=True)
    if not (weights >= 0).all():
        raise TrainkitError(f"task.sample_weight: {key} holds {weights.min()}. Give weights of 0 or more.")
    return float((weights * counts).sum())


def weighted(losses: Any, weights: Tensor, total: float | None, who: str) -> Tensor:
    """The weighted sum of the rows' losses, divided by `total` if there is one."""
    if not isinstance(losses, Tensor) or losses.shape[:1] != weights.shape:
        found = f"shape {list(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
        raise TrainkitError(
            f"task.sample_weight needs a loss for each of the {len(weights)} rows, but {who} gave {found}. "
            "Leave the mean over the rows out of it, as reduction='none' does."
        )
    losses = losses.to(torch.promote_types(losses.dtype, torch.float32)).reshape(len(weights), -1).sum(1)
    summed = (losses * weights.to(losses)).sum()
    return summed if total is None else summed / (total or 1.0)
