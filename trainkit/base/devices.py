"""What the device names of a placement mean in this process."""

import logging
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from trainkit.base.world import World
from trainkit.config.schema import ParallelConfig, SimulateConfig
from trainkit.errors import TrainkitError

log = logging.getLogger(__name__)
CPU = torch.device("cpu")
_REHEARSE = "To rehearse without the hardware, set simulate.devices={}; otherwise name a device that is there."


@dataclass(frozen=True)
class Machine:
    kind: str  # the type of its accelerators, if it has any
    count: int
    own: tuple[torch.device, ...]  # the accelerators dealt to this process
    simulate: SimulateConfig
    shared_host: bool = False

    def resolve(self, name: str, key: str) -> torch.device:
        match = re.fullmatch(r"([a-z]+)(?::(\d+))?", name.strip().lower())
        kind, index = (match[1], int(match[2] or 0)) if match else ("", 0)
        if kind == "cpu":
            return CPU
        if kind == "gpu":
            if index < len(self.own):
                return self.own[index]
            cause = f"this process has {len(self.own)} accelerators"
        elif kind == "sim" or (kind == "cuda" and self.simulate.devices):
            if not self.simulate.devices or index < self.count:
                return torch.device("sim", index)
            cause = f"only {self.count} devices are simulated"
        elif kind == self.kind and index < self.count:
            if self.shared_host:
                raise TrainkitError(
                    f"{key}={name} would put every process of this machine on one card. "
                    "Write gpu:0, which is each process's own first card."
                )
            return torch.device(kind, index)
        elif kind in ("cuda", "mps", "xpu", self.kind):
            cause = f"this machine has {self.count if kind == self.kind else 0} {kind} devices"
        else:
            raise TrainkitError(f"{key}={name} is not a device. Use cpu, auto, gpu:N, cuda:N, mps or sim:N.")
        raise TrainkitError(f"{key}={name}, but {cause}. {_REHEARSE.format(max(index, self.count) + 1)}")

    def capacity(self, device: torch.device) -> int | None:
        """An accelerator's memory in bytes, if it has a known limit."""
        if device.type == "cuda" and not self.simulate.memory:
            return torch.cuda.get_device_properties(device).total_memory
        return self.simulate.memory


def survey(names: Iterable[str], simulate: SimulateConfig, parallel: ParallelConfig, world: World) -> Machine:
    """Find the accelerators, start simulated ones if they are asked for, and take this process's share."""
    named = [int(m[1] or 0) + 1 for name in names if (m := re.fullmatch(r"sim(?::(\d+))?", name.strip().lower()))]
    if simulate.devices or named:
        from trainkit import sim

        sim.start(simulate.devices or max(named), simulate.memory)
    kind, count = ("sim", simulate.devices) if simulate.devices else _real_accelerators()
    pool = tuple(torch.device(kind, index) for index in range(count))
    if parallel.devices != "auto":
        whole = Machine(kind, count, pool, simulate)
        listed = (f"gpu:{each}" if isinstance(each, int) else each for each in parallel.devices)
        pool = tuple(dict.fromkeys(whole.resolve(name, "parallel.devices") for name in listed))
    own = _deal(tuple(device for device in pool if device != CPU), world)
    if own and own[0].type == "cuda":
        torch.cuda.set_device(own[0])
    return Machine(kind, count, own, simulate, shared_host=world.local_size > 1)


def for_planning(names: Iterable[str], simulate: SimulateConfig) -> SimulateConfig:
    """A plan may be for cards that this machine lacks."""
    named = [int(m[1] or 0) + 1 for name in names if (m := re.fullmatch(r"(?:cuda|gpu)(?::(\d+))?", name))]
    wanted = max(named, default=int(bool(simulate.memory)))
    if simulate.devices or wanted <= _real_accelerators()[1]:
        return simulate
    log.info(f"Planning for simulated cards, as with simulate.devices={wanted}.")
    return replace(simulate, devices=wanted)


def _real_accelerators() -> tuple[str, int]:
    for kind in ("cuda", "xpu", "mps"):
        module = getattr(torch, kind)
        if module.is_available():
            return kind, module.device_count()
    return "cpu", 0


def _deal(pool: tuple[torch.device, ...], world: World) -> tuple[torch.device, ...]:
    each = len(pool) // world.local_size
    if each or not pool:
        return pool[world.local_rank * each : (world.local_rank + 1) * each]
    shortage = f"{world.local_size} processes have only {len(pool)} accelerators between them"
    if pool[0].type != "sim":
        raise TrainkitError(f"{shortage}. Lower parallel.processes, or set parallel.devices=[] to use none.")
    log.warning(f"{shortage}. Simulated devices can be shared, but real cards cannot.")
    return (pool[world.local_rank % len(pool)],)


def simulator() -> Any:
    """The simulator's module, if this process has started it."""
    return sys.modules.get("trainkit.sim")


def peak_bytes(device: torch.device) -> int:
    module = torch.get_device_module(device)
    return module.max_memory_allocated(device) if hasattr(module, "max_memory_allocated") else 0
