"""A checkpoint, seen as that of a model whose vocabularies have changed: each row is where its id is now."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trainkit.checkpoint.reader import Checkpoint
from trainkit.checkpoint.tensorfile import rows_at_once
from trainkit.errors import TrainkitError

Origins = np.ndarray  # for each row, the one that it was before, or -1 for a new one.
_Read = Callable[[Tensor, int], object]  # fills a tensor from the stored rows that start at a number


class Grown(Checkpoint):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._old_shapes = dict(self.shapes)
        self._origins: dict[str, Origins] = {}

    def follow(self, origins: Mapping[str, Origins]) -> None:
        """From now on, show the tensors of these names with their new rows."""
        for name, rows in origins.items():
            self._origins[name], self.shapes[name] = rows, (len(rows), *self._old_shapes[name][1:])

    def read_into(self, name: str, out: Tensor, first_row: int = 0) -> None:
        if name not in self._origins or self.manifest["ties"].get(name, name) in self.tables:
            return super().read_into(name, out, first_row)
        _read_moved(functools.partial(super().read_into, name), self._origins[name], out, first_row)

    def read_table(self, name: str, part: str, out: Tensor, first_row: int) -> None:
        if name not in self._origins:
            return super().read_table(name, part, out, first_row)
        _read_moved(functools.partial(super().read_table, name, part), self._origins[name], out, first_row)

    def _state_tensor(self, name: str) -> Tensor:
        """An optimizer's state for new rows starts at zero."""
        shape = self._tensors.shape(name)
        if (origins := self._origins_of_state(name, shape)) is None:
            return super()._state_tensor(name)
        state = torch.zeros(len(origins), *shape[1:], dtype=self._tensors.dtype(name))
        _read_moved(functools.partial(self._tensors.read_into, name), origins, state, 0)
        return state

    def _origins_of_state(self, name: str, shape: tuple[int, ...]) -> Origins | None:
        """State is stored under its parameter's name. What an optimizer keeps elsewhere is known only by its shape."""
        owner = name.rpartition("/")[0].rpartition("/")[2]
        if owner in self.shapes:
            return self._origins.get(owner) if shape[:1] == self._old_shapes[owner][:1] else None
        alike = [each for each, old in self._old_shapes.items() if old == shape and each not in self.tables]
        choices = [self._origins.get(each) for each in alike]
        if any(each is not choices[0] for each in choices):
            raise TrainkitError(
                f"checkpoint.extend: {name} may belong to {alike[0]} or to {alike[-1]}, whose rows have changed in "
                "different ways. Use an optimizer that keeps its state by parameter, as torch's own do."
            )
        return choices[0] if choices else None


def _read_moved(read: _Read, origins: Origins, out: Tensor, first_row: int) -> None:
    """Fill the rows that have an origin. The others stay as they are. Only one slice is held besides `out`."""
    out, origins = out.detach(), origins[first_row : first_row + len(out)]
    step = rows_at_once(out.shape, out.dtype) * 4
    differs = origins != np.arange(first_row, first_row + len(out), dtype=origins.dtype)
    in_place = int(differs.argmax()) if differs.any() else len(out)
    if in_place:
        read(out[:in_place], first_row)
    for start in range(in_place, len(out), step):
        wanted = torch.from_numpy(origins[start : start + step].astype(np.int64))
        slices = wanted // step
        for number in slices[wanted >= 0].unique():
            places = (slices == number).nonzero().squeeze(1)
            low, high = map(int, wanted[places].aminmax())
            read(stored := torch.empty(high + 1 - low, *out.shape[1:], dtype=out.dtype), low)
            out.index_copy_(0, (start + places).to(out.device), stored[wanted[places] - low].to(out.device))
