"""Which of Lightning's hooks an object overrides, and which of those cannot be called."""

import inspect
import logging
from collections.abc import Callable
from typing import Any

from trainkit.config.schema import Config
from trainkit.errors import TrainkitError, listing

log = logging.getLogger(__name__)

WORDS = {"train": "train", "val": "validation", "test": "test", "predict": "predict"}  # for each stage, in hooks' names
STEPS = {"train": "training_step", "val": "validation_step", "test": "test_step", "predict": "predict_step"}
TRANSFERS = "on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"
_REMOVED = {f"{word}_{moment}" for word in ("training", "validation", "test") for moment in ("epoch_end", "step_end")}
_CHANGE_THE_MODEL = (  # or its input
    *("setup", "configure_model", "configure_sharded_model", "on_load_checkpoint", *TRANSFERS),
    *("on_validation_model_", "on_test_model_", "on_predict_model_"),
)
_CHANGE_TRAINING = (
    *("on_fit_start", "on_train_start", "on_train_epoch_", "on_train_batch_", "on_before_", "on_after_", "backward"),
    *("optimizer_", "lr_scheduler_step", "configure_gradient_clipping", "configure_callbacks", "on_save_checkpoint"),
)
_SCORING = {  # the hooks that each command would call. Those at a start may change what is scored.
    "train": ("on_validation_",),
    "evaluate": ("on_validation_", "on_test_"),
    "predict": ("on_predict_",),
}
_FRAMEWORKS = "lightning", "pytorch_lightning", "lightning_fabric", "torch", "builtins"


def _root(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def lightning_class(kind: Any, name: str) -> type | None:
    """Lightning's class of this name, if `kind` is that or a subclass of it."""
    bases = getattr(kind, "__mro__", ())
    return next(
        (each for each in bases if each.__name__ == name and "lightning" in _root(each) and _root(each) in _FRAMEWORKS),
        None,
    )


def is_a(value: Any, name: str) -> bool:
    return lightning_class(type(value), name) is not None


def is_module(value: Any) -> bool:
    return is_a(value, "LightningModule")


def is_datamodule(value: Any) -> bool:
    return is_a(value, "LightningDataModule")


def package_of(value: Any) -> str:
    """`lightning.pytorch` or `pytorch_lightning`, whichever a module or a DataModule comes from."""
    base: Any = lightning_class(type(value), "DataHooks")
    return str(base.__module__.partition(".core.")[0])


def own_methods(value: Any) -> dict[str, Any]:
    """Its methods that the user wrote, by name."""
    own = [vars(each) for each in reversed(type(value).__mro__) if _root(each) not in _FRAMEWORKS]
    spaces = *own, getattr(value, "__dict__", {})
    return {name: each for space in spaces for name, each in space.items() if callable(each)}


def is_users(value: Any) -> bool:
    return _root(type(value)) not in _FRAMEWORKS


def overridden(value: Any) -> set[str]:
    return set(own_methods(value))


def _hooks_of(model: Any) -> set[str]:
    """The methods of Lightning's that it overrides."""
    return overridden(model) & set(dir(lightning_class(type(model), "LightningModule")))


def uses_own_steps(model: Any, config: Config, is_new_run: bool) -> bool:
    """Whether the module's own step methods are to be used. If not, it is run as a plain module."""
    own, name, task = _hooks_of(model), type(model).__name__, config.task
    trains = config.command in ("train", "plan", "check")
    if not (task.loss or task.step) and own & set(STEPS.values()):
        return True
    key = "task.step" if task.step else "task.loss" if task.loss else None
    cause = f"{key} is set" if key else "it has no training_step"
    starts = {each for each in own if each.startswith(_SCORING.get(config.command, ())) and each.endswith("_start")}
    changing = {each for each in own if each.startswith((*_CHANGE_THE_MODEL, *_CHANGE_TRAINING * trains))}
    if needed := sorted(changing | starts if is_new_run else changing):
        raise TrainkitError(
            f"{name} would run as a plain module, because {cause}, and these hooks would not be called: "
            f"{listing(needed, 30)}. {f'Remove {key}, and give' if key else 'Give'} it step methods of its own."
        )
    if unused := sorted(each for each in own if each.startswith("on_") or each in STEPS.values()):
        log.warning(f"{name} is run as a plain module, because {cause}. These are not called: {listing(unused, 30)}.")
    return False


def refuse_uncalled(model: Any, trains: bool) -> None:
    own, name = overridden(model), type(model).__name__
    if removed := sorted(own & _REMOVED):
        raise TrainkitError(
            f"{name} has {listing(removed)}, which Lightning 2 has removed and trainkit does not call. "
            "Move that code into the step, or into a hook such as on_train_epoch_end."
        )
    if "backward" in own and trains and model.automatic_optimization:
        raise TrainkitError(
            f"{name} overrides backward, but trainkit runs the backward pass itself. Change the loss in training_step "
            "and the gradients in on_after_backward, or set self.automatic_optimization = False."
        )


def fitted(method: Callable[..., Any]) -> Callable[..., Any]:
    """The hook, given as many arguments as it takes. Many leave out `batch_idx` and `dataloader_idx`."""
    kinds = [each.kind for each in inspect.signature(method).parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return method
    count = sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds)
    return lambda *arguments: method(*arguments[:count])


def call(method: Callable[..., Any], *arguments: Any) -> Any:
    return fitted(method)(*arguments)
