"""Compiling with Numba. Import this only when it is needed, since Numba is slow to import."""

from collections.abc import Callable
from typing import Any


def cached(compiler: Callable[..., Any], function: Callable[..., Any]) -> Any:
    """Apply a decorator such as `numba.njit`, and keep the machine code on disk if that is possible."""
    try:
        return compiler(cache=True)(function)
    except (RuntimeError, OSError):  # neither the package nor the user's cache folder can be written
        return compiler()(function)
