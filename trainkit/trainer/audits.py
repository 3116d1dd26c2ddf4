"""Watching the first steps of a run for mistakes that raise no error."""

import logging

import torch
from torch import Tensor, nn

from trainkit.base import coarse
from trainkit.base.nested import nbytes
from trainkit.config.paths import label, lineage
from trainkit.engine.state import TrainingState
from trainkit.errors import TrainkitError, listing

log = logging.getLogger(__name__)
_STEPS = 10
_SAMPLE = 4096  # numbers of each parameter
_STATISTICS = 1 << 20  # bytes; a larger buffer is a constant


class Audit:
    def __init__(self, state: TrainingState) -> None:
        self._state, self.steps = state, 0
        engine, parameters = state.engine, dict(state.parameters)
        self._unused = {} if engine.task.is_manual else parameters  # such a step may clear its gradients
        self._half_precision = {name: each for name, each in parameters.items() if each.dtype in coarse.HALVES}
        self._before: dict[str, Tensor] = {}
        trained = {*parameters.values(), *(table.weight for table in engine.tables.tables)}
        self._frozen = {name: each for name, each in engine.model.named_parameters() if each not in trained}
        for parameter in self._frozen.values():
            parameter.grad = None
        frozen_modules = _frozen_modules(engine.model)
        self._was_in_eval = {path: module for path, module in frozen_modules.items() if module in engine.was_in_eval}
        self._statistics = {
            (path, name): (module, buffer.clone())
            for path, module in frozen_modules.items()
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
        for name, parameter in self._frozen.items():
            if parameter.grad is not None:
                raise TrainkitError(
                    f"{name} was frozen when the run began, so the optimizer does not have it, but it has a gradient "
                    "now. Leave it out of trainer.freeze and trainable in the model, and freeze it in a callback's "
                    "on_start."
                )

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
                f"change. To keep them, set trainer.eval=[{paths[0]}], or name the whole frozen part."
            )
        elif paths := [path for path, each in self._was_in_eval.items() if each.training and _is_active_dropout(each)]:
            log.warning(
                f"{listing(paths, 4)}: frozen and given in eval mode, but now in training mode, so dropout is on "
                f"there. To keep it off, set trainer.eval=[{paths[0]}], or name the whole frozen part."
            )
        if paths:
            self._statistics, self._was_in_eval = {}, {}


def _frozen_modules(model: nn.Module) -> dict[str, nn.Module]:
    """A module without parameters counts as frozen if the nearest one with some is."""
    modules = dict(model.named_modules())
    trains: dict[str, bool] = {}
    for path, module in modules.items():
        for parameter in module.parameters(recurse=False):
            trains |= {each: trains.get(each, False) or parameter.requires_grad for each in lineage(path)}
    nearest = {path: next((trains[each] for each in lineage(path) if each in trains), True) for path in modules}
    return {path: module for path, module in modules.items() if not nearest[path]}


def _is_active_dropout(module: nn.Module) -> bool:
    return "Drop" in type(module).__name__ and getattr(module, "p", 1) != 0


def _grad(parameter: Tensor) -> Tensor:
    assert parameter.grad is not None
    return parameter.grad


def _sample(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten()[:: max(1, tensor.numel() // _SAMPLE)].to("cpu", torch.float32, copy=True)
