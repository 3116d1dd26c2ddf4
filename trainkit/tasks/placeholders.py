"""Predicting through `task.step` on data that lacks the labels with which the step computes its loss."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trainkit.base import randomness
from trainkit.base.nested import tensors
from trainkit.errors import TrainkitError, listing
from trainkit.tasks.task import BatchInfo, Result, Task


class WithPlaceholders(Task):
    """Runs the step with zeros for what is missing, and again with ones, to be sure that the output ignores them."""

    def __init__(self, task: Task, missing: Mapping[str, Tensor], key: str) -> None:
        """`missing` has one sample of each such field."""
        self._task, self._missing, self._key = task, missing, key
        self.model, self.weighting = task.model, task.weighting

    def predict(self, fields: Any) -> Any:
        self._task.batch_info = BatchInfo(self.batch_info.step)
        devices = {each.device for each in self.model.parameters()}
        with randomness.preserved(devices):
            other = self._task.predict(self._filled(fields, 1))
        output = self._task.predict(self._filled(fields, 0))
        pairs = zip(tensors(output), tensors(other), strict=True)
        if not all(torch.allclose(a, b, rtol=1e-4, atol=1e-6, equal_nan=True) for a, b in pairs):
            raise TrainkitError(
                f"{self._key} has no {listing(self._missing)}, but the output of task.step depends on that. "
                "Add the column, or set predict.method to a method of the model that does without it."
            )
        return output

    def _filled(self, fields: Mapping[str, Any], value: int) -> dict[str, Any]:
        rows = len(next(iter(fields.values())))
        return {**fields, **{name: each.new_full((rows, *each.shape), value) for name, each in self._missing.items()}}

    def __call__(self, fields: Any) -> Result:
        return self._task(self._filled(fields, 0))
