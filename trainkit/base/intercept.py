"""Step into a module's forward, reversibly, leaving its path, attributes and state dict as they are."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn


def intercept(module: nn.Module, around: Callable[..., Any]) -> Callable[[], None]:
    """Make calls go to `around(forward, module, *args, **kwargs)`. Returns the way to undo it.

    The module gets a subclass of its own. Unlike a patched attribute, that stays right in copies and replicas.
    """
    original = type(module)

    @functools.wraps(original.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return around(original.forward, self, *args, **kwargs)

    module.__class__ = type(
        original.__name__, (original,), {"forward": forward, "__module__": original.__module__}
    )
    return lambda: setattr(module, "__class__", original)
