"""Which machines a job really runs on, and whether they can hold it."""

import contextlib
import logging
import socket
from pathlib import Path
from typing import NamedTuple

from trainkit.base import memory
from trainkit.base.world import World
from trainkit.errors import TrainkitError, listing, size

log = logging.getLogger(__name__)


class _Member(NamedTuple):
    kernel: str  # containers on one machine have their own names, but one kernel
    name: str
    node: int
    limits: dict[int, int]


class Hosts:
    def __init__(self, world: World) -> None:
        self.world, kernel = world, socket.gethostname()
        with contextlib.suppress(OSError):
            kernel = Path("/proc/sys/kernel/random/boot_id").read_text()
        limits = memory.limits()
        self._members = world.gather(_Member(kernel, socket.gethostname(), world.node, limits))
        self._under: dict[tuple[str, int], list[int]] = {}  # the ranks that each limit applies to
        for rank, member in enumerate(self._members):
            for group in member.limits:
                self._under.setdefault((member.kernel, group), []).append(rank)
        self.neighbours = len(self._under[kernel, min(limits, key=limits.__getitem__)])

    def announce(self) -> None:
        for ranks in (ranks for (_, group), ranks in self._under.items() if not group):
            members = [self._members[rank] for rank in ranks]
            name, rooms = members[0].name, dict.fromkeys(size(min(each.limits.values())) for each in members)
            log.info(f"Host {name}: ranks {listing(ranks, 64)}, {listing(rooms)} of memory")
            if len(nodes := sorted({each.node for each in members})) > 1:
                log.warning(
                    f"NODES {listing(nodes)} ARE ALL THE SAME HOST, {name}. "
                    "They share its memory and cores, so more of them only make the job slower and larger. "
                    "Check how the launcher assigns machines."
                )

    def require_room(self, needed: int) -> None:
        """Refuse a job that exceeds a host's or container's memory. `needed` is this rank's estimate."""
        needs = self.world.gather(needed)
        for (_, group), ranks in self._under.items():
            first = self._members[ranks[0]]
            if (total := sum(needs[rank] for rank in ranks)) > first.limits[group]:
                who = f"The {len(ranks)} ranks" if len(ranks) > 1 else f"Rank {ranks[0]}"
                raise TrainkitError(
                    f"{who} on {first.name} would need about {size(total)} of memory, but it allows "
                    f"{size(first.limits[group])}. Lower parallel.processes, spread the job over more machines, or "
                    "shard large tables with tables.modules."
                )
