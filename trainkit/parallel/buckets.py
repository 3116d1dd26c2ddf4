"""Summing gradients during the backward pass, with torch's DistributedDataParallel.

DDP must hear of each of its parameters exactly once in a step. A model may give a gradient never (an unused branch, an
empty share, a parameter that was frozen) or twice (reentrant checkpointing). So DDP gets an alias of each parameter,
and each alias is handed its gradient once.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainkit.base.transfers import send
from trainkit.internals import pytorch

_HAND_OVER = 1 << 20  # bytes. Each hand-over is a call into autograd, so small gradients wait for each other.


class Buckets:
    def __init__(self, parameters: Sequence[Tensor], numbers: int, group: Any) -> None:
        """`numbers` is the length of the list given to `finish`. All processes must construct this together."""
        self._aliases = {each: nn.Parameter(each.detach()) for each in parameters}
        like = parameters[0] if parameters else torch.zeros((), dtype=torch.float64)
        self._numbers = nn.Parameter(like.new_zeros(numbers, dtype=torch.promote_types(like.dtype, torch.float32)))
        holder = nn.Identity()
        holder.aliases = nn.ParameterList([self._numbers, *self._aliases.values()])
        self._ddp = DistributedDataParallel(holder, process_group=group, init_sync=False, gradient_as_bucket_view=True)
        self._ddp.register_comm_hook(group, _sum_bucket)
        pytorch.stop_timing(self._ddp)
        self._warm_up()
        self._hooks = [each.register_post_accumulate_grad_hook(self._on_gradient) for each in parameters]

    def _warm_up(self) -> None:
        """Reduce zeros once, from the last parameter to the first, which is about the order of a backward pass.

        DDP lays its buckets out in the order of its first pass, so a resumed run now adds up as the unbroken one did.
        And NCCL's first collective blocks until all have called it, which in a step could deadlock with a table's.
        """
        self._start_pass()
        for alias in (*reversed(self._aliases.values()), self._numbers):
            _mark_ready([alias])
        self._start_pass()

    def _start_pass(self) -> None:
        self.is_last_backward = False  # only then are gradients complete, and may leave as they come
        self._waiting: dict[torch.device, dict[Tensor, int]] = {}  # by device, since each has its own autograd thread
        self._had_gradient: dict[Tensor, bool] = {}  # for each parameter that was handed over
        self._ddp.zero_grad()
        with torch.enable_grad():
            self._ddp(None)

    def _on_gradient(self, parameter: Tensor) -> None:
        if self.is_last_backward and parameter not in self._had_gradient:
            waiting = self._waiting.setdefault(parameter.device, {})
            waiting[parameter] = parameter.nbytes
            if sum(waiting.values()) >= _HAND_OVER:
                _mark_ready(self._take(self._waiting.pop(parameter.device)))

    def _take(self, parameters: Collection[Tensor]) -> list[Tensor]:
        """Move dense gradients to the aliases. DDP counts a missing one as zeros."""
        for parameter in parameters:
            self._had_gradient[parameter] = is_dense = parameter.grad is not None and not parameter.grad.is_sparse
            if is_dense:
                self._aliases[parameter].grad, parameter.grad = parameter.grad, None
        return [self._aliases[each] for each in parameters]

    def take_rest(self) -> set[Tensor]:
        """Returns the parameters whose gradients DDP has. One that is sparse or came late stays in `grad`."""
        self._rest = self._take([each for each in self._aliases if each not in self._had_gradient])
        return {each for each, had_gradient in self._had_gradient.items() if had_gradient}

    def finish(self, numbers: list[float]) -> tuple[list[float], dict[Tensor, Any]]:
        """After `take_rest`: the sums of `numbers`, which travel in the last bucket, and of the gradients."""
        self._numbers.grad = send(torch.tensor(numbers, dtype=self._numbers.dtype), self._numbers.device)
        _mark_ready([*self._rest, self._numbers])
        sums = self._numbers.grad.tolist(), {each: alias.grad for each, alias in self._aliases.items()}
        self._start_pass()
        return sums

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        del self._ddp


def _sum_bucket(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """DDP would take the mean, but each process has already weighted its loss by its share of the batch."""
    return dist.all_reduce(bucket.buffer(), group=group, async_op=True).get_future().then(lambda done: done.value()[0])


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *leaves: Tensor) -> Tensor:
        return leaves[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        return (None,) * len(ctx.needs_input_grad)


def _mark_ready(aliases: Sequence[Tensor]) -> None:
    """Run DDP's hooks, by a backward pass that reaches the aliases and adds nothing to their gradients."""
    with torch.enable_grad():
        empty = _NoGradient.apply(*aliases)
    empty.backward(empty.detach())
