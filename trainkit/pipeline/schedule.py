"""One forward, one backward: the order of passes that keeps all cards busy.

A launch does not wait for the card, so one host thread can feed them all. Each forward pass is launched whole and in
order. After forward pass i comes backward pass i on the last card, i - 1 on the card before it, and so on.
"""

import functools
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import torch

from trainkit.engine.passes import Backward, Forward
from trainkit.pipeline.crossing import cross
from trainkit.pipeline.flight import Flight
from trainkit.placement.router import router

log = logging.getLogger(__name__)
_MOST_STAGES = 256  # a thread is started only for a micro-batch in flight


class Collector(Protocol):
    """Something that keeps gradients for itself, but only during the trainer's own backward pass."""

    collecting: bool


class Pipeline:
    """A `PassOrder`."""

    def __init__(self, kind: str, trained_devices: int, collectors: Sequence[Collector]) -> None:
        """`kind` is the cards' type of device. `trained_devices` counts the devices that have trainable weights."""
        runtime, self._trained_devices = torch.get_device_module(kind), trained_devices
        self._threads = ThreadPoolExecutor(_MOST_STAGES, "backward", runtime.set_device, (runtime.current_device(),))
        self._collectors = collectors
        self._flights: list[Flight] = []  # the oldest first
        self._has_warned = False

    def __call__(self, micro_batches: int, forward: Forward, backward: Backward) -> None:
        try:
            for index in range(micro_batches):
                with router().copying_with(cross):
                    self._add(Flight(forward(index), functools.partial(backward, index), self._threads))
                self._advance(self._flights)
            self._drain(self._flights)
        finally:
            while self._flights:
                self._flights.pop().cancel()

    def close(self) -> None:
        self._threads.shutdown()

    def _add(self, flight: Flight) -> None:
        earlier, self._flights = self._flights, [*self._flights, flight]
        if (
            earlier and earlier[-1].lags != flight.lags
        ):  # or it could overtake them, and gradients would add up otherwise
            self._drain(earlier)
        is_one_stage = max(len(flight.lags), self._trained_devices) > 1 and not any(flight.lags.values())
        if is_one_stage and not self._has_warned:
            self._has_warned = True
            log.warning(
                "parallel.pipeline: a micro-batch has a single stage, so it cannot overlap with others. Its forward "
                "pass returns to the first device, or crosses inside a reentrant checkpoint. Place the modules in the "
                "order that they run, as placement=auto does, and give checkpoints use_reentrant=False."
            )

    def _advance(self, flights: list[Flight]) -> None:
        """Take each flight through its next stage."""
        for flight in flights:
            if not flight.is_done:
                self._set_collecting(True)
                try:
                    flight.advance()
                finally:
                    self._set_collecting(False)
        self._flights = [flight for flight in self._flights if not flight.is_done]

    def _drain(self, flights: list[Flight]) -> None:
        while not all(flight.is_done for flight in flights):
            self._advance(flights)

    def _set_collecting(self, is_collecting: bool) -> None:
        for collector in self._collectors:
            collector.collecting = is_collecting
