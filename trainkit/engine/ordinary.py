"""The ordinary step: forward, backward, update."""

from trainkit.engine.engine import WeighedBatch
from trainkit.engine.gradients import Gradients
from trainkit.engine.state import Phase, TrainingState
from trainkit.engine.step import LossAndNorm, Step


class OrdinaryStep(Step):
    def __init__(self, state: TrainingState) -> None:
        super().__init__(state)
        self._gradients = Gradients(state)

    def train_phase(self, phase: Phase, batch: WeighedBatch, number: int, measure: bool) -> LossAndNorm:
        loss = self._gradients.compute(phase, batch, number)
        return loss, self._gradients.apply(phase, number, measure)
