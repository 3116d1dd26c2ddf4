"""Streams, for strict simulation. Work runs at once, and it is an error if a real card could have run it in another
order: that is, if two streams use a tensor, one of them writes it, and neither has waited for the other.
"""

import itertools

from torch import Tensor

_moments = itertools.count()


class Order:
    """What one stream's work is known to come after."""

    def __init__(self) -> None:
        self._waited_until: dict[Order, int] = {}  # the moment up to which it has waited for each of the others

    def now(self) -> dict["Order", int]:
        return self._waited_until | {self: next(_moments)}

    def wait_for(self, moments: dict["Order", int]) -> None:
        for other, moment in moments.items():
            self._waited_until[other] = max(moment, self._waited_until.get(other, -1))

    def uses(self, tensor: Tensor, writes: bool) -> None:
        extent = 1 + sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
        start = tensor.storage_offset() * tensor.element_size()
        span = start, start + extent * tensor.element_size()
        history = vars(tensor.untyped_storage()).setdefault("uses", {})
        for (other, wrote, (first, last)), moment in list(history.items()):
            is_unordered = other is not self and moment > self._waited_until.get(other, -1)
            if is_unordered and (writes or wrote) and first < span[1] and span[0] < last:
                raise RuntimeError(
                    "sim error: two streams use one tensor, and neither has waited for the other. "
                    "A real card may run them in either order."
                )
        history[self, writes, span] = next(_moments)
