"""`torch.sim`: the counterpart of `torch.cuda`."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch

from trainkit.sim import generators, races, streams
from trainkit.sim.clock import clock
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
    card = indexed("sim" if where is None else where).index
    counters.syncs += 1
    streams.wait(card)
    clock.wait(moment for timeline, moment in clock.free_at.items() if getattr(timeline, "card", None) == card)


class Event:
    def record(self, stream: "Stream | None" = None) -> None:
        stream = stream or current_stream()
        self._card, self._ticket = stream.card, streams.now()
        self.follows, self.time = stream.order.now(), clock.free_at[stream]

    def synchronize(self) -> None:
        streams.wait(self._card, self._ticket)
        clock.wait([self.time])


class Stream:
    def __init__(self, where: Any = "sim", priority: int = 0) -> None:
        self.card, self.order = indexed(where).index, races.Order()

    def record_event(self) -> Event:
        event = Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        self.order.wait_for(event.follows)
        clock.hold(self, event.time)

    def wait_stream(self, other: "Stream") -> None:
        self.wait_event(other.record_event())

    def synchronize(self) -> None:
        counters.syncs += 1
        self.record_event().synchronize()


_default_stream = functools.cache(Stream)


def _chosen_streams() -> dict[int, Stream | None]:
    """This thread's current stream on each card, where that is not the default one."""
    return vars(_thread).setdefault("streams", {})


def current_stream(where: Any = None) -> Stream:
    card = indexed("sim" if where is None else where).index
    return _chosen_streams().get(card) or _default_stream(card)


@contextlib.contextmanager
def stream(chosen: Stream) -> Iterator[None]:
    current = _chosen_streams()
    previous, current[chosen.card] = current.get(chosen.card), chosen
    counters.has_side_streams = True
    try:
        yield
    finally:
        current[chosen.card] = previous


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
