"""The order in which a batch's forward and backward passes run."""

from collections.abc import Callable

from torch import Tensor

Forward = Callable[[int], Tensor]  # from a micro-batch's number to its weighted loss
Backward = Callable[[int, Tensor], None]
PassOrder = Callable[[int, Forward, Backward], None]  # each kind of pass must go from the first micro-batch to the last


def in_turn(micro_batches: int, forward: Forward, backward: Backward) -> None:
    """Each backward pass follows its forward pass, so that only one graph is in memory."""
    for index in range(micro_batches):
        backward(index, forward(index))
