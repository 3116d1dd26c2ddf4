"""Probing a model where it lives, for one that needs its card or the other processes."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from trainkit.base import randomness
from trainkit.base.nested import map_tensors
from trainkit.base.snapshot import Snapshot
from trainkit.data.sources.generators import Generators
from trainkit.data.sources.source import Batch, MicroBatch
from trainkit.engine.engine import Engine
from trainkit.probes.built import BuiltModel
from trainkit.tasks.task import Result

T = TypeVar("T")


@dataclass(frozen=True)
class ModelInPlace(BuiltModel):
    """Every process runs the same rows, so that they meet in the same exchanges."""

    engine: Engine = field(kw_only=True)

    def run(self, fields: Any) -> Result:
        result = self.engine.forward(super().run, MicroBatch(fields, 0), training=False)
        if self.config.trainer.precision == "fp32" and all(each.type != "cuda" for each in self.engine.devices):
            return result
        # A card picks its kernels by the batch's size, and they round differently. Only the leading digits can agree.
        loss, output = map_tensors(_coarse, (result.loss, result.output))
        return result._replace(loss=loss, output=output)

    def probe(self, work: Callable[[BuiltModel, list[Batch]], T], read: Callable[[], list[Batch]]) -> T:
        batches = self.engine.world.first(read)
        with self.engine.callback_context(), self._rewound():
            self.set_mode(self.trains)
            return work(self, batches)

    @contextlib.contextmanager
    def _rewound(self) -> Iterator[None]:
        """Weights are left out, since a copy might not fit."""
        holder = self.task.with_loss()
        found = [*holder.buffers(), *(each for module in holder.modules() for each in vars(module).values())]
        values = [each for each in found if type(each) is Tensor and each.layout == torch.strided]
        with (
            randomness.preserved(self.engine.devices),
            randomness.seeded(self.config.seed),
            Generators(task=vars(self.task)).preserved(),
            Snapshot(holder, values, [vars(self.task)]).rewound(),
        ):
            yield


def _coarse(tensor: Tensor) -> Tensor:
    return tensor.to(torch.bfloat16) if tensor.is_floating_point() else tensor
