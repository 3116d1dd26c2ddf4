"""The global random generators of Python, NumPy and torch, handled as one."""

import contextlib
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from trainkit.internals.numpy import save_global_generator


def _mix(numbers: tuple[int, ...]) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def seed_all(seed: int, *more: int) -> None:
    """Seed all generators. Given one number, torch draws what it would after `torch.manual_seed(seed)`."""
    seed = _mix((seed, *more)) if more else seed
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def has_own_generator(device: torch.device) -> bool:
    return torch.get_device_module(device).has_own_generator() if device.type == "sim" else device.type != "cpu"


def card_states(devices: Iterable[torch.device]) -> dict[str, torch.Tensor]:
    return {str(card): torch.get_device_module(card).get_rng_state(card) for card in filter(has_own_generator, devices)}


def restore_cards(saved: Mapping[str, torch.Tensor], devices: Iterable[torch.device]) -> None:
    for device in filter(has_own_generator, devices):
        if str(device) in saved:
            torch.get_device_module(device).set_rng_state(saved[str(device)], device)


def state(devices: Iterable[torch.device] = ()) -> dict[str, Any]:
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
        "devices": card_states(devices),
    }


def restore(saved: dict[str, Any], devices: Iterable[torch.device] = ()) -> None:
    random.setstate(saved["python"])
    np.random.set_state(saved["numpy"])
    torch.set_rng_state(saved["torch"])
    restore_cards(saved["devices"], devices)


@contextlib.contextmanager
def preserved(devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """Restore the random generators at the end of the block."""
    devices = list(devices)
    saved = state(devices)
    try:
        yield
    finally:
        restore(saved, devices)


@contextlib.contextmanager
def seeded(*numbers: int) -> Iterator[None]:
    """Seed the host's generators from these numbers, and restore them at the end of the block."""
    python, host, restore_numpy = random.getstate(), torch.get_rng_state(), save_global_generator()
    try:
        seed = _mix(numbers)
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        yield
    finally:
        random.setstate(python)
        torch.set_rng_state(host)
        restore_numpy()
