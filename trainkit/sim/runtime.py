"""`torch.sim`: the counterpart of `torch.cuda`. Simulated devices draw from the CPU's random generator."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from trainkit.sim.ledger import ledger

_thread = threading.local()


def indexed(where: Any) -> torch.device:
    index = where if isinstance(where, int) else torch.device(where).index
    index = current_device() if index is None else index
    if index >= ledger.count:
        raise RuntimeError(f"sim error: invalid device ordinal {index}")
    return torch.device("sim", index)


def current_device() -> int:
    return getattr(_thread, "index", 0)


@contextlib.contextmanager
def device(where: Any) -> Iterator[None]:
    previous, _thread.index = current_device(), indexed(where).index
    try:
        yield
    finally:
        _thread.index = previous


def device_count() -> int:
    return ledger.count


def is_available() -> bool:
    return True


is_initialized = is_available


def _is_in_bad_fork() -> bool:
    return False


def synchronize(where: Any = None) -> None:
    ledger.syncs += 1


def max_memory_allocated(where: Any = "sim") -> int:
    return ledger.peak[indexed(where).index]


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def manual_seed_all(seed: int) -> None:
    """`torch.manual_seed` has seeded the shared generator already."""


def get_rng_state(where: Any = None) -> torch.Tensor:
    return torch.get_rng_state()


def set_rng_state(state: torch.Tensor, where: Any = None) -> None:
    torch.set_rng_state(state)
