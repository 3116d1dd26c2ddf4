"""`task.loss`: the model's output is compared with a target."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.config.schema import TaskConfig
from trainkit.errors import TrainkitError
from trainkit.tasks.inputs import Inputs
from trainkit.tasks.task import Result, as_loss, pick_output
from trainkit.tasks.weighting import Weighting

_ELEMENTWISE = (
    *(nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.BCELoss, nn.BCEWithLogitsLoss),
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss),
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits),
)


class Supervised:
    def __init__(self, config: TaskConfig, model: nn.Module, loss: Any, weighting: Weighting | None) -> None:
        self.config, self.model, self.loss = config, model, loss
        self._inputs = Inputs(config, model, passes_target=False)
        is_function = isinstance(loss, functools.partial)
        self._kind = loss.func if is_function else type(loss)
        self._options = loss.keywords if is_function else getattr(loss, "__dict__", {})
        self._is_elementwise = self._kind in _ELEMENTWISE
        self._is_torchs = getattr(self._kind, "__module__", "").startswith("torch.nn")
        self.weighting = weighting or self._known_weighting()

    def __call__(self, fields: Any) -> Result:
        output, target = self._output(self._inputs.call_model(fields)), self._inputs.target(fields)
        return Result(as_loss(self.loss(output, self._fitted(target, output)), "task.loss"), output, target)

    def predict(self, fields: Any) -> Any:
        return self._output(self._inputs.call_model(fields, has_target=False))

    def _output(self, returned: Any) -> Any:
        output = pick_output(returned, self.config.output)
        if (
            output is returned
            and self._is_torchs
            and not isinstance(output, Tensor)
            and isinstance(output, tuple | Mapping)
        ):
            raise TrainkitError(
                "The model returns several things. Set task.output to the index or key of its prediction."
            )
        return output

    def _fitted(self, target: Any, output: Any) -> Any:
        """Torch would broadcast [n] against [n, 1], and quietly learn the mean."""
        if not isinstance(target, Tensor):
            if self._is_torchs and isinstance(target, list) and target and isinstance(target[0], str):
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
        if self._options.get("reduction") == "sum":
            return Weighting(is_sum=True)
        if isinstance(self.loss, nn.CrossEntropyLoss | nn.NLLLoss) or self._kind in (F.cross_entropy, F.nll_loss):
            weights = self._options.get("weight", getattr(self.loss, "weight", None))
            on_host = None if weights is None else weights.double().numpy(force=True).copy()
            return Weighting(functools.partial(self._count_classes, on_host))
        return Weighting(assumes_rows=not self._is_torchs)

    def _count_classes(self, class_weights: Any, fields: Any) -> float:
        target = self._inputs.target(fields)
        if not isinstance(target, Tensor) or target.is_floating_point():  # probabilities
            return len(target)
        classes = target.numpy(force=True)
        counted = classes != self._options.get("ignore_index", -100)
        return counted.sum() if class_weights is None else class_weights.take(classes[counted], mode="clip").sum()
