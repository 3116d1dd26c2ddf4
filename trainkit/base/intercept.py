"""Step into a module's forward, reversibly, leaving its path, attributes and state dict as they are."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn


def intercept(module: nn.Module, around: Callable[..., Any]) -> Callable[[], None]:
    """Make calls go to `around(forward, module, *args, **kwargs)`. Returns the way to undo it.

    The module gets a subclass of its own. Unlike a patched attribute, that stays right in copies and replicas.
    """
    original, patched = (type(module), vars(module).pop("forward", None))  # some libraries set it on the instance

    def inner(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return patched(*args, **kwargs)

    @functools.wraps(original.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return around(inner if patched else original.forward, self, *args, **kwargs)

    def undo() -> None:
        module.__class__ = original
        vars(module).pop("forward", None)
        if patched:
            module.forward = patched

    module.__class__ = type(original.__name__, (original,), {"forward": forward, "__module__": original.__module__})
    return undo
