"""Noticing that 16-bit weights are too coarse for their updates, which then round away."""

import logging

import torch
from torch import Tensor

log = logging.getLogger(__name__)
HALVES = torch.float16, torch.bfloat16


def is_due(step: int) -> bool:
    """Whether to check this step. Checks get rarer but never end, as a schedule may shrink the updates late."""
    return step & (step - 1) == 0


def lost_share(before: Tensor, after: Tensor, grad: Tensor) -> float:
    """Of the numbers that had a gradient, the share that did not move."""
    pushed = grad != 0
    return float((pushed & (before == after)).sum() / pushed.sum().clamp(min=1))


def warn(name: str, dtype: torch.dtype, share: float) -> bool:
    """Returns whether the share was worth a warning."""
    if share > 0.5:
        log.warning(
            f"{name} is {str(dtype).removeprefix('torch.')}, which is too coarse for its updates: {share:.0%} of them "
            "rounded to nothing in the last step. Keep the weights in float32 and set trainer.precision=bf16, or "
            "raise the learning rate."
        )
    return share > 0.5
