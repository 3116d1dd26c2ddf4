"""What a watched call of an operator says about itself."""

import inspect
import os
import zlib
from collections.abc import Sequence
from typing import Any

from trainkit.base.frames import is_users
from trainkit.tasks.terms import Site

_WATCH = os.path.join(os.path.dirname(__file__), "watch.py")


def axes(args: Sequence[Any], kwargs: dict[str, Any]) -> list[int] | None:
    """The axes of a reduction. None stands for all."""
    given = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
    if given is None or isinstance(given, bool):
        return None
    return [axis % max(args[0].dim(), 1) for axis in (given if isinstance(given, list | tuple) else [given])]


def site(operator: str) -> Site:
    """The user's lines that led to the running operator, from `LossWatch.run` down."""
    lines, frame = [], inspect.currentframe()
    while frame and frame.f_back and (frame.f_code.co_name != "run" or frame.f_code.co_filename != _WATCH):
        if is_users(frame.f_code.co_filename):
            lines.append(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}")
        frame = frame.f_back
    return Site(operator, next(iter(lines), ""), zlib.crc32(" ".join(lines).encode()))
