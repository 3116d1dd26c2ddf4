"""The user's hooks on parameters. One that clips or counts must see the whole batch's gradient, once."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.base.frames import is_users
from trainkit.base.shards import division_of
from trainkit.engine.engine import Engine
from trainkit.internals import pytorch

Hooks = list[Callable[[Tensor], Any]]


class GradientHooks:
    def __init__(self, engine: Engine, parameters: list[nn.Parameter]) -> None:
        self._engine, dtensors = engine, engine.sharded.dtensors if engine.sharded else {}
        # A callback finds a sharded weight's DTensor in the model, and puts its hooks there.
        self._holders = [*parameters, *(dtensors[each] for each in parameters if each in dtensors)]
        self._owners = [*parameters, *(each for each in parameters if each in dtensors)]
        self._counts: list[int] = []
        self._found: list[tuple[int, int, Any]] = []  # the holder's place, the kind of hook, and its key

    def _users(self) -> list[tuple[int, int, Any]]:
        """Every split step asks, so the hooks are looked at only when their number has changed."""
        if (counts := pytorch.count_gradient_hooks(self._holders)) != self._counts or self._found:
            self._counts = counts
            self._found = [
                (place, kind, key)
                for place, holder in enumerate(self._holders)
                for kind, hooks in enumerate(pytorch.gradient_hooks(holder))
                for key, hook in hooks.items()
                if _is_users(hook)
            ]
        return self._found

    @contextlib.contextmanager
    def put_off(self) -> Iterator[None]:
        """Call them after the block, which must leave the whole batch's gradients in every process."""
        aside = []
        for place, kind, key in self._users():
            hooks = pytorch.gradient_hooks(self._holders[place])[kind]
            aside.append((self._owners[place], kind, hooks, key, hooks[key]))
            hooks[key] = _idle
        taken: dict[nn.Parameter, tuple[Hooks, Hooks]] = {}
        try:
            yield
        finally:
            for parameter, kind, hooks, key, hook in aside:
                if key in hooks:  # or the forward pass has removed it
                    hooks[key] = hook
                    taken.setdefault(parameter, ([], []))[kind].append(hook)
        for parameter, (before, after) in taken.items():
            if parameter.grad is not None:
                with self._engine.routed(), torch.no_grad():
                    _call(parameter, before, after)


def _call(parameter: nn.Parameter, before: Hooks, after: Hooks) -> None:
    assert parameter.grad is not None
    if before:
        division = division_of(parameter)
        gradient = division.whole(parameter.grad) if division else parameter.grad
        for hook in before:
            gradient = gradient if (changed := hook(gradient)) is None else changed
        if parameter.grad.is_sparse:
            parameter.grad = gradient
        else:
            parameter.grad.copy_(division.own(gradient) if division else gradient)
    for hook in after:
        hook(parameter)


def _idle(_: Tensor) -> None:
    pass


def _is_users(hook: Any) -> bool:
    code = getattr(hook.func if isinstance(hook, functools.partial) else hook, "__code__", None)
    return code is None or is_users(code.co_filename)
