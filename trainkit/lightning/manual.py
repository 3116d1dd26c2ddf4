"""Manual optimization: the module's training_step runs the backward passes and the updates."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainkit.data.sources.source import MicroBatch
from trainkit.engine.engine import Engine, Weighed
from trainkit.errors import TrainkitError
from trainkit.lightning.optimizers import Lent
from trainkit.lightning.state import metrics_rewound
from trainkit.lightning.task import LightningTask
from trainkit.placement.router import router
from trainkit.tasks.task import Result


class Manual(contextlib.ExitStack):
    def __init__(self, engine: Engine, task: LightningTask, hook: Callable[..., None]) -> None:
        super().__init__()
        _refuse_what_needs_our_step(task)
        self._engine, self._task, self._hook = engine, task, hook
        self._reducer = engine.training.phases[-1].reducer
        self._share, self._step, self._is_ours = 1.0, 0, False
        for parameter in self._reducer.parameters if self._reducer else ():
            if parameter.requires_grad:
                self.callback(parameter.register_post_accumulate_grad_hook(self._require_ours).remove)

    def take(self, batch: Weighed, step: int, forward: Callable[[MicroBatch], Result]) -> float:
        """A process without rows goes through the step with another's, which count for nothing."""
        self._share, self._step = sum(share for _, share in batch.parts), step
        self._engine.keep_in_eval()
        with contextlib.nullcontext() if batch.parts else metrics_rewound(self._task.model):
            loss = forward(batch.own[0]).loss.item()
        if self._reducer:
            self._reducer.share_buffers()
        return self._engine.world.sum(loss * self._share)[0]

    def backward(self, loss: Tensor, *arguments: Any, **keywords: Any) -> None:
        """Gradients are summed over the processes at once, since the module may read or clip them next."""
        self._hook("on_before_backward", loss)
        earlier = {each: each.grad for each in self._reducer.parameters} if self._reducer else {}
        for parameter in earlier:
            parameter.grad = None
        self._is_ours = True
        (loss if self._share == 1 else loss * self._share).backward(*arguments, **keywords)
        self._is_ours = False
        with router().paused():
            value = loss.detach().sum().item() * self._share
            self._engine.finite.loss(self._reducer.reduce(value) if self._reducer else value, self._step)
            for parameter, grad in earlier.items():
                if grad is not None:
                    parameter.grad = grad if parameter.grad is None else grad.add_(parameter.grad)
        self._hook("on_after_backward")

    def _require_ours(self, _: Tensor) -> None:
        if not self._is_ours:
            raise TrainkitError(
                "training_step calls backward itself, so the processes would each train on their own gradients. "
                "Call self.manual_backward(loss) instead."
            )

    def lend(self, optimizer: Any) -> Lent:
        dense = next(each for each in self._engine.training.dense if each.optimizer is optimizer)

        def update(closure: Callable[[], Any] | None) -> Any:
            if dense.needs_closure:
                loss = optimizer.step(lambda: self._of_all(closure and closure()))
            else:
                loss = closure and closure()
                self._hook("on_before_optimizer_step", optimizer)
                with router().paused():
                    self._engine.finite.gradients(dense.unchecked_gradients(), self._step, wait=False)
                    dense.step()
            dense.advance()
            self._task.trainer.global_step += 1
            return loss

        return Lent(optimizer, update)

    def _of_all(self, loss: Any) -> Tensor:
        return torch.tensor(self._engine.world.sum(float(loss.detach()) * self._share)[0])


def _refuse_what_needs_our_step(task: LightningTask) -> None:
    config = task.config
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
