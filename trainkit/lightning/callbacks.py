"""Lightning's callbacks: which of them can run, and calling each hook on them and on the module."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from trainkit.config.schema import Config
from trainkit.errors import TrainkitError
from trainkit.lightning import hooks
from trainkit.lightning.trainer import TrainerProxy

log = logging.getLogger(__name__)

# Those that work through the insides of Lightning's loop, and what does their job here
_INSTEAD = {
    "GradientAccumulationScheduler": "Multiply the batch size, and set trainer.micro_batches to that factor",
    "WeightAveraging": "Set trainer.ema",
    "StochasticWeightAveraging": "Set trainer.ema",
    "BatchSizeFinder": "Try sizes with command=plan, which estimates the memory",
    "LearningRateFinder": "Sweep over the rate with -m",
    "DeviceStatsMonitor": "trainkit itself writes each device's memory to TensorBoard",
    "ThroughputMonitor": "trainkit itself writes the throughput to TensorBoard",
    "ModelPruning": "Prune under `transforms`, before the parameters are placed",
}


def is_callback(value: Any) -> bool:
    return hooks.is_a(value, "Callback")


def is_logger(value: Any) -> bool:
    return hooks.is_a(value, "Logger")


def may_make_one(target: Any) -> bool:
    """Whether calling this may give one of Lightning's callbacks or loggers."""
    return not isinstance(target, type) or any(hooks.lightning_class(target, name) for name in ("Callback", "Logger"))


def arranged(given: Mapping[str, Any], model: Any, config: Config) -> list[Any]:
    """The callbacks to run, in Lightning's order. One from `configure_callbacks` replaces a given one of its class."""
    own = model.configure_callbacks() or []
    own = list(own) if isinstance(own, Sequence) else [own]
    named = [(f"callbacks.{name}", each) for name, each in given.items() if is_callback(each)]
    named = [(key, each) for key, each in named if not any(_replaces(new, each) for new in own)]
    callbacks = []
    for key, callback in (*named, *(("configure_callbacks", each) for each in own)):
        _refuse_if_unsupported(key, callback, config)
        if hooks.is_a(callback, "ProgressBar"):
            log.info(f"{key}: trainkit's own progress line takes the place of {type(callback).__name__}.")
        else:
            callbacks.append(callback)
    keys = [each.state_key for each in callbacks if overrides(each, "state_dict")]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise TrainkitError(f"Two callbacks would save their state as {repeated[0]}. Give each its own state_key.")
    return sorted(callbacks, key=lambda each: hooks.is_a(each, "Checkpoint"))


def _replaces(new: Any, old: Any) -> bool:
    return isinstance(new, type(old)) and type(old) is not hooks.lightning_class(type(old), "Callback")


def _refuse_if_unsupported(key: str, callback: Any, config: Config) -> None:
    instead = _INSTEAD if config.command in ("train", "plan", "check") else {}
    if config.command == "predict":
        instead = {"BasePredictionWriter": "Set `output` to the file to write"}
    elif instead and (config.tables.modules or config.trainer.ema or getattr(config.parallel, "shard", None)):
        instead = instead | {
            "Checkpoint": "A .ckpt file cannot hold tables, shards or trainer.ema, so set trainer.monitor and "
            "checkpoint.every"
        }
    for name, advice in instead.items():
        if hooks.is_a(callback, name):
            raise TrainkitError(f"{key}: trainkit cannot run {type(callback).__name__}. {advice}, and remove it.")


def overrides(callback: Any, name: str) -> bool:
    idle = getattr(hooks.lightning_class(type(callback), "Callback"), name, None)
    return idle is not None and (name in vars(callback) or getattr(type(callback), name) is not idle)


def is_monitoring(callback: Any) -> bool:
    """Such callbacks come last at an epoch's end, when the module has logged its values."""
    return hooks.is_a(callback, "EarlyStopping") or hooks.is_a(callback, "Checkpoint")


def have_lost_patience(given: Sequence[Any]) -> bool:
    return any(hooks.is_a(each, "EarlyStopping") and each.wait_count >= max(each.patience, 1) for each in given)


def with_monitor(given: Sequence[Any]) -> list[Any]:
    """The callbacks that decide something by a logged value."""
    return [each for each in given if is_monitoring(each) and getattr(each, "monitor", None)]


class Listeners:
    """Those that have each hook: the callbacks in their order, and then the module. A probe calls only the module."""

    def __init__(self, trainer: TrainerProxy) -> None:
        self._trainer, self._overridden = trainer, hooks.overridden(trainer.model)
        self._found: dict[tuple[str, bool | None, bool], list[Callable[..., Any]]] = {}

    def have(self, *names: str) -> bool:
        return any(map(self.of, names))

    def are_users(self, *names: str) -> bool:
        """Whether one of these hooks runs code that is not Lightning's own."""
        own = [each for each in self._trainer.callbacks if hooks.is_users(each)]
        return any(name in self._overridden or any(overrides(each, name) for each in own) for name in names)

    def allow_cutting_validation(self) -> bool:
        """A hook that has begun a validation may have swapped the weights, which only its end puts back."""
        moments = "model_zero_grad", "model_eval", "start", "epoch_start", "batch_start", "batch_end"
        return not self.are_users(*(f"on_validation_{each}" for each in moments))

    def call(self, name: str, *arguments: Any, monitoring: bool | None = None) -> Any:
        """Returns what the module's hook does. `monitoring` picks the callbacks that monitor, or all the others."""
        returned = [method(*arguments) for method in self.of(name, monitoring)]
        return returned[-1] if name in self._overridden and not monitoring else None

    def of(self, name: str, monitoring: bool | None = None) -> list[Callable[..., Any]]:
        trainer = self._trainer
        if (key := (name, monitoring, trainer.is_probed)) not in self._found:
            callbacks = [each for each in trainer.callbacks if monitoring in (None, is_monitoring(each))]
            own = [self._bound(each, name) for each in callbacks if overrides(each, name) and not trainer.is_probed]
            is_modules = name in self._overridden and not monitoring
            self._found[key] = [*own, hooks.fitted(getattr(trainer.model, name))] if is_modules else own
        return self._found[key]

    def call_callbacks(self, name: str, *arguments: Any) -> None:
        """For hooks that the module has with other arguments, or not at all."""
        for callback in self._trainer.callbacks:
            if overrides(callback, name):
                self._bound(callback, name)(*arguments)

    def _bound(self, callback: Any, name: str) -> Callable[..., Any]:
        trainer = self._trainer
        method = functools.partial(hooks.fitted(getattr(callback, name)), trainer, trainer.model)
        return without_trainer(trainer.model)(method) if hooks.is_a(callback, "ModelSummary") else method

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_found": {}}


@contextlib.contextmanager
def without_trainer(model: Any) -> Iterator[None]:
    """With a trainer, Lightning runs `example_input_array` through that one's plugins."""
    trainer, model.trainer = model.trainer, None
    try:
        yield
    finally:
        model.trainer = trainer
