"""How the processes' gradients become the whole batch's."""

from collections.abc import Sequence

from torch import nn


class GradReducer:
    """The interface, and all that one process needs. Every process makes the same calls, but for `before_backward`."""

    parameters: Sequence[nn.Parameter] = ()  # those whose gradients are exchanged
    may_buffers_differ = False  # between the processes, as of the last `reduce`

    def set_parameters(self, parameters: Sequence[nn.Parameter]) -> None:
        """Reduce these from now on. Call it between steps."""

    def make_equal(self, parameters: Sequence[nn.Parameter]) -> None:
        """Give these the first process's values."""

    def before_forward(self) -> None:
        """A batch's first forward pass comes next."""

    def before_backward(self, is_last: bool) -> None:
        """A micro-batch's backward pass comes next. A process without rows has none."""

    def reduce(self, loss: float) -> float:
        """Sum the gradients and the loss. A parameter that no process used has no gradient, as in one process."""
        return loss

    def before_update(self) -> None:
        """Hooks have seen the gradients, and the optimizers are about to."""

    def after_update(self) -> None:
        """The optimizers have stepped."""

    def close(self) -> None:
        """Take all hooks off the parameters."""
