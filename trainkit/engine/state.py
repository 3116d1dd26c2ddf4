"""What training has besides the model: optimizers, reducers, the loss scale and the averaged weights."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from trainkit.engine.accumulator import Accumulator
from trainkit.engine.dense import DenseOptimizer
from trainkit.engine.ema import EMA
from trainkit.engine.engine import Engine
from trainkit.engine.optimizers import Optimizers
from trainkit.engine.passes import PassOrder, in_turn
from trainkit.engine.precision import LossScale
from trainkit.parallel.reducer import GradReducer
from trainkit.tasks.task import Task

Decode = Callable[[Any], Any]  # reads the tensors of a saved value, so that they pass through the host one at a time
_LEARNT = "state", "own", "attributes", "inner"  # in a dense optimizer's state dict; the rest is settings and schedule


@dataclass
class Phase:
    """One loss and the optimizers that it trains. A step has the task's, after one for each `optimizers.*.step`."""

    task: Task
    optimizers: Optimizers
    reducer: GradReducer
    prefix: str = ""  # of its logged values
    pass_order: PassOrder = in_turn
    logged: Accumulator = field(default_factory=Accumulator)  # in the last step


@dataclass
class TrainingState:
    engine: Engine
    parameters: dict[str, nn.Parameter]  # all that are trained, but for tables
    dense: list[DenseOptimizer]  # the first is that of the key `optimizer`
    phases: list[Phase]
    kept_in_eval: list[nn.Module]
    clip_norm: float | None
    loss_scale: LossScale | None
    ema: EMA | None

    def __post_init__(self) -> None:
        self.optimizers = Optimizers(
            {key: each for phase in self.phases for key, each in phase.optimizers.named.items()}
        )
        self._loss = self.engine.task.loss if isinstance(self.engine.task.loss, nn.Module) else nn.Module()
        self._first_loss_buffers = {name: each.clone() for name, each in self._loss.named_buffers()}

    def keep_in_eval(self) -> None:
        """Put the modules of `trainer.eval` in eval mode. Each step does, as a callback may call `model.train()`."""
        for module in self.kept_in_eval:
            module.eval()

    def plateau_schedulers(self) -> list[Any]:
        return [each.schedule.scheduler for each in self.dense if each.schedule.on_plateau]

    def skipped_last_step(self) -> bool:
        return self.loss_scale is not None and not self.loss_scale.good_steps

    def state_dict(self) -> dict[str, Any]:
        """All but the model's weights and the tables' rows. Every process calls this."""
        first = self._first_loss_buffers
        # Buffers that never change come from the config, which may be edited between runs.
        buffers = {
            name: each for name, each in self._loss.named_buffers() if name not in first or not each.equal(first[name])
        }
        state = self.optimizers.state_dict() | {
            "loss_scale": self.loss_scale and dataclasses.asdict(self.loss_scale),
            "loss": dict(self._loss.named_parameters()) | buffers,
        }
        if self.ema:
            state["average"] = self.ema.state_dict()
        return state | {name: each.state_dict() for name, each in self.engine.task.callbacks.items()}

    def load_state_dict(self, saved: dict[str, Any], decode: Decode) -> None:
        self.optimizers.load_state_dict(saved, decode)
        if self.loss_scale and saved["loss_scale"]:
            self.loss_scale = LossScale(**saved["loss_scale"])
        self._loss.load_state_dict(decode(saved["loss"]), strict=False)
        if self.ema:
            self.ema.load_state_dict(saved.get("average", {}), decode)
        for name, callback in self.engine.task.callbacks.items():
            if name in saved:
                callback.load_state_dict(decode(saved[name]))

    def inherit(self, saved: dict[str, Any], decode: Decode) -> None:
        """For `checkpoint.extend`: take what the optimizers and the loss have learnt. Schedules start afresh."""
        state = {key: saved[key] for key in ("loss_scale", "loss")}
        for dense in (each for each in self.dense if each.key in saved):
            state[dense.key] = dense.state_dict() | {
                key: each for key, each in saved[dense.key].items() if key in _LEARNT
            }
        self.load_state_dict(state, decode)

    def conditions(self, with_schedules: bool = True) -> dict[str, Any]:
        """What must not change for a saved state to mean the same, by config key. `inherit` takes no schedules."""
        return {
            "tables.optimizer": {table.name: table.rule for table in self.engine.tables.tables},
            **{key: kind for each in self.dense for key, kind in each.kinds(with_schedules).items()},
            "optimizers": [each.key for each in self.dense[1:]],
        }
