"""What training has besides the model: optimizers, reducers, the loss scale and the averaged weights."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from trainkit.engine.accumulator import Accumulator
from trainkit.engine.buffers import BufferWatch
from trainkit.engine.dense import DenseOptimizer
from trainkit.engine.ema import EMA
from trainkit.engine.engine import Engine
from trainkit.engine.gradient_hooks import GradientHooks
from trainkit.engine.groups import Groups, Parameters
from trainkit.engine.modes import EvalModes
from trainkit.engine.optimizers import Optimizers
from trainkit.engine.passes import PassOrder, in_turn
from trainkit.engine.precision import LossScale
from trainkit.engine.tracker import ParameterTracker
from trainkit.errors import TrainkitError
from trainkit.parallel.reducer import GradReducer
from trainkit.tasks.task import Task

Decode = Callable[..., Any]  # reads the tensors of a saved value, so that they pass through the host one at a time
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
    dense: list[DenseOptimizer]  # the first is that of the key `optimizer`
    phases: list[Phase]
    modes: EvalModes
    tracker: ParameterTracker
    configured_groups: Callable[[Parameters], dict[str, Groups]] | None  # None if the model makes its own optimizers
    clip_norm: float | None
    loss_scale: LossScale | None
    ema: EMA | None
    holds_frozen: bool = True  # frozen modules keep their statistics and modes, unlike in runs of early releases

    def __post_init__(self) -> None:
        self.optimizers = Optimizers(
            {key: each for phase in self.phases for key, each in phase.optimizers.named.items()}
        )
        self._loss = self.engine.task.loss if isinstance(self.engine.task.loss, nn.Module) else nn.Module()
        self._first_loss_buffers = {name: each.clone() for name, each in self._loss.named_buffers()}
        self._resumed: tuple[dict[str, Any], Decode] | None = None  # until `finish_resuming`
        for parameter in (each for each in self.tracker.parameters.values() if not each.requires_grad):
            parameter.grad = None  # of an earlier run
        self._use_parameters()

    @property
    def _names(self) -> dict[Any, str]:
        rows = {table.weight for table in self.engine.tables.tables}
        return {each: name for name, each in self.tracker.parameters.items() if each not in rows}

    def _use_parameters(self) -> None:
        optimized = {each for dense in self.dense for each in dense.parameters.values()}
        # All that are trained, but for tables.
        self.parameters: dict[str, Any] = {
            name: each for each, name in self._names.items() if each.requires_grad or each in optimized
        }
        for phase in self.phases:
            own = [each for each in self.dense if each.key in phase.optimizers.named]
            phase.reducer.set_parameters(list(dict.fromkeys(p for each in own for p in each.parameters.values())))
        self.buffers = BufferWatch(self.engine)
        self.hooks = GradientHooks(self.engine, list(self.parameters.values()))
        if self.ema:
            self.ema.set_parameters(self.parameters.values())

    def follow_parameters(self) -> None:
        """Take in the parameters that have been unfrozen or added. Every process calls this between steps."""
        if self._resumed:
            self.finish_resuming()
        if self.tracker.has_changed():
            self._follow_groups()
            self._assign_the_rest()

    def _follow_groups(self) -> None:
        if self.engine.sharded:
            self.engine.sharded.require_same_places()
        new, unfrozen = self.tracker.take_changes()
        names, is_exchanged = self._names, self.engine.world.size > 1
        for name, each in unfrozen.items() if self.configured_groups or is_exchanged else ():
            if each.grad is not None and each in names and name not in self.parameters:
                raise TrainkitError(
                    f"{name} was unfrozen in the middle of a step, which is too late for that step's update. Unfreeze "
                    "it between steps, in a callback's on_step or a module's on_train_batch_start."
                )
        self.phases[-1].reducer.make_equal(new)
        if self.engine.shared_statistics:
            self.engine.shared_statistics.cover_new_modules()
        for dense in self.dense:
            dense.follow_groups(names)

    def _assign_the_rest(self) -> None:
        """The config's optimizers take every trainable parameter. A model's own take only what they are given."""
        taken = {each for dense in self.dense for each in dense.parameters.values()}
        rest = {name: each for each, name in self._names.items() if each.requires_grad and each not in taken}
        if rest and self.configured_groups:
            for dense, groups in zip(self.dense, self.configured_groups(rest).values(), strict=True):
                for name in (name for name in groups if groups[name]["params"]):
                    dense.add(name, dense.caught_up(groups[name]))
                dense.follow_groups(self._names)
        self.tracker.take_changes()
        self.modes.follow_freezing()
        self._use_parameters()

    def finish_resuming(self) -> None:
        """After the callbacks have started: freeze, unfreeze and add parameters as the saved run had."""
        if not self._resumed:
            return
        (saved, decode), self._resumed = self._resumed, None
        self._follow_groups()
        if "parameters" in saved:
            self.tracker.load_state_dict(decode(saved["parameters"]))
        for dense in (each for each in self.dense if "added" in saved.get(each.key, ())):
            dense.load_added(saved[dense.key], decode, self._names)
        averaged = self.ema and {id(each) for each in self.parameters.values()}
        self._assign_the_rest()
        if self.ema and averaged != {id(each) for each in self.parameters.values()}:
            self.ema.load_state_dict(saved.get("average", {}), decode)

    def keep_in_eval(self) -> None:
        """Each step calls this, as a callback may call `model.train()`."""
        self.modes.apply()

    def require_same_rates(self, step: int) -> None:
        """Each process updates its own copy of the weights. Every process calls this."""
        world = self.engine.world
        first, *others = world.gather(self.optimizers.rates()) if world.size > 1 else [{}]
        for name in (name for each in others for name in first if not math.isclose(first[name], each[name])):
            raise TrainkitError(
                f"At step {step} the processes differ in {name}, so their weights are no longer the same. Change the "
                "rate in every process, and by values of the whole batch: the loss in a step is only that of a share."
            )

    def plateau_schedulers(self) -> list[Any]:
        return [each.schedule.scheduler for each in self.dense if each.schedule.on_plateau]

    def skipped_last_step(self) -> bool:
        return self.loss_scale is not None and not self.loss_scale.good_steps

    def state_dict(self) -> dict[str, Any]:
        """All but the model's weights and the tables' rows. Every process calls this."""
        self.follow_parameters()
        first = self._first_loss_buffers
        # Buffers that never change come from the config, which may be edited between runs.
        buffers = {
            name: each for name, each in self._loss.named_buffers() if name not in first or not each.equal(first[name])
        }
        state = self.optimizer_state() | {
            "loss_scale": self.loss_scale and dataclasses.asdict(self.loss_scale),
            "loss": dict(self._loss.named_parameters()) | buffers,
            "parameters": self.tracker.state_dict(),
            "holds_frozen": self.holds_frozen,
        }
        return state | {name: each.state_dict() for name, each in self.engine.task.callbacks.items()}

    def optimizer_state(self) -> dict[str, Any]:
        """The part of `state_dict` that holds a tensor or more for each trained weight."""
        return self.optimizers.state_dict() | ({"average": self.ema.state_dict()} if self.ema else {})

    def load_state_dict(self, saved: dict[str, Any], decode: Decode) -> None:
        self.optimizers.load_state_dict(saved, decode)
        self._resumed = saved, decode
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
