"""The `Run` that callbacks are given, and the calls to them."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf
from torch import Tensor

from trainkit.callback import Callback
from trainkit.checkpoint.reader import Checkpoint
from trainkit.config.schema import Config
from trainkit.config.targets import Targets
from trainkit.engine.dense import DenseOptimizer
from trainkit.engine.engine import Engine
from trainkit.errors import TrainkitError
from trainkit.lightning import setup as lightning
from trainkit.report.records import Records
from trainkit.tasks.task import Stage, Task


@dataclass
class Position:
    step: int = 0
    epoch: int = 0
    batch: int = 0  # of this epoch, already used
    samples: int = 0
    validated: int | None = None  # the step of the last scheduled validation
    metrics: dict[str, float] = field(default_factory=dict)  # the latest of each
    measured: dict[str, Any] = field(default_factory=dict)  # for the last step's line, such as its rates and norms


def make_callbacks(
    config: Config, targets: Targets, given: Mapping[str, Any], task: Task, datamodule: Any
) -> dict[str, Callback]:
    """Those of the config, and those `given` to `trainkit.run`."""
    made = lightning.made_callbacks(task)
    named = {
        name: made[name] if name in made else targets.create(spec, f"callbacks.{name}")
        for name, spec in config.callbacks.items()
    }
    callbacks = lightning.for_the_loop(named | dict(given), task, datamodule)
    hooks = [each for each in vars(Callback) if each.startswith("on_")]
    for name, callback in callbacks.items():
        own = {each for each in dir(callback) if each.startswith("on_")}
        if not own or own - set(hooks):
            found = f"has {', '.join(sorted(own - set(hooks)))}, which would never be called" if own else "has no hooks"
            raise TrainkitError(f"callbacks.{name} {found}. The hooks of trainkit.Callback are {', '.join(hooks)}.")
    return callbacks


def overriding(callbacks: Mapping[str, Any], hook: str) -> list[str]:
    """The names of the callbacks, or classes of them, that override the hook."""
    idle = None, getattr(Callback, hook)
    return [name for name, each in callbacks.items() if inspect.getattr_static(each, hook, None) not in idle]


class Run:
    def __init__(
        self,
        engine: Engine,
        callbacks: Mapping[str, Callback],
        config: Config,
        folder: Path,
        dense: Callable[[], list[DenseOptimizer]] = list,
    ) -> None:
        """`dense` is called only if a callback asks for an optimizer, which `evaluate` itself has no use for."""
        self.model, self.folder, self.rank = engine.model, folder, engine.world.rank
        self.callbacks, self.at, self.is_stopping = callbacks, Position(), False
        self.records: Records | None = None  # in the first process
        self._engine, self._config, self._dense = engine, config, functools.cache(dense)
        self._logged: dict[str, float] = {}

    def start_at(self, checkpoint: Checkpoint | None) -> None:
        """For commands that do not train: show the checkpoint's step and epoch."""
        if checkpoint:
            self.at = Position(checkpoint.step, checkpoint.state["position"]["epoch"])

    @functools.cached_property
    def config(self) -> DictConfig:
        return OmegaConf.create(dataclasses.asdict(self._config), flags={"readonly": True, "struct": True})

    @property
    def step(self) -> int:
        return self.at.step

    @property
    def epoch(self) -> int:
        return self.at.epoch

    @property
    def batch(self) -> int:
        return self.at.batch

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.optimizers["optimizer"]

    @property
    def optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {each.key.removeprefix("optimizers."): each.optimizer for each in self._dense()}

    def stop(self) -> None:
        self.is_stopping = True

    def log(self, name: str, value: float | Tensor) -> None:
        if name in ("step", "epoch"):
            raise TrainkitError(f"run.log: each line of metrics.jsonl has its own {name}. Choose another name.")
        try:
            self._logged[name] = float(value.detach() if isinstance(value, Tensor) else value)
        except (TypeError, ValueError, RuntimeError):
            raise TrainkitError(f"run.log: {name} is not one number. Log its mean, or each under a name.") from None

    def log_image(self, name: str, image: Tensor) -> None:
        pixels = torch.as_tensor(image).detach().cpu()
        pixels = pixels[None] if pixels.dim() == 2 else pixels
        if pixels.dim() != 3 or len(pixels) not in (1, 3, 4) or not pixels.numel():
            raise TrainkitError(
                f"run.log_image: {name} has shape {list(image.shape)}. "
                "Give [height, width], or [channels, height, width] with 1, 3 or 4 channels."
            )
        if pixels.dtype != torch.uint8:
            pixels = (pixels.float().nan_to_num().clamp(0, 1) * 255).round().to(torch.uint8)
        if self.records:
            self.records.image(self.step, name, pixels.permute(1, 2, 0).numpy())

    @contextlib.contextmanager
    def recording(self, marks: list[int] | None = None) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.rank == 0:
                self.records = stack.enter_context(contextlib.closing(Records(self.folder, marks)))
            yield

    def record(self, values: dict[str, float], gauges: Mapping[str, float] = {}, epoch: int | None = None) -> None:
        if values:
            self._write(values, gauges, epoch)
            self._call("on_log", values)
            self._write(self._take_logged(), {}, epoch)  # without on_log, which might never end

    def _write(self, values: dict[str, float], gauges: Mapping[str, float], epoch: int | None) -> None:
        self.at.metrics |= values
        if self.records and values:
            self.records.write(self.step, self.epoch if epoch is None else epoch, values, gauges)

    def begin(self, stage: Stage, batches_done: int = 0) -> None:
        for callback in self._engine.task.callbacks.values():
            callback.on_stage_start(self, stage, batches_done)

    def end(self, stage: Stage) -> dict[str, float]:
        """Returns the values that the task's callbacks have logged for the stage."""
        callbacks = self._engine.task.callbacks.values()
        return dict(item for callback in callbacks for item in callback.on_stage_end(self, stage).items())

    @contextlib.contextmanager
    def scoring(self) -> Iterator[None]:
        """Around a validation or a test, while the model has the modes of training."""
        self.begin("scoring")
        yield
        self.end("scoring")

    def call(self, hook: str) -> None:
        if self.callbacks:
            self._call(hook)
            self.record(self._take_logged())

    def validating(self) -> dict[str, float]:
        """Call `on_validate`, and return what the first process logged there."""
        if not overriding(self.callbacks, "on_validate"):
            return {}
        with self._engine.callback_context():
            self._call("on_validate")
        return self._engine.world.gather(self._take_logged())[0]

    def _call(self, hook: str, *arguments: Any) -> None:
        for callback in self.callbacks.values():
            if hasattr(callback, hook):
                with self._engine.tables.for_callbacks():
                    getattr(callback, hook)(self, *arguments)
        self._engine.leave_callbacks()

    def _take_logged(self) -> dict[str, float]:
        logged, self._logged = self._logged, {}
        return logged
