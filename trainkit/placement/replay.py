"""Making `torch.utils.checkpoint` work across devices, whoever calls it.

It runs a function again in the backward pass, but restores only the random generators and the autocast setting of
its positional arguments' devices. And by then, the router is no longer running.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from trainkit.base import randomness
from trainkit.internals import pytorch
from trainkit.placement.router import router

_lock = threading.RLock()  # the backward pass has a thread for each card, and they share the generators


@functools.cache
def see_checkpoints() -> None:
    pytorch.on_checkpoint(_replaying)


def _replaying(function: Callable[..., Any], preserve_random_state: bool) -> Callable[..., Any]:
    """Wrap a function so that it runs later with the present routing, random state and autocast setting."""
    if not router().frames:
        return function
    frame, latest = router().frames[-1], router().latest
    if not frame.is_single:
        router().copies.clear()  # the second run starts without them, and must choose the same devices
    devices = frame.devices if preserve_random_state else ()
    random_state = randomness.card_states(devices)
    kinds = {device.type for device in frame.devices}
    precisions = {kind: torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)}

    def again(*args: Any, **kwargs: Any) -> Any:
        with _lock, contextlib.ExitStack() as stack:
            stack.callback(randomness.restore_cards, randomness.card_states(devices), devices)
            randomness.restore_cards(random_state, devices)
            for kind, precision in precisions.items():
                stack.enter_context(torch.autocast(kind, precision))
            stack.enter_context(router().running(frame.again()))
            router().latest = latest
            return function(*args, **kwargs)

    return again
