"""`checkpoint.extend`: a checkpoint, seen as that of a model whose vocabularies have grown.

Old ids keep their rows, new ids follow them, and the row for unseen values moves to the new end.
"""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from trainkit.checkpoint.reader import Checkpoint
from trainkit.errors import TrainkitError

Shapes = Mapping[str, tuple[int, ...]]


class Grown(Checkpoint):
    growth: Callable[[], Mapping[str, tuple[int, int]]]  # the rows that each field had, and has now

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._grown: dict[str, tuple[tuple[int, ...], int]] = {}  # by name: the old shape, and the new rows

    def grow_to(self, shapes: Shapes) -> None:
        """Find the tensors that have grown: those with a row for each id of a field, both then and now."""
        growth = self.growth()
        for name in self.shapes.keys() & shapes.keys():
            old, new = self.shapes[name], shapes[name]
            if old != new and old[1:] == new[1:] and (*old[:1], *new[:1]) in growth.values():
                self._grown[name], self.shapes[name] = (old, new[0]), new

    def require_room_for_new_ids(self) -> None:
        used = {(old[0], rows) for old, rows in self._grown.values()}
        for field in (field for field, rows in self.growth().items() if rows[0] != rows[1] and rows not in used):
            raise TrainkitError(
                f"checkpoint.extend: {field} has new ids, but no tensor of the model has grown with it, so a new id "
                f"would take over the row that was trained for unseen ones. Size its table with ${{vocab:{field}}}, "
                "or keep the old vocabulary, with checkpoint.weights."
            )

    def read_into(self, name: str, out: Tensor, first_row: int = 0) -> None:
        if self.manifest["ties"].get(name, name) in self.tables:
            return super().read_into(name, out, first_row)
        for rows, first in self._old_rows(name, out, first_row):
            super().read_into(name, rows, first)

    def read_table(self, name: str, part: str, out: Tensor, first_row: int) -> None:
        for rows, first in self._old_rows(name, out, first_row):
            super().read_table(name, part, rows, first)

    def _old_rows(self, name: str, out: Tensor, first_row: int) -> list[tuple[Tensor, int]]:
        """The parts of `out` that the checkpoint has, and where. The rest stay as the model made them."""
        if name not in self._grown:
            return [(out, first_row)]
        (old, *_), new = self._grown[name]
        out = out.detach()
        known, unseen = out[: max(0, old - 1 - first_row)], out[max(0, new - 1 - first_row) :]
        return [(rows, first) for rows, first in ((known, first_row), (unseen, old - 1)) if len(rows)]

    def _state_tensor(self, name: str) -> Tensor:
        """An optimizer's state for new rows starts at zero."""
        tensor = super()._state_tensor(name)
        owner = name.rpartition("/")[0].rpartition("/")[2]
        for each, (old, rows) in self._grown.items():
            is_own = each == owner and tensor.shape[:1] == old[:1]
            if is_own or (owner not in self.shapes and tuple(tensor.shape) == old):
                return torch.cat([tensor[:-1], tensor.new_zeros(rows - old[0], *tensor.shape[1:]), tensor[-1:]])
        return tensor
