"""Errors from inside torch that come of a setting, put in the user's terms."""

import contextlib
import os
import re
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.base.frames import is_users
from trainkit.config.paths import label
from trainkit.config.schema import Config
from trainkit.errors import TrainkitError, listing, one_line
from trainkit.plan.inventory import Inventory
from trainkit.tables.table import outside_message

_MIXED_DEVICES = r"on the same device|expected device|should be the same|is on \w+:\d"
_ADVICE = {  # by the pattern of torch's message
    _MIXED_DEVICES: "Keep that module on one device; the placement is {placement}",
    (
        r"shapes cannot be multiplied|must have the same dtype|expected scalar type|Found dtype|#1 'indices'"
        r"|Expected input batch_size|target tensor expected|expected input\["
    ): "Check the dtype and shape under data.fields, and the sizes under model",
    r"Target -?\d+ is out of bounds": "Give the model an output for each class, and count classes from 0",
    r"does not support sparse gradients": "Name the sparse embedding in tables.modules",
    r"support saved tensor hooks": "Under offload, a module that uses torch.func can have optimizer, but not weights",
}
_IN_BACKWARD = (
    "Tensors are not moved for you in a backward pass, so make them on the gradient's device there, as with "
    "grad.new_zeros(...) or device=grad.device"
)


@contextlib.contextmanager
def explained(
    config: Config, inventory: Inventory, out_of_memory: Callable[[BaseException], str] | None = None
) -> Iterator[None]:
    """Raise TrainkitError in place of the errors that we know a fix for."""
    try:
        yield
    except (RuntimeError, IndexError, ValueError, MemoryError) as error:
        is_short = isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
        if is_short and out_of_memory:
            raise TrainkitError(out_of_memory(error)) from None
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        path, inputs = _innermost_module(inventory, frames)
        module = None if path is None else inventory.modules[path]
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and isinstance(inputs, Tensor) and not inputs.is_cuda:
            outside = inputs[(inputs < 0) | (inputs >= module.num_embeddings)]
            if len(outside):
                raise TrainkitError(outside_message(path or "", int(outside[0]), module.num_embeddings)) from None
        if config.parallel.pipeline and "modified by an inplace operation" in str(error):
            raise TrainkitError(
                f"parallel.pipeline=true: {one_line(error)[:300]}. In a pipeline, a forward pass runs before earlier "
                "backward passes, so it must not change a weight or buffer that they need. Change a copy, or set "
                "parallel.pipeline=false."
            ) from error
        pattern = next((pattern for pattern in _ADVICE if re.search(pattern, str(error))), None)
        if pattern is None:
            raise
        if pattern == _MIXED_DEVICES and path is None and (refusal := _function_across_devices(frames)):
            raise TrainkitError(refusal) from None
        placement = listing(f"placement.{key}={device}" for key, device in config.placement.items())
        where, advice = "The step", _ADVICE[pattern].format(placement=placement)
        if path is not None:
            where = f"{label(path)} ({type(module).__name__})"
        elif in_backward := _place_in_backward(error):
            where, advice = in_backward, _IN_BACKWARD if pattern == _MIXED_DEVICES else advice
        raise TrainkitError(f"{where} failed: {one_line(error)[-300:]}. {advice}.") from error


def _innermost_module(inventory: Inventory, frames: list[FrameType]) -> tuple[str | None, object]:
    """The path of the last module whose code was running, and its argument `input`."""
    paths = {id(module): path for path, module in inventory.modules.items()}
    for frame in reversed(frames):
        if id(frame.f_locals.get("self")) in paths:
            return paths[id(frame.f_locals["self"])], frame.f_locals.get("input")
    return None, None


def _function_across_devices(frames: list[FrameType]) -> str | None:
    """The message for a custom backward pass that has failed because its inputs were on several devices."""
    for frame in frames:
        node: Any = frame.f_locals.get("self")
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            devices: set[str] = set()
            with contextlib.suppress(RuntimeError):  # a checkpoint gives its saved tensors only once
                devices = {str(saved.device) for saved in node.saved_tensors if saved is not None and saved.dim()}
            if len(devices) > 1:
                return (
                    f"The autograd.Function {type(node).__name__.removesuffix('Backward')} was given tensors on "
                    f"{' and '.join(sorted(devices))}, and tensors are not moved in its backward pass. Under "
                    "placement, give the modules that feed it one device."
                )
    return None


def _place_in_backward(error: BaseException) -> str | None:
    """If the error comes from a backward pass: the user's function or hook that raised it, or its autograd node."""
    stack = traceback.extract_tb(error.__traceback__)
    autograd = os.path.dirname(torch.autograd.__file__)
    entry = next((index for index, frame in enumerate(stack) if frame.filename.startswith(autograd)), None)
    if entry is None or stack[entry].name not in ("backward", "grad"):
        return None
    for frame in reversed(stack[entry:]):
        if is_users(frame.filename):
            return f"The backward pass, in {frame.name} at {frame.filename}:{frame.lineno},"
    if node := re.search(r"Function (\w+?)Backward\d* returned", str(error)):
        return f"The backward pass of {node[1]}"
    return "The backward pass"
