"""Time, memory and traffic of the training steps, leaving out start-up, validation and saving."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any

import torch

from trainkit.base import devices, memory
from trainkit.base.world import World
from trainkit.errors import size
from trainkit.report.summary import Summary
from trainkit.report.text import rate

log = logging.getLogger(__name__)


class Gauges:
    def __init__(self, used: Sequence[torch.device], watch: memory.PeakWatch) -> None:
        self.accelerators = [device for device in used if device != devices.CPU]
        self.watch = watch
        self._simulator = devices.simulator() if any(device.type == "sim" for device in used) else None
        self._outside = self._simulated()  # what the steps did not cause
        self.restart()

    def restart(self) -> None:
        self.samples, self.waited = 0, 0.0
        self._origin = perf_counter()
        self._last = 0.0, 0, 0.0

    def _simulated(self) -> dict[str, Any]:
        """The simulator's counts of transfers so far, and its time if it has a clock."""
        if self._simulator is None:
            return {}
        clock = self._simulator.clock
        return self._simulator.counters.transfers() | ({"seconds": clock.end()} if clock.rates else {})

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        start, before = perf_counter(), self._simulated()
        try:
            yield
        finally:
            self._origin += perf_counter() - start
            for name, count in self._simulated().items():
                self._outside[name] += count - before[name]

    def read(self) -> tuple[dict[str, float], str]:
        """Values since the last reading, and the same in words."""
        now = perf_counter() - self._origin, self.samples, self.waited
        (seconds, samples, waited), self._last = ((new - old for new, old in zip(now, self._last, strict=True)), now)
        private, cache = memory.usage()
        speed, wait = samples / seconds, waited / seconds
        values = {
            "speed/samples_per_second": speed,
            "speed/data_wait": wait,
            "memory/cpu_private": private,
            "memory/cpu_file_cache": cache,
        }
        values |= {f"memory/{device}": devices.peak_bytes(device) for device in self.accelerators}
        return (
            values,
            f"{rate(speed)} samples/s  data wait {wait:.0%}  private memory {size(private)}  file cache {size(cache)}",
        )

    def summary(self, world: World) -> Summary:
        speed = self.samples / (perf_counter() - self._origin)
        peaks: dict[str, int] = {}
        for own in world.gather(
            {"cpu": self.watch.peak(), **{str(card): devices.peak_bytes(card) for card in self.accelerators}}
        ):
            peaks |= {name: max(count, peaks.get(name, 0)) for name, count in own.items()}
        transfers = {name: count - self._outside[name] for name, count in self._simulated().items()}
        summary: Summary = {"samples_per_second": speed, "processes": world.size, "peak_bytes": peaks}
        if "seconds" in transfers:
            summary["simulated_seconds"] = seconds = max(world.gather(transfers.pop("seconds")))
            log.info(f"Simulated time: {seconds:.4g} s. It shows the shape of the schedule, not the speed of a card.")
        return summary | {"transfers": transfers} if transfers else summary
