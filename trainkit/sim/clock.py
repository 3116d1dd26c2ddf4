"""Simulated time, under `simulate.rates`. It shows the shape of a schedule, not the speed of a card.

The host has a timeline, and so has each stream and each direction between two devices. The host launches work and goes
on. The work starts once it is launched and its stream and links are free.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import torch

from trainkit.config.schema import RatesConfig

QUEUE_LENGTH = 1024  # launches that a stream holds, about as in CUDA


class Traffic(NamedTuple):
    source: torch.device
    destination: torch.device
    bytes: int


class Clock:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.reset(None)

    def reset(self, rates: RatesConfig | None) -> None:
        """Without rates, no time passes."""
        self.rates, self.host = rates, 0.0
        self.free_at: dict[Hashable, float] = defaultdict(float)  # by stream, and by pair of devices
        self._queued: dict[Hashable, deque[float]] = defaultdict(deque)  # the end of each launch, by stream

    def launch(self, streams: Sequence[Hashable], seconds: float, traffic: Sequence[Traffic]) -> None:
        """Queue work on the first of these streams. It holds all of them, and the links that it uses."""
        if self.rates is None:
            return
        links: dict[Hashable, float] = defaultdict(float)
        for source, destination, length in traffic:
            links[source, destination] += length / self.rates.link
        with self._lock:
            queue, held = self._queued[streams[0]], [*streams, *links]
            if len(queue) == QUEUE_LENGTH:
                self.host = max(self.host, queue.popleft())
            self.host += self.rates.launch
            start = max(self.host, *(self.free_at[timeline] for timeline in held))
            end = start + max([seconds, *links.values()])
            queue.append(end)
            self.free_at.update(dict.fromkeys(held, end))

    def hold(self, stream: Hashable, until: float) -> None:
        """Later work on the stream starts no sooner than this."""
        self.free_at[stream] = max(self.free_at[stream], until)

    def wait(self, moments: Iterable[float]) -> None:
        """The host waits until the last of these."""
        self.host = max([self.host, *moments])

    def end(self) -> float:
        """When all that has been launched will be done."""
        return max([self.host, *self.free_at.values()])


clock = Clock()
