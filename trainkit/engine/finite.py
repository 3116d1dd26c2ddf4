"""Stopping a run whose loss or gradients are not finite."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trainkit.base.transfers import PendingScalar
from trainkit.errors import TrainkitError, listing
from trainkit.internals import pytorch

_ADVICE = "Lower optimizer.lr, set trainer.clip_norm, or look for extreme values in the data."


class FiniteCheck:
    """Gradients on the host are checked at once. For a card, the result is read a step later, to save waiting."""

    def __init__(self) -> None:
        self._pending: list[tuple[int, list[str], PendingScalar]] = []

    def loss(self, loss: float, step: int) -> None:
        if self._pending:
            self.settle()
        if not math.isfinite(loss):
            raise TrainkitError(
                f"The loss is {loss} at step {step}, so training stopped before that step's update. {_ADVICE}"
            )

    def gradients(self, gradients: Sequence[tuple[str, Tensor]], step: int, wait: bool) -> None:
        """Check the gradients. With `wait`, for a step that has waited for its cards anyway, the result is read now."""
        on_cards: dict[torch.device, dict[str, Tensor]] = {}
        faulty = []
        for name, grad in gradients:
            if not grad.is_cpu:
                if grad.numel():
                    on_cards.setdefault(grad.device, {})[name] = grad
            elif not math.isfinite(abs(grad.sum().item())) and not grad.isfinite().all():  # a sum may overflow
                faulty.append(name)
        for named in on_cards.values():
            largest = torch.stack([each.float() for each in pytorch.norms(list(named.values()), math.inf)])
            self._pending.append((step, list(named), PendingScalar(largest)))
        if faulty or (wait and self._pending):
            self._stop(faulty + self._read_pending(), step, "before that step's update")

    def settle(self) -> None:
        """Read the last step's result. Call this before the weights are used or saved."""
        if self._pending:
            step = self._pending[0][0]
            self._stop(
                self._read_pending(), step, "and no checkpoint has that step's update, though the model in memory does"
            )

    def _read_pending(self) -> list[str]:
        pending, self._pending = self._pending, []
        pairs = (pair for _, names, largest in pending for pair in zip(names, largest.read(), strict=True))
        return [name for name, value in pairs if not math.isfinite(value)]

    def _stop(self, names: list[str], step: int, when: str) -> None:
        if names:
            raise TrainkitError(
                f"The gradient of {listing(names, 4)} is not finite at step {step}, although the loss is. Training "
                f"stopped {when}. Look for a root, logarithm, power or division at 0, also behind torch.where; "
                "torch.autograd.set_detect_anomaly(True) names the operator."
            )
