"""A table: the rows that this process holds, their optimizer state, and the gradients waiting for them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from trainkit.base.memory import lazy_zeros
from trainkit.errors import TrainkitError
from trainkit.tables import rules


@dataclass(eq=False)
class Use:
    """One lookup. Row `b` of the gradient belongs to every id of bag `b`."""

    ids: Tensor
    offsets: Tensor | None = None  # where each bag starts; without them each id is a bag
    padding: int = -1  # an id that gets no gradient
    grad: Tensor | None = None

    @property
    def bags(self) -> int:
        return self.ids.shape[0] if self.offsets is None else self.offsets.shape[0]

    def add_grad(self, grad: Tensor) -> None:
        self.grad = grad if self.grad is None else self.grad + grad


class Table:
    def __init__(self, path: str, weight: Tensor, rows: int, own: range, rule: str) -> None:
        self.path, self.weight, self.rule = path, weight, rule
        self.name = f"{path}.weight".lstrip(".")
        self.rows, self.width, self.own = rows, weight.shape[1], own
        self.fused = weight.is_cpu and weight.dtype == torch.float32 and weight.is_contiguous()
        self.dtype = torch.promote_types(weight.dtype, torch.float32)  # of gradients and state
        shapes = rules.state_shapes(rule, len(own), self.width) if weight.requires_grad else {}
        self.state = {name: self._zeros(shape) for name, shape in shapes.items()}
        self.steps = 0
        self.touched = torch.zeros(-(-len(own) // 8), dtype=torch.uint8)  # a bit a row, since the last whole save
        self.uses: list[Use] = []
        self.fetch: Callable[[Tensor], Tensor] = self.lookup  # by ids of the whole table; sharding replaces it

    def _zeros(self, shape: tuple[int, ...]) -> Tensor:
        if self.weight.is_cpu:
            return lazy_zeros(shape, self.dtype)
        return torch.zeros(shape, dtype=self.dtype, device=self.weight.device)

    def lookup(self, ids: Tensor) -> Tensor:
        """Copies of rows of this process, counted from its first."""
        return self.weight.data.index_select(0, ids.to(self.weight.device))

    def update(self, ids: Tensor, grads: Tensor, step_size: float) -> None:
        """Step distinct rows, given on the host, through torch operators."""
        there = ids.to(self.weight.device)
        change = rules.direction(self.rule, self.state, there, grads.to(self.weight.device, self.dtype))
        self.weight.data.index_add_(0, there, change.to(self.weight.dtype), alpha=-step_size)
        self.touch(ids)

    def touch(self, ids: Tensor) -> None:
        for bit in range(8):
            self.touched[ids[ids & 7 == bit] >> 3] |= 1 << bit

    def check(self, ids: Tensor) -> None:
        outside = ids[(ids < 0) | (ids >= self.rows)]
        if len(outside):
            raise TrainkitError(outside_message(self.path, int(outside[0]), self.rows))


def outside_message(path: str, value: int, rows: int) -> str:
    return (
        f"The id {value} is outside the table {path}, which has {rows} rows (0 to {rows - 1}). "
        "Make the table larger, or mark the field `category: true` and size the table with ${vocab:<field>}."
    )
