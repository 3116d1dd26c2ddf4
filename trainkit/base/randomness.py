"""The global random generators of Python, NumPy and torch, handled as one."""

import contextlib
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch


def _mix(numbers: tuple[int, ...]) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def seed_all(seed: int, *more: int) -> None:
    """With one number, torch draws what it draws after `torch.manual_seed(seed)`."""
    seed = _mix((seed, *more)) if more else seed
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def _with_own_generator(devices: Iterable[torch.device]) -> list[torch.device]:
    return [device for device in devices if device.type not in ("cpu", "sim")]


def state(devices: Iterable[torch.device] = ()) -> dict[str, Any]:
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
        "devices": {str(d): torch.get_device_module(d).get_rng_state(d) for d in _with_own_generator(devices)},
    }


def restore(saved: dict[str, Any], devices: Iterable[torch.device] = ()) -> None:
    random.setstate(saved["python"])
    np.random.set_state(saved["numpy"])
    torch.set_rng_state(saved["torch"])
    for device in _with_own_generator(devices):
        if str(device) in saved["devices"]:
            torch.get_device_module(device).set_rng_state(saved["devices"][str(device)], device)


@contextlib.contextmanager
def preserved(devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """Whatever is drawn inside leaves no trace outside."""
    devices = list(devices)
    saved = state(devices)
    try:
        yield
    finally:
        restore(saved, devices)


@contextlib.contextmanager
def seeded(*numbers: int) -> Iterator[None]:
    """Draws on the host depend only on these numbers, and leave no trace outside."""
    with preserved():
        seed = _mix(numbers)
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        yield
