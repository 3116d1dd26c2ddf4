"""How much each micro-batch counts: what its loss is a mean over."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from trainkit.config.schema import TaskConfig
from trainkit.config.targets import Targets
from trainkit.data.sources.source import MicroBatch


@dataclass(frozen=True)
class Weighting:
    count: Callable[[Any], Any] | None = None  # of the fields; without it, rows are counted
    is_sum: bool = False  # the loss is no mean at all
    assumes_rows: bool = False  # nothing is known about the loss

    def of(self, micro_batch: MicroBatch) -> float:
        """The weight of a micro-batch. Its fields are still on the host, so this waits for no device."""
        return micro_batch.rows if self.count is None else float(self.count(micro_batch.fields))

    def shares(self, weights: list[float], total: float) -> list[float]:
        """The part of the whole batch's loss that each micro-batch's loss is. One with nothing to count has none."""
        return [weight and (1 if self.is_sum else weight / total) for weight in weights]


def configured(config: TaskConfig, targets: Targets) -> Weighting | None:
    """The weighting that `task.weight` names, or None for `auto`, which each kind of task settles."""
    if config.weight == "auto":
        return None
    if config.weight in ("rows", "sum"):
        return Weighting(is_sum=config.weight == "sum")
    return Weighting(targets.function(config.weight, "task.weight"))


def of_own_loss(config: TaskConfig, model: nn.Module) -> Weighting:
    """The weighting for a model's own loss. A Hugging Face model's is a mean over its labels."""
    if not hasattr(type(model), "loss_function"):
        return Weighting(assumes_rows=True)
    name = config.inputs.get("labels") if isinstance(config.inputs, dict) else "labels"
    is_causal = any(each.__name__.endswith(("ForCausalLM", "LMHeadModel")) for each in type(model).__mro__)

    def count_labels(fields: Any) -> int:
        if name is None or not isinstance(fields, Mapping) or name not in fields:
            return len(next(iter(fields.values() if isinstance(fields, Mapping) else fields)))
        return int((fields[name][..., 1:] if is_causal else fields[name]).ne(-100).sum())

    return Weighting(count_labels)
