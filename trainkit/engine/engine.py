"""A placed model, and all that happens to a batch. `train_batch` is the step, from top to bottom."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from trainkit.base.devices import CPU
from trainkit.base.world import World
from trainkit.data.source import Batch, MicroBatch
from trainkit.engine.dense import DenseOptimizer
from trainkit.engine.finite import FiniteCheck
from trainkit.engine.means import Means
from trainkit.engine.optimizers import Optimizers
from trainkit.engine.precision import LossScale
from trainkit.base.transfers import Arriving
from trainkit.parallel.ddp import Replication
from trainkit.placement.router import Frame, router
from trainkit.tables.optimizer import RowOptimizer
from trainkit.tasks.task import Moment, Result, Task, joined

T = TypeVar("T")


class Weighed(NamedTuple):
    """This process's part of a batch, after all processes have compared theirs."""

    parts: list[tuple[MicroBatch, float]]  # each with its share of the whole batch's loss
    rows: int  # of the whole batch
    stop: bool  # some process wants to stop
    whole: Any = None  # the fields of the whole batch, if the task asks for them


class Outcome(NamedTuple):
    loss: float  # of the whole batch; it is read in every step, to check it
    scalars: Means  # the task's further values
    norm: Tensor | None = None  # of the gradients, if it was needed or asked for


@dataclass
class Training:
    """What an engine needs to update the weights."""

    parameters: dict[str, nn.Parameter]  # all that are trained, but for tables
    optimizers: Optimizers
    dense: DenseOptimizer
    replication: Replication | None
    clip_norm: float | None
    loss_scale: LossScale | None


class Engine:
    training: Training  # set by `start_training`

    def __init__(
        self, task: Task, tables: RowOptimizer, devices: list[torch.device], precision: torch.dtype | None, world: World
    ) -> None:
        self.model, self.task, self.tables, self.devices, self.world = task.model, task, tables, devices, world
        self._precision, self._finite = precision, FiniteCheck()
        self._is_plain = devices == [CPU] and precision is None and not (tables.tables and world.size > 1)
        self._kept_in_eval: list[nn.Module] = []
        self.was_in_eval = {module for module in self.model.modules() if not module.training}

    def start_training(self, training: Training, kept_in_eval: list[nn.Module]) -> None:
        self.training, self._kept_in_eval = training, kept_in_eval
        self._has_host_gradients = any(each.is_cpu and each.requires_grad for each in self.model.parameters())
        self._loss_buffers = {name: each.clone() for name, each in self._loss_module().named_buffers()}
        self.model.train()
        for module in kept_in_eval:
            module.eval()

    def weigh(self, batch: Batch, stop: bool = False) -> Weighed:
        weighting = self.task.weighting
        weights = [weighting.of(each) for each in batch]
        total, rows, stops = self.world.sum(sum(weights), sum([each.rows for each in batch]), stop)
        parts = [each for each in zip(batch, weighting.shares(weights, total), strict=True) if each[1]]
        return Weighed(parts, int(rows), bool(stops), self._whole(batch))

    def _whole(self, batch: Batch) -> Any:
        if not self.task.needs_whole:
            return None
        return joined([fields for own in self.world.gather([each.fields for each in batch]) for fields in own])

    def train_batch(self, batch: Weighed, step: int, measure: bool = False) -> Outcome:
        if self.training.dense.needs_closure:
            return self._train_by_closure(batch, step)
        loss = self.compute_gradients(batch, step)
        return Outcome(loss, self._scalars, self.update(step, measure))

    def compute_gradients(self, batch: Weighed, step: int) -> float:
        """Leave the whole batch's gradient in every process, and return its loss."""
        tables, replication, loss_scale = self.tables, self.training.replication, self.training.loss_scale
        for module in self._kept_in_eval:
            module.eval()  # in every step, since a callback may have called model.train()
        self.training.optimizers.zero_grad()
        losses, self._scalars = [], Means()
        self.task.moment = Moment(step - 1, batch.whole)
        for index, (micro_batch, share) in enumerate(batch.parts, 1):
            result = self._run(self.task, micro_batch.fields, training=True)
            loss = result.loss
            losses.append((Arriving(loss), share))
            if result.scalars:
                self._scalars.add(
                    result.scalars, share, micro_batch.rows / batch.rows if self.task.weighting.is_sum else share
                )
            if index == len(batch.parts):
                tables.end_forward()
                if replication:
                    replication.expect_last_backward()
            factor = share * loss_scale.value if loss_scale else share
            if loss.requires_grad:
                tables.backward(loss if factor == 1 else loss.float() * factor)
            del loss, result  # and with them the graph, before the next one is built
        if not batch.parts:  # a process without rows still serves the others
            tables.end_forward()
        tables.end_backward()
        total = sum([each.read() * share for each, share in losses])
        if replication:
            total = replication.reduce(total)
        self._finite.loss(total, step)
        return total

    def update(self, step: int, measure: bool = False) -> Tensor | None:
        """Clip, check and apply the gradients. Returns their norm, if it was needed or `measure` asks for it."""
        training, norm, scale = self.training, None, None
        if training.clip_norm or training.loss_scale or measure:
            norm, scale = self._norm_and_scale()
            if training.loss_scale and training.loss_scale.skips(norm):
                return norm
        if unchecked := training.optimizers.unchecked_gradients():
            self._finite.gradients(unchecked, step, wait=measure or bool(training.loss_scale or training.replication))
        training.optimizers.step(scale)
        if training.replication:
            training.replication.share_buffers()
        return norm

    def _norm_and_scale(self) -> tuple[Tensor, Tensor | None]:
        """The norm over all devices, tables and processes, and the factor that undoes the loss scale and clips."""
        norm, clip_norm, loss_scale = self.training.optimizers.norm(), self.training.clip_norm, self.training.loss_scale
        if (clip_norm or loss_scale) and self._has_host_gradients:
            norm = norm.cpu()  # once, rather than for each of its users
        unscale = 1 / loss_scale.value if loss_scale else 1.0
        if clip_norm:
            return norm * unscale, (clip_norm / (norm * unscale + 1e-6)).clamp(max=1) * unscale
        return norm * unscale, torch.tensor(unscale) if loss_scale else None

    def _train_by_closure(self, batch: Weighed, step: int) -> Outcome:
        """For optimizers, such as L-BFGS, that compute the loss several times in a step."""
        training, losses = self.training, []

        def closure() -> Tensor:
            with torch.enable_grad():
                losses.append(self.compute_gradients(batch, step))
            self._finite.gradients(training.optimizers.unchecked_gradients(), step, wait=True)
            return torch.tensor(losses[-1])

        training.dense.optimizer.step(closure)
        training.optimizers.advance()
        if training.replication:
            training.replication.share_buffers()
        return Outcome(losses[0], self._scalars)

    @contextlib.contextmanager
    def evaluating(self, step: int) -> Iterator[None]:
        """`eval_batch` and `predict_batch` run inside this."""
        self.settle()
        self.task.moment = Moment(step)
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.tables.forget_whole()
            self.model.train(modes[0][1])  # some models do more here than set the flags
            for module, training in modes:
                module.training = training

    def eval_batch(self, batch: Batch) -> Iterator[tuple[MicroBatch, Result, float]]:
        """Each micro-batch's result, and its weight. Every process must take them all."""
        self.task.moment = Moment(self.task.moment.step, self._whole(batch))
        for micro_batch in batch:
            weight = self.task.weighting.of(micro_batch)
            yield micro_batch, self._run(self.task, micro_batch.fields, training=False), weight
        self.tables.end_forward()

    def predict_batch(self, batch: Batch) -> list[Any]:
        self.task.moment = Moment(self.task.moment.step, self._whole(batch))
        outputs = [self._run(self.task.predict, each.fields, training=False) for each in batch]
        self.tables.end_forward()
        return outputs

    def _run(self, function: Callable[[Any], T], fields: Any, training: bool) -> T:
        """The loss and `task.step` are routed like a module above the whole model."""
        if self._is_plain:
            return function(fields)
        with contextlib.ExitStack() as stack:
            for kind in {device.type for device in self.devices} if self._precision else ():
                stack.enter_context(torch.autocast(kind, self._precision))
            stack.enter_context(self.tables.forward_pass(training))
            if self.devices != [CPU]:
                stack.enter_context(router().running(Frame.across(CPU, tuple(self.devices))))
            return function(fields)

    def read(self, scalars: Means, prefix: str) -> dict[str, float]:
        return {f"{prefix}/{name}": value for name, value in scalars.read(self.world).items()}

    def rates(self) -> dict[str, float]:
        return self.training.optimizers.rates()

    def after_validation(self, monitored: float) -> None:
        if self.training.dense.schedule.on_plateau:
            self.training.dense.schedule.scheduler.step(monitored)

    def skipped_last_step(self) -> bool:
        return self.training.loss_scale is not None and not self.training.loss_scale.good_steps

    def settle(self) -> None:
        """Finish what the steps so far have left open, so that the weights can be read or saved."""
        self._finite.settle()
        self.tables.flush()

    def state_dict(self) -> dict[str, Any]:
        """All but the model's weights and the tables' rows."""
        loss, loss_scale = self._loss_module(), self.training.loss_scale
        first = self._loss_buffers
        # Buffers that never change come from the config, which may be edited between runs.
        buffers = {
            name: each for name, each in loss.named_buffers() if name not in first or not each.equal(first[name])
        }
        return self.training.optimizers.state_dict() | {
            "loss_scale": loss_scale and dataclasses.asdict(loss_scale),
            "loss": dict(loss.named_parameters()) | buffers,
        }

    def load_state_dict(self, saved: dict[str, Any], decode: Callable[[Any], Any]) -> None:
        self.training.optimizers.load_state_dict(saved, decode)
        if self.training.loss_scale and saved["loss_scale"]:
            self.training.loss_scale = LossScale(**saved["loss_scale"])
        self._loss_module().load_state_dict(decode(saved["loss"]), strict=False)

    def _loss_module(self) -> nn.Module:
        return self.task.loss if isinstance(self.task.loss, nn.Module) else nn.Module()
