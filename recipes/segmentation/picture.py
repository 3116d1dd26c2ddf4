"""A picture of a prediction, in TensorBoard."""

from typing import Any

import torch
from torch import Tensor, nn


class Picture:
    """A callback. After each validation it shows the slice in which most was found, beside that prediction."""

    def __init__(self) -> None:
        self._most, self._picture = -1, torch.zeros(1, 1)

    def on_start(self, run: Any) -> None:
        self._hook = run.model.register_forward_hook(self._look, with_kwargs=True)

    def _look(self, model: nn.Module, args: Any, kwargs: Any, logits: Tensor) -> None:
        if model.training:
            return
        plane = logits.shape[-2:]
        classes = logits.argmax(1).reshape(-1, *plane).cpu()
        most, place = classes.count_nonzero((1, 2)).max(0)
        if most > self._most:
            scan = [*args, *kwargs.values()][0].cpu()
            scan = (scan if scan.dim() < logits.dim() else scan[:, 0]).reshape(-1, *plane)[place].float()
            scan = (scan - scan.min()) / (scan.max() - scan.min() + 1e-9)
            self._most, self._picture = int(most), torch.cat([scan, classes[place] / (logits.shape[1] - 1)], dim=1)

    def on_validate(self, run: Any) -> None:
        run.log_image("val/prediction", self._picture)
        self._most = -1

    def on_end(self, run: Any) -> None:
        self._hook.remove()
