"""How much each micro-batch counts: what its loss is a mean over."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainkit.config.schema import TaskConfig
from trainkit.config.targets import Targets
from trainkit.data.sources.source import MicroBatch


@dataclass(frozen=True)
class Weighting:
    count: Callable[[Any], Any] | None = None  # of the fields; without it, rows are counted
    is_sum: bool = False  # the loss is no mean at all
    is_watched: bool = False  # the fields do not tell, so a `LossWatch` finds out in each forward pass

    def of(self, micro_batch: MicroBatch) -> float:
        """The weight of a micro-batch. Its fields are still on the host, so this waits for no device."""
        return micro_batch.rows if self.count is None else float(self.count(micro_batch.fields))

    def shares(self, weights: list[float], total: float) -> list[float]:
        """The part of the whole batch's loss that each micro-batch's loss is. One with nothing to count has none."""
        return [weight and (1 if self.is_sum else weight / total) for weight in weights]


def configured(config: TaskConfig, targets: Targets) -> Weighting:
    """The weighting that `task.weight` names."""
    if config.weight in ("auto", "rows", "sum"):
        return Weighting(is_sum=config.weight == "sum", is_watched=config.weight == "auto")
    return Weighting(targets.function(config.weight, "task.weight"))
