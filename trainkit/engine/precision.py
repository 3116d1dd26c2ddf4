"""Mixed precision."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_LOWEST_SCALE = 2.0**-16


@dataclass
class LossScale:
    """fp16 gradients underflow unless the loss is scaled up. The rule is that of torch's GradScaler."""

    value: float = 65536.0
    good_steps: int = 0

    def skips(self, norm: Tensor) -> bool:
        """Whether to skip a step that overflowed. The scale then halves, and it doubles after many good steps."""
        if not math.isfinite(norm):
            self.value, self.good_steps = self.value / 2, 0
            return self.value >= _LOWEST_SCALE  # below that, the scale is not the cause
        self.good_steps += 1
        if self.good_steps == 2000:
            self.value, self.good_steps = self.value * 2, 0
        return False
