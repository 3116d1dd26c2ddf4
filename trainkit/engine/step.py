"""The one interface through which the loop trains. Each kind of step is in a file of its own."""

import abc
from typing import NamedTuple

from torch import Tensor

from trainkit.engine.engine import WeighedBatch
from trainkit.engine.state import Phase, TrainingState

LossAndNorm = tuple[float, Tensor | None]


class Outcome(NamedTuple):
    loss: float  # of the whole batch; it is read in every step, to check it
    norms: dict[str, Tensor]  # of the gradients, by the name to log, if they were needed or asked for


class Step(abc.ABC):
    """Every process makes the same calls."""

    def __init__(self, state: TrainingState) -> None:
        self.state, self.engine = state, state.engine
        self.engine.model.train()
        state.keep_in_eval()

    def train(self, batch: WeighedBatch, number: int, measure: bool = False) -> Outcome:
        """Take step `number`, counted from 1. `measure` asks for the norm of the gradients."""
        self.state.follow_parameters()
        norms = {}
        for phase in self.state.phases:
            weighed = batch if phase.task is self.engine.task else self.engine.weigh(batch.own, task=phase.task)
            if self.engine.lockstep.in_training:
                with self.engine.lockstep.running(is_padding=not weighed.parts):
                    loss, norm = self.train_phase(phase, weighed, number, measure)
            else:
                loss, norm = self.train_phase(phase, weighed, number, measure)
            if norm is not None:
                norms[f"train/{phase.prefix}grad_norm"] = norm
            if phase.prefix:
                phase.logged.add_scaled({"loss": loss}, 1, 1)
        if self.state.ema:
            self.state.ema.update()
        return Outcome(loss, norms)

    @abc.abstractmethod
    def train_phase(self, phase: Phase, batch: WeighedBatch, number: int, measure: bool) -> LossAndNorm:
        """Update the phase's parameters. Returns the whole batch's loss, and the gradients' norm if it is known."""

    def logged_values(self, keep: bool) -> dict[str, float]:
        """The values that the last step logged, besides its loss. With `keep`, they can be asked for again."""
        return {
            f"train/{phase.prefix}{name}": value
            for phase in self.state.phases
            for name, value in phase.logged.read(self.engine.world).items()
        }

    def close(self) -> None:  # noqa: B027 - most steps have none
        """Take the step's own hooks off the model."""
