"""The processes of a job, and the few things that they tell each other outside of gradients."""

import pickle
from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from trainkit.base.wires import Wires, connect
from trainkit.errors import TrainkitError

T = TypeVar("T")
_SMALL = 2048  # bytes


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    node: int = 0
    timeout: timedelta | None = None  # for any one exchange
    group: Any = None  # the process group, if it is not the default one
    wires: Wires | None = None

    def wired(self) -> "World":
        """The same world, with a quicker way for small messages if there is one. Every process calls this."""
        assert self.timeout
        return replace(self, wires=connect(self.rank, self.gather, self.timeout.total_seconds()))

    def apart(self) -> "World":
        """The same processes, in a group of their own, whose exchanges may overlap with this one's."""
        if self.size == 1:
            return self
        return replace(self, group=dist.new_group(backend="gloo", timeout=self.timeout), wires=None).wired()

    def exchange(self, sent: Any, received: Any) -> None:
        """Fill a buffer with every rank's bytes, in one round. gloo's all_gather and all_reduce take many."""
        sent, received = memoryview(sent).cast("B"), memoryview(received).cast("B")
        if self.wires:
            self.wires.exchange(sent, received)
        else:
            target, source = (torch.frombuffer(e, dtype=torch.uint8) for e in (received, bytearray(sent) * self.size))
            dist.all_to_all_single(target, source, group=self.group)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank. It takes one round if all are small."""
        if self.size == 1:
            return [value]
        packed, received = pickle.dumps(value), bytearray(_SMALL * self.size)
        self.exchange((packed if len(packed) <= _SMALL else b"").ljust(_SMALL, b"\0"), received)
        parts = [received[start : start + _SMALL] for start in range(0, len(received), _SMALL)]
        if not all(each[0] for each in parts):
            dist.all_gather_object(parts, packed, self.group)
        return list(map(pickle.loads, parts))

    def among(self, key: object) -> tuple[int, int]:
        """This rank's place among those with the same key, and their number."""
        if self.timeout is None:  # a world that is only planned for
            return self.local_rank, self.local_size
        keys = self.gather(key)
        return keys[: self.rank].count(key), keys.count(key)

    def sum(self, *values: float) -> list[float]:
        return list(values) if self.size == 1 else list(map(sum, self.columns(*values)))

    def columns(self, *values: float) -> list[list[float]]:
        """For each of a few numbers, every rank's."""
        if self.size == 1:
            return [[each] for each in values]
        sent = array("d", values)
        self.exchange(sent, received := sent * self.size)
        return [received[index :: len(values)].tolist() for index in range(len(values))]

    def together(self, action: Callable[[], T]) -> list[T]:
        """Run an action on every rank and gather the results. Bad input on one rank is an error on all."""
        if self.size == 1:
            return [action()]
        try:
            outcome: Any = action()
        except TrainkitError as error:
            outcome = error
        outcomes = self.gather(outcome)
        for each in outcomes:
            if isinstance(each, TrainkitError):
                raise each
        return outcomes

    def first(self, action: Callable[[], T]) -> T:
        """Run an action on rank 0, and give its result to all."""
        results: list[Any] = self.together(lambda: action() if self.rank == 0 else None)
        return results[0]

    def share(self, count: int, rank: int | None = None) -> range:
        """A rank's part of `count` things in a row."""
        return share(count, self.rank if rank is None else rank, self.size)


def share(count: int, index: int, parts: int) -> range:
    """One of `parts` even runs. The first runs are the longer ones."""
    each, extra = divmod(count, parts)
    start = index * each + min(index, extra)
    return range(start, start + each + (index < extra))
