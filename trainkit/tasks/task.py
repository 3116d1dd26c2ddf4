"""What all tasks have in common."""

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainkit.config.kinds import Key
from trainkit.errors import TrainkitError, suggest
from trainkit.tasks.weighting import Weighting


class Result(NamedTuple):
    loss: Tensor
    output: Any
    target: Any
    named: Mapping[str, Any] = {}  # all that the step or the model returned by name
    scalars: Mapping[str, Tensor | float] = {}  # to log
    has_loss: bool = True  # a LightningModule's validation_step may give none


class Moment(NamedTuple):
    """What a step function may ask for besides its batch."""

    step: int = 0  # that have been taken
    whole: Any = None  # the batch of all processes and micro-batches; None where this part is all of it


class Task(abc.ABC):
    model: nn.Module
    weighting: Weighting
    loss: Any = None  # a function or module outside the model, whose tensors must be placed and trained too
    moment = Moment()  # the engine keeps it current
    needs_whole = False
    has_scalars = False  # it may give values to log
    is_manual = False  # it runs its own backward passes and updates

    @abc.abstractmethod
    def __call__(self, fields: Any) -> Result:
        """The forward pass of a micro-batch."""

    @abc.abstractmethod
    def predict(self, fields: Any) -> Any:
        """The output for fields that may lack the target."""


def joined(parts: list[Any]) -> Any:
    """The fields of several micro-batches, as those of one."""
    if len(parts) < 2:
        return next(iter(parts), None)
    first = parts[0]
    if isinstance(first, Mapping):
        return {name: joined([part[name] for part in parts]) for name in first}
    if isinstance(first, Tensor) and all(part.shape[1:] == first.shape[1:] for part in parts):
        return torch.cat(parts)
    if isinstance(first, Tensor):
        raise TrainkitError(
            "task.step asks for the whole batch, but its parts are padded to different lengths. "
            "Give those fields a shape under data.fields."
        )
    if isinstance(first, list | tuple) and first and isinstance(first[0], Tensor):
        return [joined(list(each)) for each in zip(*parts, strict=True)]
    return [item for part in parts for item in part]


def pick(holder: Any, key: Key | None, setting: str, kind: str = "batch") -> Any:
    """An item or attribute that a config key names."""
    try:
        by_index = isinstance(holder, Mapping) or (isinstance(holder, tuple | list) and isinstance(key, int))
        return holder[key] if by_index else getattr(holder, str(key))
    except (KeyError, IndexError, TypeError, AttributeError):
        known = (
            range(len(holder)) if isinstance(holder, tuple | list) else holder if isinstance(holder, Mapping) else []
        )
        problem = "is not set" if key is None else f"is {key}, which the {kind} does not have"
        raise TrainkitError(f"{setting} {problem}. {suggest(key, known, 'choices')}") from None


def pick_output(returned: Any, key: Key | None) -> Any:
    if key is not None:
        return pick(returned, key, "task.output", "model's output")
    return returned["logits"] if isinstance(returned, Mapping) and "logits" in returned else returned


def as_loss(loss: Any, who: str) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise TrainkitError(
            f"{who} must give a loss of one number, but gave {found}. "
            "Set task.loss to one that reduces, such as {_target_: torch.nn.MSELoss}, or return a mapping with `loss`."
        )
    return loss.view(()) if loss.dim() else loss
