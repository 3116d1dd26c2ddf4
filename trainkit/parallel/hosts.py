"""Which machines a job really runs on, and whether they can hold it."""

import contextlib
import logging
import socket
from pathlib import Path

from trainkit.base import memory
from trainkit.base.world import World
from trainkit.errors import TrainkitError, listing, size

log = logging.getLogger(__name__)


class Hosts:
    def __init__(self, world: World) -> None:
        self.world = world
        identity = socket.gethostname()
        with contextlib.suppress(OSError):  # containers on one machine have their own names, but one kernel
            identity = Path("/proc/sys/kernel/random/boot_id").read_text()
        self.members = world.gather((identity, socket.gethostname(), world.node, memory.limit()))
        self.ranks: dict[str, list[int]] = {}
        for rank, (host, *_) in enumerate(self.members):
            self.ranks.setdefault(host, []).append(rank)
        self.neighbours = len(self.ranks[identity])

    def announce(self) -> None:
        for ranks in self.ranks.values():
            _, name, _, room = self.members[ranks[0]]
            log.info(f"Host {name}: ranks {listing(ranks, 64)}, {size(room)} of memory")
            if len(nodes := sorted({self.members[rank][2] for rank in ranks})) > 1:
                log.warning(
                    f"NODES {listing(nodes)} ARE ALL THE SAME HOST, {name}. "
                    "They share its memory and cores, so more of them only make the job slower and larger. "
                    "Check how the launcher assigns machines."
                )

    def require_room(self, needed: int) -> None:
        """`needed` is this rank's estimate of its host memory."""
        needs = self.world.gather(needed)
        for ranks in self.ranks.values():
            _, name, _, room = self.members[ranks[0]]
            if (total := sum(needs[rank] for rank in ranks)) > room:
                raise TrainkitError(
                    f"The {len(ranks)} ranks on {name} need about {size(total)} of memory, but it allows {size(room)}. "
                    "Lower parallel.processes, spread the job over more machines, or shard large tables with "
                    "tables.modules."
                )
