"""The step for optimizers, such as L-BFGS, that compute the loss several times."""

from collections.abc import Callable

import torch
from torch import Tensor

from trainkit.engine.engine import WeighedBatch
from trainkit.engine.gradients import Gradients
from trainkit.engine.state import Phase, TrainingState
from trainkit.engine.step import LossAndNorm, Step


class ClosureStep(Step):
    def __init__(self, state: TrainingState) -> None:
        super().__init__(state)
        self._gradients = Gradients(state)

    def train_phase(self, phase: Phase, batch: WeighedBatch, number: int, measure: bool) -> LossAndNorm:
        return step_by_closure(self.state, phase, number, lambda: self._gradients.compute(phase, batch, number)), None


def step_by_closure(state: TrainingState, phase: Phase, number: int, compute_gradients: Callable[[], float]) -> float:
    """Returns the loss before the update."""
    losses = []

    def closure() -> Tensor:
        with torch.enable_grad():
            losses.append(compute_gradients())
        state.engine.finite.gradients(phase.optimizers.unchecked_gradients(), number, wait=True)
        return torch.tensor(losses[-1])

    state.dense[0].optimizer.step(closure)
    phase.optimizers.advance()
    phase.reducer.after_update()
    return losses[0]
