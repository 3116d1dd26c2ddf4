"""Sending the gradients of offloaded weights to host memory, while the backward pass goes on."""

import contextlib
import functools
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainkit.base import mapped
from trainkit.base.transfers import side_stream
from trainkit.internals import cards, pytorch


class _Sending(NamedTuple):
    grad: Tensor  # on the card, which must keep it until then
    done: Any  # an event


class GradientSender:
    """Each weight's gradient has a home in host memory, where later micro-batches add to it."""

    def __init__(self, limits: Mapping[torch.device, int]) -> None:
        """`limits` has the bytes that each card may hold of gradients that are on their way."""
        self._limits = limits
        self._homes: dict[Tensor, Tensor] = {}
        self._earlier: dict[Tensor, Tensor] = {}  # the gradient so far, of each weight that is about to get more
        self._sending: dict[torch.device, deque[_Sending]] = defaultdict(deque)

    @contextlib.contextmanager
    def serving(self, weight: Tensor) -> Iterator[None]:
        with (
            weight.register_hook(functools.partial(self._set_earlier_aside, weight)),
            weight.register_post_accumulate_grad_hook(self._send),
        ):
            yield

    def _set_earlier_aside(self, weight: Tensor, grad: Tensor | None) -> None:
        """Autograd would add to the gradient in host memory itself, and the card's other work would wait for that."""
        is_home = weight.grad is not None and mapped.is_mapped(weight.grad)
        if is_home and _can_travel(grad) and pytorch.is_whole_backward() and not _is_watched(weight):
            self._earlier[weight], weight.grad = weight.grad, None  # type: ignore[assignment]

    def _send(self, weight: Tensor) -> None:
        grad, earlier = weight.grad, self._earlier.pop(weight, None)
        if grad is None or not _can_travel(grad) or (earlier is None and mapped.is_mapped(grad)):
            return
        home = self._home_for(weight, grad) if earlier is None else earlier
        runtime, side = torch.get_device_module(grad.device), side_stream(grad.device, "to host")
        side.wait_stream(runtime.current_stream(grad.device))
        with runtime.stream(side):
            weight.grad = (home.copy_(grad) if earlier is None else home.add_(grad)).detach()
        self._sending[grad.device].append(_Sending(grad, side.record_event()))
        self._wait(grad.device, 0 if _is_watched(weight) else self._limits.get(grad.device, 0))
        pytorch.after_backward(functools.partial(self._wait, grad.device, 0))

    def _home_for(self, weight: Tensor, grad: Tensor) -> Tensor:
        if weight not in self._homes or pytorch.has_aliases(self._homes[weight]):  # someone has kept the last gradient
            self._homes[weight] = mapped.zeros_like(grad, grad.device)
        return self._homes[weight]

    def _wait(self, card: torch.device, limit: int) -> None:
        """The card's later work waits until no more than `limit` bytes are on their way. The host does not wait."""
        sending = self._sending[card]
        while sum(item.grad.nbytes for item in sending) > limit:
            torch.get_device_module(card).current_stream(card).wait_event(sending.popleft().done)


def _can_travel(grad: Tensor | None) -> bool:
    return grad is not None and not (grad.is_cpu or grad.is_sparse or grad.requires_grad)


def _is_watched(weight: Tensor) -> bool:
    """Whether a hook other than ours looks at its gradient as soon as that is complete."""
    return cards.count_post_accumulate_hooks(weight) > 1
