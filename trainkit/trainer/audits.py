"""Watching the first steps of a run for mistakes that raise no error."""

import logging

import torch
from torch import Tensor

from trainkit.base import coarse
from trainkit.base.nested import nbytes, sample
from trainkit.config.paths import label
from trainkit.engine.modes import frozen_modules
from trainkit.engine.state import TrainingState
from trainkit.errors import listing

log = logging.getLogger(__name__)
_STEPS = 10
_STATISTICS = 1 << 20  # bytes; a larger buffer is a constant


class Audit:
    def __init__(self, state: TrainingState) -> None:
        self._state, self.steps = state, 0
        engine, parameters = state.engine, dict(state.parameters)
        self._unused = {} if engine.task.is_manual else parameters  # such a step may clear its gradients
        self._half_precision = {name: each for name, each in parameters.items() if each.dtype in coarse.HALVES}
        self._before: dict[str, Tensor] = {}
        self._statistics = {
            (path, name): (module, buffer.clone())
            for path, module in frozen_modules(engine.model).items()
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.layout == torch.strided and nbytes(buffer) < _STATISTICS
        }

    def is_due(self) -> bool:
        """Whether the next step needs `before_step` and `after_step`."""
        return self.steps < _STEPS or bool(self._half_precision and coarse.is_due(self.steps + 1))

    def before_step(self) -> None:
        self._before = {name: _sample(each) for name, each in self._half_precision.items()}

    def after_step(self) -> None:
        self._unused = {name: each for name, each in self._unused.items() if each.grad is None}
        self._check_updates()
        if self.steps in (0, _STEPS - 1):
            self._check_frozen_modules()
        if self.steps == _STEPS - 1:
            self._report_unused(_STEPS)

    def count_step(self) -> None:
        self.steps += 1

    def finish(self) -> None:
        if 0 < self.steps < _STEPS:
            self._report_unused(self.steps)

    def _report_unused(self, steps: int) -> None:
        idle = [
            table.name for table in self._state.engine.tables.tables if table.weight.requires_grad and not table.steps
        ]
        if names := [*(name for name, each in self._unused.items() if each.requires_grad), *idle]:
            log.warning(
                f"These trainable parameters have had no gradient in {steps} steps: {listing(names)}. "
                "If that is meant, name their modules in trainer.freeze; if not, look for a detach or an unused branch."
            )

    def _check_updates(self) -> None:
        stepped = {
            name: each
            for name, each in self._half_precision.items()
            if each.grad is not None and not each.grad.is_sparse
        }
        rates = self._state.optimizers.rates().values()
        if not stepped or not any(rates) or self._state.skipped_last_step():
            return
        before = torch.cat([self._before[name] for name in stepped])
        after, grads = (
            torch.cat([_sample(part(each)) for each in stepped.values()]) for part in (Tensor.detach, _grad)
        )
        name, first = next(iter(stepped.items()))
        if coarse.warn(f"The model, from {name} on,", first.dtype, coarse.lost_share(before, after, grads)):
            self._half_precision = {}

    def _check_frozen_modules(self) -> None:
        drifting = [
            path
            for (path, name), (module, before) in self._statistics.items()
            if isinstance(now := getattr(module, name), Tensor) and not torch.equal(now, before)
        ]
        if paths := list(dict.fromkeys(drifting)):
            log.warning(
                f"{listing(map(label, paths), 4)}: frozen, but in training mode, so the running statistics there "
                "change. To keep them, name the frozen part in trainer.freeze or trainer.eval."
            )
            self._statistics = {}


def _grad(parameter: Tensor) -> Tensor:
    assert parameter.grad is not None
    return parameter.grad


def _sample(tensor: Tensor) -> Tensor:
    return sample(tensor).to("cpu", torch.float32, copy=True)
