"""Which of Lightning's hooks an object overrides, and which of those we call."""

import inspect
import logging
from collections.abc import Callable, Collection
from typing import Any

from trainkit.config.schema import TaskConfig
from trainkit.errors import listing

log = logging.getLogger(__name__)

WORDS = {"train": "train", "val": "validation", "test": "test", "predict": "predict"}  # for each stage, in hooks' names
STEPS = {"train": "training_step", "val": "validation_step", "test": "test_step", "predict": "predict_step"}
TRANSFERS = "on_before_batch_transfer", "on_after_batch_transfer"
_MOMENTS = "start", "end", "epoch_start", "epoch_end", "batch_start", "batch_end"
CALLED = {
    *(f"on_{word}_{moment}" for word in WORDS.values() for moment in _MOMENTS),
    *(f"on_{word}_model_eval" for word in ("validation", "test", "predict")),
    *("on_fit_start", "on_fit_end", "on_save_checkpoint", "on_load_checkpoint", *TRANSFERS),
    *("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step"),
    *("configure_model", "configure_optimizers", "configure_gradient_clipping"),
}
_UNMARKED = {
    *("backward", "optimizer_zero_grad", "transfer_batch_to_device"),
    *(f"{word}_{moment}" for word in ("training", "validation", "test") for moment in ("epoch_end", "step_end")),
    *("configure_callbacks", "configure_sharded_model", *CALLED),
}
_FRAMEWORKS = "lightning", "pytorch_lightning", "lightning_fabric", "torch", "builtins"


def _root(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def package_of(value: Any, name: str) -> str | None:
    """The Lightning package whose class of this name `value` is an instance of."""
    found = (each for each in type(value).__mro__ if each.__name__ == name and _root(each) in _FRAMEWORKS)
    return next((each.__module__.partition(".core.")[0] for each in found), None)


def is_module(value: Any) -> bool:
    return bool(package_of(value, "LightningModule"))


def is_datamodule(value: Any) -> bool:
    return bool(package_of(value, "LightningDataModule"))


def overridden(value: Any) -> set[str]:
    """The names of its methods that the user wrote."""
    own = [vars(each) for each in type(value).__mro__ if _root(each) not in _FRAMEWORKS]
    spaces = *own, getattr(value, "__dict__", {})
    return {name for space in spaces for name, each in space.items() if callable(each)}


def uses_own_steps(model: Any, task: TaskConfig) -> bool:
    """Whether the module's own step methods are to be used. If not, it is trained as a plain module."""
    own = overridden(model)
    if not (task.loss or task.step) and own & set(STEPS.values()):
        return True
    if unused := sorted(_hooks_among(own) | own & {"setup", *STEPS.values()}):
        cause = (
            f"task.{'step' if task.step else 'loss'} is set" if task.loss or task.step else "it has no training_step"
        )
        log.warning(
            f"{type(model).__name__} is run as a plain module, because {cause}. These are not called: "
            f"{listing(unused, 30)}."
        )
    return False


def warn_of_uncalled(value: Any, called: Collection[str], also: Collection[str] = ()) -> None:
    own = overridden(value)
    if uncalled := sorted((_hooks_among(own) | own & set(also)) - set(called)):
        log.warning(
            f"{type(value).__name__} overrides hooks that trainkit does not call: {listing(uncalled, 30)}. "
            "Move what they do into a hook that docs/lightning.md lists, or into a trainkit.Callback."
        )


def _hooks_among(names: set[str]) -> set[str]:
    return {name for name in names if name.startswith("on_") or name in _UNMARKED}


def call(method: Callable[..., Any], *arguments: Any) -> Any:
    """Call a hook with as many arguments as it takes. Many leave out `batch_idx` and `dataloader_idx`."""
    kinds = [each.kind for each in inspect.signature(method).parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        arguments = arguments[: sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds)]
    return method(*arguments)
