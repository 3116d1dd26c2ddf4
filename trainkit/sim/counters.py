"""The settings of the simulated devices, and their counts of memory, copies and syncs."""

import threading
from collections import Counter

import torch

from trainkit.errors import size


class Counters:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.count = 0
        self.capacity: int | None = None
        self.strict = False
        self.most_registered: int | None = None  # bytes; the host refuses to register more at once
        self.used: Counter[int] = Counter()
        self.peak: Counter[int] = Counter()
        self.copies: Counter[tuple[str, str]] = Counter()  # by (source, destination)
        self.bytes: Counter[tuple[str, str]] = Counter()
        self.syncs = 0
        self.has_side_streams = False  # until then, there can be no races to look for

    def reset(self, count: int, capacity: int | None) -> None:
        """Tensors that are still alive stay usable, but are no longer counted."""
        self.count, self.capacity = max(count, self.count), capacity
        self.used, self.peak = Counter(), Counter()
        self.copies, self.bytes, self.syncs = Counter(), Counter(), 0
        self.has_side_streams = False

    def transfers(self) -> dict[str, int]:
        return {"copies": self.copies.total(), "bytes": self.bytes.total(), "syncs": self.syncs}

    def copied(self, source: torch.device, destination: torch.device, count: int) -> None:
        with self.lock:
            self.copies[str(source), str(destination)] += 1
            self.bytes[str(source), str(destination)] += count


counters = Counters()


class Allocation:
    """Holds bytes of a device for as long as it lives."""

    def __init__(self, index: int, count: int) -> None:
        self.used = counters.used
        self.lock = counters.lock
        self.index = index
        self.count = 0
        with self.lock:
            if counters.capacity is not None and self.used[index] + count > counters.capacity:
                raise torch.OutOfMemoryError(
                    f"sim:{index} out of memory. Tried to allocate {size(count)}, "
                    f"with {size(self.used[index])} of {size(counters.capacity)} in use."
                )
            self.count = count
            self.used[index] += count
            counters.peak[index] = max(counters.peak[index], self.used[index])

    def __del__(self) -> None:
        with self.lock:
            self.used[self.index] -= self.count
