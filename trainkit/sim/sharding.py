"""What torch's `fully_shard` needs of a card, beyond streams and events."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainkit.sim import runtime
from trainkit.sim.counters import Allocation
from trainkit.sim.storage import on_host
from trainkit.sim.streams import GARBAGE


@functools.cache
def support_fully_shard() -> None:
    """Call this before sharding a module that is on a simulated card."""
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_param, _fsdp_param_group

    for module in (_fsdp_param, _fsdp_param_group):
        for name, is_held in (("alloc_storage", True), ("free_storage", False)):
            if name in vars(module):
                setattr(module, name, functools.partial(_resize, getattr(module, name), is_held))
    if "record_grad_output_stream" in vars(_fsdp_collectives):  # it wants a real stream, and does nothing under CUDA
        vars(_fsdp_collectives)["record_grad_output_stream"] = lambda buffer, stream: None
    torch.accelerator.current_stream = functools.partial(_current_stream, torch.accelerator.current_stream)


def _resize(torchs_own: Callable[[Tensor], None], is_held: bool, tensor: Tensor) -> None:
    """A simulated storage cannot change its size. A freed one is filled with garbage, and no longer counted."""
    if tensor.device.type != "sim":
        return torchs_own(tensor)
    storage = tensor.untyped_storage()
    vars(storage).pop("allocation", None)
    if is_held:
        vars(storage)["allocation"] = Allocation(tensor.device.index, storage.nbytes())
    else:
        on_host(tensor.detach()).untyped_storage().fill_(GARBAGE)  # type: ignore[attr-defined]


def _current_stream(torchs_own: Callable[..., Any], *args: Any) -> Any:
    """In one place, `fully_shard` has the accelerator's stream wait for an event of the card's own module."""
    is_for_sharding = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.distributed.fsdp")
    return runtime.current_stream(*args) if is_for_sharding else torchs_own(*args)
