"""Manual optimization: the module's training_step runs the backward passes and the updates."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from trainkit.config.schema import Config
from trainkit.engine.engine import WeighedBatch
from trainkit.engine.shares import Shares
from trainkit.engine.state import Phase, TrainingState
from trainkit.engine.step import LossAndNorm
from trainkit.errors import TrainkitError
from trainkit.lightning.optimizers import OptimizerProxy
from trainkit.lightning.step import LightningStep
from trainkit.lightning.task import LightningTask
from trainkit.placement.router import router
from trainkit.tasks.mixing import Mixing
from trainkit.tasks.task import BatchInfo
from trainkit.tasks.watch import LossWatch


class ManualStep(LightningStep):
    def __init__(self, task: LightningTask, state: TrainingState) -> None:
        super().__init__(task, state)
        _refuse_what_needs_our_step(task.config)
        task.manual, self._reducer = self, state.phases[-1].reducer
        self._share, self._number, self._is_in_manual_backward = 1.0, 0, False
        self._watch: LossWatch | None = None  # of the running step, if processes share its batch
        self._rows = self._batch_rows = 0
        trained = (each for each in self._reducer.parameters if each.requires_grad)
        self._guards = [each.register_post_accumulate_grad_hook(self._require_manual_backward) for each in trained]

    def train_phase(self, phase: Phase, batch: WeighedBatch, number: int, measure: bool) -> LossAndNorm:
        """A process without rows goes through the step with another's, which count for nothing."""
        self._share, self._number = sum(share for _, share in batch.parts), number
        self.task.batch_info = BatchInfo(number - 1)
        self.state.keep_in_eval()
        self._rows, self._batch_rows = sum(each.rows for each, _ in batch.parts), batch.rows
        is_watched = self.engine.world.size > 1 and self.task.weighting.is_watched
        rows, tested = batch.own[0].rows, self.engine.tested
        self._watch = LossWatch(self.task.model, rows, tested and Mixing(rows, tested.cleared)) if is_watched else None
        self.task.returned = []
        self.state.buffers.start()
        with self.part(batch.own[0], self._rows), self._watch or contextlib.nullcontext():
            loss = self.engine.forward(self.task, batch.own[0]).loss.item()
        self.state.buffers.look()
        self.state.buffers.check(number)
        self.settle()
        self._reducer.after_update()
        return self._sum_of_shares(loss), None

    def backward(self, loss: Tensor, *arguments: Any, **keywords: Any) -> None:
        """Gradients are summed over the processes at once, since the module may read or clip them next."""
        self.hooks.call_within_step("on_before_backward", loss)
        earlier = {each: each.grad for each in self._reducer.parameters}
        for parameter in earlier:
            parameter.grad = None
        self._is_in_manual_backward = True
        backward = self.task.model.backward if "backward" in self.task.overridden else Tensor.backward
        weighted, own_loss = self._weighted(loss)
        with self.state.hooks.put_off() if self.engine.world.size > 1 else contextlib.nullcontext():
            backward(weighted, *arguments, **keywords)
            self._is_in_manual_backward = False
            with router().paused():
                self.engine.finite.loss(self._reducer.reduce(own_loss), self._number)
        with router().paused():
            for parameter, grad in earlier.items():
                if grad is not None:
                    parameter.grad = grad if parameter.grad is None else grad.add_(parameter.grad)
        self.hooks.state.unstepped.update(self.trainer.optimizers)
        self.hooks.call_within_step("on_after_backward")

    def _weighted(self, loss: Tensor) -> tuple[Tensor, float]:
        """This process's part of the whole batch's loss, as a tensor and as a number."""
        if self._watch is None or loss.numel() != 1:
            return loss if self._share == 1 else loss * self._share, loss.detach().sum().item() * self._share
        terms = self._watch.loss_terms(loss)
        shares = Shares(self.engine.world, self._batch_rows, self._number, self.engine.splits_exactly, None)
        shares.add(terms, self._rows)
        shares.agree()
        return shares.weighted(loss, terms, self._rows), shares.settle()[0]

    def _require_manual_backward(self, _: Tensor) -> None:
        if not self._is_in_manual_backward:
            raise TrainkitError(
                "training_step calls backward itself, so the processes would each train on their own gradients. "
                "Call self.manual_backward(loss) instead."
            )

    def proxy_for(self, optimizer: Any, is_counted: bool) -> OptimizerProxy:
        dense = next(each for each in self.state.dense if each.optimizer is optimizer)

        def update(closure: Any) -> Any:
            if dense.needs_closure:
                loss = optimizer.step(lambda: torch.tensor(self._sum_of_shares(float(closure().detach()))))
            else:
                loss = closure and closure()
                self.hooks.call_within_step("on_before_optimizer_step", optimizer)
                with router().paused():
                    self.engine.finite.gradients(dense.unchecked_gradients(), self._number, wait=False)
                    dense.step()
            dense.advance()
            self.hooks.state.unstepped.discard(optimizer)
            self.trainer.global_step += is_counted
            return loss

        return OptimizerProxy(optimizer, update)

    def _sum_of_shares(self, loss: float) -> float:
        return self.engine.world.sum(loss * self._share)[0]

    def close(self) -> None:
        for guard in self._guards:
            guard.remove()


def _refuse_what_needs_our_step(config: Config) -> None:
    settings = {
        "trainer.micro_batches": (config.trainer.micro_batches > 1, "call manual_backward for each part of the batch"),
        "trainer.clip_norm": (config.trainer.clip_norm, "call self.clip_gradients"),
        "trainer.precision=fp16": (config.trainer.precision == "fp16", "use bf16"),
        "tables.modules": (config.tables.modules, "keep the embedding on the host with placement.<path>=cpu"),
        "optimizers.<name>.step": (any(each.step for each in config.optimizers.values()), "step it in training_step"),
    }
    for key, (is_set, fix) in settings.items():
        if is_set:
            raise TrainkitError(
                f"{key} cannot be used with manual optimization, in which the module makes its own updates. "
                f"Remove it, and {fix}."
            )
