"""What all tasks have in common."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from trainkit.config.schema import Key
from trainkit.errors import TrainkitError, suggest
from trainkit.tasks.weighting import Weighting


class Result(NamedTuple):
    loss: Tensor
    output: Any
    target: Any


class Task(Protocol):
    model: nn.Module
    loss: Any  # a function or module outside the model, whose tensors must be placed and trained too; or None
    weighting: Weighting

    def __call__(self, fields: Any) -> Result:
        """The forward pass of a micro-batch."""

    def predict(self, fields: Any) -> Any:
        """The output for fields that may lack the target."""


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
