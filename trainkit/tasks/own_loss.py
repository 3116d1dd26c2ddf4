"""The user's code returns the loss: `task.step`, or else the model itself."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from trainkit.config.schema import TaskConfig
from trainkit.tasks.inputs import Inputs
from trainkit.tasks.task import Result, as_loss, pick, pick_output
from trainkit.tasks.weighting import Weighting, of_own_loss


class OwnLoss:
    loss = None

    def __init__(
        self, config: TaskConfig, model: nn.Module, step: Callable[..., Any] | None, weighting: Weighting | None
    ) -> None:
        self.config, self.model, self._step = config, model, step
        self.weighting = weighting or of_own_loss(config, model)
        self._inputs = Inputs(config, model, passes_target=True)

    def __call__(self, fields: Any) -> Result:
        if self._step:
            result = self._read(self._step(self.model, fields), "task.step")
        else:
            result = self._read(self._inputs.call_model(fields), "task.loss is not set, so the model")
        if result.target is None and self.config.target is not None:
            return result._replace(target=pick(fields, self.config.target, "task.target"))
        return result

    def predict(self, fields: Any) -> Any:
        if self._step and self.config.inputs is None:
            return self._read(self._step(self.model, fields), "task.step").output
        return pick_output(self._inputs.call_model(fields, has_target=False), self.config.output)

    def _read(self, returned: Any, who: str) -> Result:
        """The loss comes alone, first in a tuple, or under its name."""
        named: Mapping[str, Any] = {}
        if isinstance(returned, Mapping) or hasattr(returned, "loss"):
            named = returned if isinstance(returned, Mapping) else getattr(returned, "__dict__", {})
        loss = named.get("loss") if named else returned[0] if isinstance(returned, tuple | list) else returned
        output = named.get("output", named.get("logits"))
        if self.config.output is not None:
            output = pick_output(returned, self.config.output)
        return Result(as_loss(loss, who), output, named.get("target"))
