"""The checkpoint of a run with `trainer.ema`, seen with the average in place of the weights."""

import logging

from torch import Tensor

from trainkit.checkpoint.reader import Checkpoint
from trainkit.checkpoint.tensorfile import Stream

log = logging.getLogger(__name__)


def averaged(checkpoint: Checkpoint) -> Checkpoint:
    if "average" not in checkpoint.state:
        return checkpoint
    log.info(f"Using the averaged weights (trainer.ema) of {checkpoint.path}.")
    return _Averaged(checkpoint.path)


class _Averaged(Checkpoint):
    def _average(self, name: str) -> Tensor | None:
        return self.decode(self.state["average"].get(self.manifest["ties"].get(name, name)))

    def read_into(self, name: str, out: Tensor, first_row: int = 0) -> None:
        if (average := self._average(name)) is None:
            return super().read_into(name, out, first_row)
        out.detach().copy_(average[first_row : first_row + len(out)] if average.dim() else average)

    def stream(self, name: str) -> Stream:
        own = super().stream(name)
        if self.manifest["ties"].get(name, name) not in self.state["average"]:
            return own
        return Stream(
            own.dtype, own.shape, (each.to(own.dtype) for each in map(self._average, [name]) if each is not None)
        )
