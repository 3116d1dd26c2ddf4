"""`task.loss`: the model's output is compared with a target."""

import copy
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.config.kinds import Key
from trainkit.config.schema import TaskConfig
from trainkit.errors import TrainkitError
from trainkit.tasks import sample_weights
from trainkit.tasks.inputs import Inputs
from trainkit.tasks.task import Result, Task, as_loss, pick_output
from trainkit.tasks.weighting import Weighting

_ELEMENTWISE = (
    *(nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.BCELoss, nn.BCEWithLogitsLoss),
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss),
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits),
)
_OVER_CLASSES = F.cross_entropy, F.nll_loss


class Supervised(Task):
    def __init__(self, config: TaskConfig, model: nn.Module, loss: Any, weighting: Weighting) -> None:
        self.config, self.model, self.loss = config, model, loss
        self._inputs = Inputs(config, model, passes_target=False)
        is_function = isinstance(loss, functools.partial)
        self._kind = loss.func if is_function else type(loss)
        self._options = loss.keywords if is_function else getattr(loss, "__dict__", {})
        self._is_elementwise = self._kind in _ELEMENTWISE
        self._is_torch_loss = getattr(self._kind, "__module__", "").startswith("torch.nn")
        self._is_over_classes = isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) or self._kind in _OVER_CLASSES
        weights = self._options.get("weight", getattr(loss, "weight", None)) if self._is_over_classes else None
        self._class_weights = None if weights is None else weights.double().numpy(force=True).copy()
        self.weighting = self._known_weighting() if weighting.is_watched else weighting

    def __call__(self, fields: Any) -> Result:
        returned = self._inputs.call_model(fields)
        output, target = self._output(returned), self._inputs.target(fields)
        return Result(
            self._compare(output, target, fields), output, target, returned if isinstance(returned, Mapping) else {}
        )

    def loss_of(self, output: Any, fields: Any) -> Tensor:
        return self._compare(output, self._inputs.target(fields), fields)

    def _compare(self, output: Any, target: Any, fields: Any) -> Tensor:
        if self.config.sample_weight is None:
            return as_loss(self.loss(output, self._matched_target(target, output)), "task.loss")
        return self._weighted(output, self._matched_target(target, output), fields, self.config.sample_weight)

    def _weighted(self, output: Any, target: Any, fields: Any, key: Key) -> Tensor:
        if "reduction" not in self._options and not (self._is_torch_loss and isinstance(self.loss, functools.partial)):
            losses = self.loss(output, target)
        elif isinstance(self.loss, functools.partial):
            losses = self.loss(output, target, reduction="none")
        else:
            unreduced = copy.copy(self.loss)
            unreduced.reduction = "none"
            losses = unreduced(output, target)
        total = None if self.weighting.is_sum else self._count(fields)
        if total and isinstance(losses, Tensor) and losses.dim() and not self._counts_classes(target):
            total *= 1 if self._options.get("reduction") == "batchmean" else losses[0].numel()
        return sample_weights.weighted(losses, sample_weights.weights_of(fields, key), total, "task.loss")

    def predict(self, fields: Any) -> Any:
        return self._output(self._inputs.call_model(fields, has_target=False))

    def _output(self, returned: Any) -> Any:
        output = pick_output(returned, self.config.output)
        if (
            output is returned
            and self._is_torch_loss
            and not isinstance(output, Tensor)
            and isinstance(output, tuple | Mapping)
        ):
            raise TrainkitError(
                "The model returns several things. Set task.output to the index or key of its prediction."
            )
        return output

    def _matched_target(self, target: Any, output: Any) -> Any:
        """Match the target's shape to the output's. Torch would broadcast [n] against [n, 1], and learn the mean."""
        if not isinstance(target, Tensor):
            if self._is_torch_loss and isinstance(target, list) and target and isinstance(target[0], str):
                name = self.config.target
                raise TrainkitError(f"task.target: {name} is text. Set data.fields.{name}.category=true.")
            return target
        if not self._is_elementwise or (target.shape == output.shape and target.dtype == output.dtype):
            return target
        if target.squeeze().shape != output.squeeze().shape:
            raise TrainkitError(
                f"task.loss compares an output of shape {list(output.shape)} with a target of shape "
                f"{list(target.shape)}. Make the model's last layer, or the target field's shape, match the other."
            )
        return target.view(output.shape).to(torch.promote_types(output.dtype, torch.float32))

    def _known_weighting(self) -> Weighting:
        """For torch's common losses the target tells the count, so that no forward pass needs to be watched."""
        if self._options.get("reduction") == "sum":
            return Weighting(is_sum=True)
        is_stock = self._is_torch_loss and not isinstance(self._options.get("weight"), Tensor)
        if (self._is_over_classes and self._is_torch_loss) or self.config.sample_weight is not None:
            return Weighting(self._count)
        return Weighting(self._count_elements) if is_stock and self._is_elementwise else Weighting(is_watched=True)

    def _count_elements(self, fields: Any) -> int:
        target = self._inputs.target(fields)
        return target.numel() if isinstance(target, Tensor) else len(target)

    def _counts_classes(self, target: Any) -> bool:
        """A target of probabilities counts by its rows."""
        return self._is_over_classes and isinstance(target, Tensor) and not target.is_floating_point()

    def _count(self, fields: Any) -> float:
        target = self._inputs.target(fields)
        counts = np.ones(len(target))
        if self._is_over_classes and isinstance(target, Tensor) and self.config.sample_weight is None:
            counts *= math.prod(target.shape[2:])  # probabilities have their classes on axis 1
        if self._counts_classes(target):
            classes = target.numpy(force=True).reshape(len(target), -1)
            terms = classes != self._options.get("ignore_index", -100)
            counts = (
                terms if self._class_weights is None else terms * self._class_weights.take(classes, mode="clip")
            ).sum(1)
        key = self.config.sample_weight
        return counts.sum() if key is None else sample_weights.total(fields, key, counts)
