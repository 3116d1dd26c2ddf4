"""A placed model, and all that happens to a batch. `train_batch` is the step, from top to bottom."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from trainkit.base.devices import CPU
from trainkit.base.transfers import PendingScalar
from trainkit.base.world import World
from trainkit.callback import Run
from trainkit.data.sources.source import Batch, MicroBatch
from trainkit.engine.dense import DenseOptimizer
from trainkit.engine.ema import EMA
from trainkit.engine.finite import FiniteCheck
from trainkit.engine.means import Means
from trainkit.engine.optimizers import Optimizers
from trainkit.engine.precision import LossScale
from trainkit.parallel.ddp import GradReducer
from trainkit.placement.router import Frame, router
from trainkit.tables.optimizer import RowOptimizer
from trainkit.tasks.task import Moment, Result, Task, joined

T = TypeVar("T")
Stage = Literal["fit", "epoch", "val", "test", "predict"]


class Weighed(NamedTuple):
    """This process's part of a batch, after all processes have compared theirs."""

    own: Batch
    parts: list[tuple[MicroBatch, float]]  # those that count, each with its share of the whole batch's loss
    rows: int  # of the whole batch
    stop: bool  # some process wants to stop
    whole: Any = None  # the fields of the whole batch, if the task asks for them


class Outcome(NamedTuple):
    loss: float  # of the whole batch; it is read in every step, to check it
    norms: dict[str, Tensor]  # of the gradients, by the name to log, if they were needed or asked for


@dataclass
class Phase:
    """A forward pass, a backward pass and an update. A step has the task's, after one for each `optimizers.*.step`."""

    task: Task
    optimizers: Optimizers
    reducer: GradReducer | None
    prefix: str = ""  # of its logged values


@dataclass
class Training:
    """What an engine needs to update the weights."""

    parameters: dict[str, nn.Parameter]  # all that are trained, but for tables
    dense: list[DenseOptimizer]  # the first is that of the key `optimizer`
    phases: list[Phase]
    clip_norm: float | None
    loss_scale: LossScale | None
    average: EMA | None

    def __post_init__(self) -> None:
        self.optimizers = Optimizers(
            {key: each for phase in self.phases for key, each in phase.optimizers.named.items()}
        )


class Engine:
    training: Training  # set by `start_training`

    def __init__(
        self, task: Task, tables: RowOptimizer, devices: list[torch.device], precision: torch.dtype | None, world: World
    ) -> None:
        self.model, self.task, self.tables, self.devices, self.world = task.model, task, tables, devices, world
        self._precision, self.finite = precision, FiniteCheck()
        self._is_plain = devices == [CPU] and precision is None and not (tables.tables and world.size > 1)
        self._kept_in_eval: list[nn.Module] = []
        self._scalars = Means()  # the further values of the last step
        self.was_in_eval = {module for module in self.model.modules() if not module.training}

    def start_training(self, training: Training, kept_in_eval: list[nn.Module]) -> None:
        self.training, self._kept_in_eval = training, kept_in_eval
        self._has_host_gradients = any(each.is_cpu and each.requires_grad for each in self.model.parameters())
        self._loss_buffers = {name: each.clone() for name, each in self._loss_module().named_buffers()}
        self.model.train()
        self.keep_in_eval()

    def keep_in_eval(self) -> None:
        """Put the modules of `trainer.eval` in eval mode. Each step does, as a callback may call `model.train()`."""
        for module in self._kept_in_eval:
            module.eval()

    def weigh(self, batch: Batch, stop: bool = False, task: Task | None = None) -> Weighed:
        task = task or self.task
        weights = [task.weighting.of(each) for each in batch]
        total, rows, stops = self.world.sum(sum(weights), sum([each.rows for each in batch]), stop)
        parts = [each for each in zip(batch, task.weighting.shares(weights, total), strict=True) if each[1]]
        return Weighed(batch, parts, int(rows), bool(stops), self._whole(batch, task))

    def _whole(self, batch: Batch, task: Task) -> Any:
        if not task.needs_whole:
            return None
        return joined([fields for own in self.world.gather([each.fields for each in batch]) for fields in own])

    def train_batch(self, batch: Weighed, step: int, measure: bool = False) -> Outcome:
        """Take one training step. `measure` asks for the norm of the gradients."""
        self._scalars, norms = Means(), {}
        for phase in self.training.phases:
            weighed = batch if phase.task is self.task else self.weigh(batch.own, task=phase.task)
            loss, norm = self._take_phase(phase, weighed, step, measure)
            if norm is not None:
                norms[f"train/{phase.prefix}grad_norm"] = norm
            if phase.prefix:
                self._scalars.add({f"{phase.prefix}loss": loss}, 1, 1)
        if self.training.average:
            self.training.average.update()
        return Outcome(loss, norms)

    def _take_phase(self, phase: Phase, batch: Weighed, step: int, measure: bool) -> tuple[float, Tensor | None]:
        if self.training.dense[0].needs_closure:
            return self._train_by_closure(phase, batch, step), None
        loss = self.compute_gradients(phase, batch, step)
        return loss, self.update(phase, step, measure)

    def compute_gradients(self, phase: Phase, batch: Weighed, step: int) -> float:
        """Leave the whole batch's gradient in every process, and return its loss."""
        task, tables, reducer, loss_scale = phase.task, self.tables, phase.reducer, self.training.loss_scale
        self.keep_in_eval()
        phase.optimizers.zero_grad()
        losses = []
        task.moment = Moment(step - 1, batch.whole)
        for index, (micro_batch, share) in enumerate(batch.parts, 1):
            result = self._forward(task, micro_batch, training=True)
            loss = result.loss
            losses.append((PendingScalar(loss), share))
            if result.scalars:
                named = {phase.prefix + name: each for name, each in result.scalars.items()}
                self._scalars.add(named, share, micro_batch.rows / batch.rows if task.weighting.is_sum else share)
            if index == len(batch.parts):
                tables.end_forward()
                if reducer:
                    reducer.expect_last_backward()
            factor = share * loss_scale.value if loss_scale else share
            if loss.requires_grad:
                tables.backward(loss if factor == 1 else loss.float() * factor)
            del loss, result  # and with them the graph, before the next one is built
        if not batch.parts:  # a process without rows still serves the others
            tables.end_forward()
        tables.end_backward()
        total = sum([each.read() * share for each, share in losses])
        if reducer:
            total = reducer.reduce(total)
        self.finite.loss(total, step)
        return total

    def update(self, phase: Phase, step: int, measure: bool = False) -> Tensor | None:
        """Clip, check and apply the gradients. Returns their norm, if it was needed or `measure` asks for it."""
        loss_scale, norm, scale = self.training.loss_scale, None, None
        if self.training.clip_norm or loss_scale or measure:
            norm, scale = self._norm_and_scale(phase.optimizers.norm())
            if loss_scale and loss_scale.skips(norm):
                return norm
        if unchecked := phase.optimizers.unchecked_gradients():
            self.finite.gradients(unchecked, step, wait=measure or bool(loss_scale or phase.reducer))
        phase.optimizers.step(scale)
        if phase.reducer:
            phase.reducer.share_buffers()
        return norm

    def _norm_and_scale(self, norm: Tensor) -> tuple[Tensor, Tensor | None]:
        """The norm without the loss scale, and the factor that undoes that scale and clips."""
        clip_norm, loss_scale = self.training.clip_norm, self.training.loss_scale
        if (clip_norm or loss_scale) and self._has_host_gradients:
            norm = norm.cpu()  # once, rather than for each of its users
        unscale = 1 / loss_scale.value if loss_scale else 1.0
        if clip_norm:
            return norm * unscale, (clip_norm / (norm * unscale + 1e-6)).clamp(max=1) * unscale
        return norm * unscale, torch.tensor(unscale) if loss_scale else None

    def _train_by_closure(self, phase: Phase, batch: Weighed, step: int) -> float:
        """The step for optimizers, such as L-BFGS, that compute the loss several times."""
        losses = []

        def closure() -> Tensor:
            self._scalars = Means()
            with torch.enable_grad():
                losses.append(self.compute_gradients(phase, batch, step))
            self.finite.gradients(phase.optimizers.unchecked_gradients(), step, wait=True)
            return torch.tensor(losses[-1])

        self.training.dense[0].optimizer.step(closure)
        phase.optimizers.advance()
        if phase.reducer:
            phase.reducer.share_buffers()
        return losses[0]

    @contextlib.contextmanager
    def evaluating(self, step: int) -> Iterator[None]:
        """`eval_batch` and `predict_batch` run inside this, where the model has its averaged weights, if any."""
        self.settle()
        self.task.moment = Moment(step)
        modes = [(module, module.training) for module in self.model.modules()]
        average = self.training.average if hasattr(self, "training") else None
        self.model.eval()
        try:
            with average.in_use() if average else contextlib.nullcontext(), torch.no_grad():
                yield
        finally:
            self.tables.forget_whole()
            self.model.train(modes[0][1])  # some models do more here than set the flags
            for module, training in modes:
                module.training = training

    def eval_batch(self, batch: Batch) -> Iterator[tuple[MicroBatch, Result, float]]:
        """Each micro-batch's result, and its weight. Every process must take them all."""
        self.task.moment = Moment(self.task.moment.step, self._whole(batch, self.task))
        for micro_batch in batch:
            weight = self.task.weighting.of(micro_batch)
            yield micro_batch, self._forward(self.task, micro_batch, training=False), weight
        self._end_eval_batch()

    def predict_batch(self, batch: Batch) -> list[Any]:
        self.task.moment = Moment(self.task.moment.step, self._whole(batch, self.task))
        outputs = [self._forward(self.task.predict, each, training=False) for each in batch]
        self._end_eval_batch()
        return outputs

    def _end_eval_batch(self) -> None:
        self.tables.end_forward()
        self.tables.zero_grad()  # of a step that takes derivatives

    def _forward(self, function: Callable[[Any], T], micro_batch: MicroBatch, training: bool) -> T:
        if self._is_plain:
            return function(micro_batch.fields)
        with contextlib.ExitStack() as stack:
            for kind in {device.type for device in self.devices} if self._precision else ():
                stack.enter_context(torch.autocast(kind, self._precision))
            stack.enter_context(self.tables.forward_pass(training))
            stack.enter_context(self.routed())
            return function(micro_batch.fields)

    def routed(self) -> contextlib.AbstractContextManager[None]:
        """Route the code inside, such as the loss or `task.step`, like a module above the whole model."""
        if self.devices == [CPU]:
            return contextlib.nullcontext()
        return router().running(Frame.across(CPU, tuple(self.devices)))

    @contextlib.contextmanager
    def callback_context(self) -> Iterator[None]:
        """Between batches, code inside may use the model as if it were on one device. Every process must enter."""
        with self.tables.for_callbacks(), self.tables.forward_pass(training=False), self.routed():
            yield
        self.tables.end_forward()
        self.tables.forget_whole()

    def follow(self, run: Run) -> None:
        """Join a run. Only a LightningModule's engine uses this, `begin` and `end`; every process calls all three."""

    def begin(self, stage: Stage, batches_done: int = 0) -> None:
        pass

    def end(self, stage: Stage) -> dict[str, float]:
        """Returns the values that the model has logged for the stage."""
        return {}

    def step_values(self) -> dict[str, float]:
        """The values that the last step logged, besides its loss. Every process calls this."""
        return {f"train/{name}": value for name, value in self._scalars.read(self.world).items()}

    def rates(self) -> dict[str, float]:
        return self.training.optimizers.rates()

    def plateau_schedulers(self) -> list[Any]:
        return [each.schedule.scheduler for each in self.training.dense if each.schedule.on_plateau]

    def skipped_last_step(self) -> bool:
        return self.training.loss_scale is not None and not self.training.loss_scale.good_steps

    def settle(self) -> None:
        """Finish what the steps so far have left open, so that the weights can be read or saved."""
        self.finite.settle()
        self.tables.flush()

    def state_dict(self) -> dict[str, Any]:
        """The training state, without the model's weights and the tables' rows."""
        loss, loss_scale = self._loss_module(), self.training.loss_scale
        first = self._loss_buffers
        # Buffers that never change come from the config, which may be edited between runs.
        buffers = {
            name: each for name, each in loss.named_buffers() if name not in first or not each.equal(first[name])
        }
        state = self.training.optimizers.state_dict() | {
            "loss_scale": loss_scale and dataclasses.asdict(loss_scale),
            "loss": dict(loss.named_parameters()) | buffers,
        }
        return state | ({"average": self.training.average.state_dict()} if self.training.average else {})

    def load_state_dict(self, saved: dict[str, Any], decode: Callable[[Any], Any]) -> None:
        self.training.optimizers.load_state_dict(saved, decode)
        if self.training.loss_scale and saved["loss_scale"]:
            self.training.loss_scale = LossScale(**saved["loss_scale"])
        self._loss_module().load_state_dict(decode(saved["loss"]), strict=False)
        if self.training.average:
            self.training.average.load_state_dict(saved.get("average", {}), decode)

    def _loss_module(self) -> nn.Module:
        return self.task.loss if isinstance(self.task.loss, nn.Module) else nn.Module()
