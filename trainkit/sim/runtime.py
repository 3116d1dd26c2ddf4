"""`torch.sim`: the counterpart of `torch.cuda`."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch

from trainkit.sim import generators, races, streams
from trainkit.sim.counters import counters

_thread = threading.local()
_initialized = True  # torch.utils.checkpoint asks, before it saves a card's random state


def indexed(where: Any) -> torch.device:
    index = where if isinstance(where, int) else torch.device(where).index
    index = current_device() if index is None else index
    if index >= counters.count:
        raise RuntimeError(f"sim error: invalid device ordinal {index}")
    return torch.device("sim", index)


def current_device() -> int:
    return getattr(_thread, "index", 0)


def set_device(where: Any) -> None:
    _thread.index = indexed(where).index


@contextlib.contextmanager
def device(where: Any) -> Iterator[None]:
    previous, _thread.index = current_device(), indexed(where).index
    try:
        yield
    finally:
        _thread.index = previous


def device_count() -> int:
    return counters.count


def is_available() -> bool:
    return True


is_initialized = is_available


def _is_in_bad_fork() -> bool:
    return False


def synchronize(where: Any = None) -> None:
    counters.syncs += 1
    streams.wait(indexed("sim" if where is None else where).index)


class Event:
    def __init__(self, stream: "Stream") -> None:
        self._card, self._moment, self.follows = stream.card, streams.now(), stream.timeline.now()

    def synchronize(self) -> None:
        streams.wait(self._card, self._moment)


class Stream:
    def __init__(self, where: Any) -> None:
        self.card, self.timeline = indexed(where).index, races.Timeline()

    def record_event(self) -> Event:
        return Event(self)

    def wait_event(self, event: Event) -> None:
        self.timeline.wait_for(event.follows)

    def wait_stream(self, other: "Stream") -> None:
        self.wait_event(other.record_event())

    def synchronize(self) -> None:
        synchronize(self.card)


_default_stream = functools.cache(Stream)


def current_stream(where: Any = None) -> Stream:
    card, chosen = indexed("sim" if where is None else where).index, getattr(_thread, "stream", None)
    return chosen if chosen and chosen.card == card else _default_stream(card)


@contextlib.contextmanager
def stream(chosen: Stream) -> Iterator[None]:
    previous, _thread.stream = getattr(_thread, "stream", None), chosen
    counters.has_side_streams = True
    try:
        yield
    finally:
        _thread.stream = previous


def max_memory_allocated(where: Any = "sim") -> int:
    return counters.peak[indexed(where).index]


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def has_own_generator() -> bool:
    return counters.strict


def manual_seed_all(seed: int) -> None:
    generators.seed_all(seed)


def get_rng_state(where: Any = "sim") -> torch.Tensor:
    return generators.of(indexed(where).index).get_state()


def set_rng_state(state: torch.Tensor, where: Any = "sim") -> None:
    generators.set_state(indexed(where).index, state)
