"""The `outputs` of `on_train_batch_end`, from what training_step returned for the parts of a batch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trainkit.base.nested import map_tensors
from trainkit.errors import TrainkitError
from trainkit.lightning.split import SplitBatch
from trainkit.tasks.task import concatenate_fields


def noted(returned: Any, split: SplitBatch) -> Any:
    """One part's outputs. `split` is given their single numbers, by their names."""
    outputs = {"loss": returned} if isinstance(returned, Tensor) else returned
    for name, value in outputs.items() if split.is_in_part and isinstance(outputs, Mapping) else ():
        if isinstance(value, float) or (isinstance(value, Tensor) and (name == "loss" or not value.dim())):
            split.add(name, value)
    return map_tensors(Tensor.detach, outputs)


def joined(parts: list[Any], numbers: Mapping[Any, float]) -> Any:
    """`numbers` are the whole batch's. Rows are joined, and anything else is the last part's."""
    given = [each for each in parts if isinstance(each, Mapping)]
    names = dict.fromkeys(name for each in given for name in each)
    outputs = {name: _joined([each[name] for each in given if name in each], numbers.get(name)) for name in names}
    return outputs if given else next(reversed(parts), None)


def _joined(values: list[Any], number: float | None) -> Any:
    last = values[-1]
    if number is not None:
        return torch.full_like(last, number) if isinstance(last, Tensor) else number
    try:
        return concatenate_fields(values) if isinstance(last, Tensor | list | tuple | Mapping) else last
    except (TrainkitError, TypeError, RuntimeError):  # they are no rows
        return last
