"""Errors from inside torch that come of a setting, put in the user's terms."""

import contextlib
import re
import traceback
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from trainkit.config.paths import label
from trainkit.config.schema import Config
from trainkit.errors import TrainkitError, listing, one_line
from trainkit.plan.inventory import Inventory
from trainkit.tables.table import outside_message

_FIXES = {  # each with the signs of its error
    "Keep that module on one device; the placement is {placement}": (
        r"on the same device|expected device|should be the same|is on \w+:\d"
    ),
    "Check the dtype and shape under data.fields, and the sizes under model": (
        r"shapes cannot be multiplied|must have the same dtype|expected scalar type|Found dtype|#1 'indices'"
        r"|Expected input batch_size|target tensor expected|expected input\["
    ),
    "Give the model an output for each class, and count classes from 0": r"Target -?\d+ is out of bounds",
    "Name the sparse embedding in tables.modules": r"does not support sparse gradients",
    "Under offload, a module that uses torch.func can have optimizer, but not weights": r"support saved tensor hooks",
}


@contextlib.contextmanager
def explained(
    config: Config, inventory: Inventory, out_of_memory: Callable[[BaseException], str] | None = None
) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, IndexError, ValueError, MemoryError) as error:
        is_short = isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
        if is_short and out_of_memory:
            raise TrainkitError(out_of_memory(error)) from None
        paths = {id(module): path for path, module in inventory.modules.items()}
        frames = [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)]
        innermost = next((each for each in reversed(frames) if id(each.get("self")) in paths), None)
        module, ids = (innermost["self"], innermost.get("input")) if innermost else (None, None)
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and isinstance(ids, Tensor) and not ids.is_cuda:
            outside = ids[(ids < 0) | (ids >= module.num_embeddings)]
            if len(outside):
                raise TrainkitError(
                    outside_message(paths[id(module)], int(outside[0]), module.num_embeddings)
                ) from None
        for fix, sign in _FIXES.items():
            if re.search(sign, str(error)):
                where = "The step" if module is None else f"{label(paths[id(module)])} ({type(module).__name__})"
                placement = listing(f"placement.{key}={device}" for key, device in config.placement.items())
                raise TrainkitError(
                    f"{where} failed: {one_line(error)[-300:]}. {fix.format(placement=placement)}."
                ) from error
        raise
