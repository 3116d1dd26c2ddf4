"""The user's code returns the loss: `task.step`, or else the model itself."""

import contextlib
import functools
import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.base.nested import map_tensors
from trainkit.config.schema import TaskConfig
from trainkit.tasks import sample_weights
from trainkit.tasks.inputs import Inputs
from trainkit.tasks.task import Result, Task, as_loss, pick, pick_output
from trainkit.tasks.weighting import Weighting


class OwnLoss(Task):
    def __init__(
        self,
        config: TaskConfig,
        model: nn.Module,
        step: Callable[..., Any] | None,
        weighting: Weighting,
        step_key: str = "task.step",
    ) -> None:
        self.config, self.model, self._step, key = config, model, step, config.sample_weight
        if weighting.is_watched and key is not None:
            weighting = Weighting(functools.partial(sample_weights.total, key=key))
        self.weighting = weighting
        self._inputs = Inputs(config, model, passes_target=True)
        self._key, self._differentiates = step_key, False
        self._asked = _asked_for(step) if step else []
        self.needs_whole, self.has_scalars = "whole" in self._asked, bool(step)
        self.predicts_from_all_fields = self.predict_needs_labels = bool(step) and config.inputs is None

    def __call__(self, fields: Any) -> Result:
        returned = self._with_derivatives(self._call_step if self._step else self._inputs.call_model, fields)
        who, named = self._key if self._step else "task.loss is not set, so the model", _by_name(returned)
        loss = named.get("loss") if named else returned[0] if isinstance(returned, tuple | list) else returned
        if (key := self.config.sample_weight) is not None:
            total = None if self.weighting.is_sum else sample_weights.total(fields, key)
            if total and isinstance(loss, Tensor) and loss.dim():
                total *= loss[0].numel()
            loss = sample_weights.weighted(loss, sample_weights.weights_of(fields, key), total, who)
        target = named.get("target")
        if target is None and self.config.target is not None:
            target = pick(fields, self.config.target, "task.target")
        scalars = {name: each for name, each in named.items() if self._step and _is_logged(name, each)}
        return Result(as_loss(loss, who), self._output(returned), target, named, scalars)

    def predict(self, fields: Any) -> Any:
        if self.predicts_from_all_fields:
            return self._output(self._with_derivatives(self._call_step, fields))
        return pick_output(self._inputs.call_model(fields, has_target=False), self.config.output)

    def _with_derivatives(self, function: Callable[[Any], Any], fields: Any) -> Any:
        """Call without gradients when scoring, until the code turns out to need them, as a physics loss does."""
        if torch.is_grad_enabled():
            return function(fields)
        if not self._differentiates:
            try:
                return function(fields)
            except RuntimeError as error:
                if "does not require grad" not in str(error):
                    raise
        self._differentiates = True
        with torch.enable_grad():
            return map_tensors(Tensor.detach, function(fields))

    def _call_step(self, fields: Any) -> Any:
        assert self._step
        known = {
            "step": self.batch_info.step,
            "whole": fields if self.batch_info.whole is None else self.batch_info.whole,
        }
        return self._step(self.model, fields, **{name: known[name] for name in self._asked})

    def _output(self, returned: Any) -> Any:
        if self.config.output is not None:
            return pick_output(returned, self.config.output)
        return _by_name(returned).get("output", _by_name(returned).get("logits"))


def _by_name(returned: Any) -> Mapping[str, Any]:
    """What a step or model returned, as a mapping. It is empty for a bare loss or a tuple."""
    if isinstance(returned, Mapping):
        return returned
    return getattr(returned, "__dict__", {}) if hasattr(returned, "loss") else {}


def _is_logged(name: str, value: Any) -> bool:
    is_scalar = isinstance(value, numbers.Real) or (isinstance(value, Tensor) and not value.dim())
    return is_scalar and name not in ("loss", "output", "target")


def _asked_for(step: Callable[..., Any]) -> list[str]:
    """Which of `step` and `whole` the function takes, and has no value for from the config or a default."""
    function = step.forward if isinstance(step, nn.Module) else step
    with contextlib.suppress(ValueError):
        further = list(inspect.signature(function).parameters.values())[2:]
        free = [each for each in further if each.name not in getattr(step, "keywords", {})]
        return [each.name for each in free if each.name in ("step", "whole") and each.default in (each.empty, None, 0)]
    return []
