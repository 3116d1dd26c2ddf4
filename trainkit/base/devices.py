"""What the device names of a placement mean in this process."""

import contextlib
import logging
import os
import re
import socket
import sys
from collections.abc import Mapping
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
    """The accelerators that this process sees, and those that it may use."""

    kind: str  # the type of its accelerators, if it has any
    count: int
    own: tuple[torch.device, ...]  # the accelerators dealt to this process
    simulate: SimulateConfig
    shared_host: bool = False  # other processes of the run see the same accelerators
    was_dealt: bool = False  # so its first accelerator stands in for the current one

    def resolve(self, name: str, key: str) -> torch.device:
        kind, number = _parts(name)
        if kind == "cpu":
            return CPU
        index = self._current(kind) if number is None else number
        if kind == "gpu":
            if index < len(self.own):
                return self.own[index]
            cause = f"this process has {len(self.own)} accelerators"
        elif kind == "sim" or (kind == "cuda" and self.simulate.devices):
            if not self.simulate.devices or index < self.count:
                return torch.device("sim", index)
            cause = f"only {self.count} devices are simulated"
        elif kind == self.kind and index < self.count:
            if self.shared_host and number is not None:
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

    def _current(self, kind: str) -> int:
        """What a name without a number means, as in torch."""
        if kind == "sim" or (kind == "cuda" and self.simulate.devices):
            return torch.get_device_module("sim").current_device()
        return torch.get_device_module(kind).current_device() if kind == self.kind and kind != "mps" else 0

    def on_own_card(self) -> contextlib.AbstractContextManager[Any]:
        """A process that was dealt its cards makes the first one current for a while, as NCCL and `.cuda()` expect."""
        if not (self.was_dealt and self.own) or self.own[0].type == "mps":
            return contextlib.nullcontext()
        return torch.get_device_module(self.own[0]).device(self.own[0])

    def capacity(self, device: torch.device) -> int | None:
        """An accelerator's memory in bytes, if it has a known limit."""
        if device.type == "cuda" and not self.simulate.memory:
            return torch.cuda.get_device_properties(device).total_memory
        return self.simulate.memory


def _parts(name: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"([a-z]+)(?::(\d+))?", name.strip().lower())
    return (match[1], None if match[2] is None else int(match[2])) if match else ("", None)


def _count_named(placement: Mapping[str, str], *kinds: str) -> int:
    return max(((index or 0) + 1 for kind, index in map(_parts, placement.values()) if kind in kinds), default=0)


def survey(
    placement: Mapping[str, str], simulate: SimulateConfig | None, parallel: ParallelConfig, world: World
) -> Machine:
    """Find the accelerators, start simulated ones if they are asked for, and take this process's share.

    Real accelerators are not even looked for unless the placement could use them.
    """
    strict = simulate.strict if simulate else None
    simulate = simulate or SimulateConfig()
    if simulated := simulate.devices or _count_named(placement, "sim"):
        from trainkit import sim

        sim.start(simulated, simulate.memory, strict, simulate.rates)
    elif simulate.rates:
        raise TrainkitError("simulate.rates times simulated cards, and there are none. Set simulate.devices too.")
    kinds = {_parts(name)[0] for name in {"default": "auto", **placement}.values()}
    needs_no_card = kinds <= {"cpu", "sim", "auto"} if simulated else kinds == {"cpu"} and parallel.mode != "dp"
    if needs_no_card and not simulate.devices:
        return Machine("cpu", 0, (), simulate)
    kind, count = ("sim", simulate.devices) if simulate.devices else _real_accelerators()
    if count and kind != "sim" and simulator() and (parallel.devices != [] or not kinds <= {"cpu", "auto"}):
        raise TrainkitError(
            f"This process has used simulated cards, which take the place of its {kind} devices for good. Start a new "
            "process to use a real card, or go on with simulate.devices or placement=cpu."
        )
    pool = tuple(torch.device(kind, index) for index in range(count))
    if parallel.devices != "auto":
        whole = Machine(kind, count, pool, simulate)
        listed = (f"gpu:{entry}" if isinstance(entry, int) else entry for entry in parallel.devices)
        pool = tuple(dict.fromkeys(whole.resolve(name, "parallel.devices") for name in listed))
    pool = tuple(device for device in pool if device != CPU)
    place, sharers = world.among((socket.gethostname(), world.node, _identities(pool))) if world.size > 1 else (0, 1)
    if 0 < len(pool) < sharers and kind != "sim" and parallel.devices == "auto" and kinds <= {"cpu", "auto"}:
        log.warning(
            f"{sharers} processes cannot share {len(pool)} {kind} devices, so they all work on the CPU. "
            f"To use the cards, run at most {len(pool)} processes on this machine."
        )
        pool = ()
    was_dealt = world.size > 1 or parallel.devices != "auto"
    return Machine(kind, count, _deal(pool, place, sharers), simulate, sharers > 1, was_dealt)


def for_planning(placement: Mapping[str, str], simulate: SimulateConfig) -> SimulateConfig:
    """Settings that simulate the cards which the placement names and this machine lacks."""
    wanted = _count_named(placement, "cuda", "gpu") or int(bool(simulate.memory or simulate.rates))
    if simulate.devices or not wanted or (wanted <= _real_accelerators()[1] and not (simulator() or simulate.rates)):
        return simulate
    log.info(f"Planning for simulated cards, as with simulate.devices={wanted}.")
    return replace(simulate, devices=wanted)


def _real_accelerators() -> tuple[str, int]:
    for kind in ("cuda", "xpu", "mps"):
        module = getattr(torch, kind)
        if module.is_available():
            return kind, module.device_count()
    return "cpu", 0


def _identities(pool: tuple[torch.device, ...]) -> list[str]:
    """Tell physical cards apart. A launcher may show each process only its own, which is then always cuda:0."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [
        str(torch.cuda.get_device_properties(card).uuid) if card.type == "cuda" else f"{card} of {visible}"
        for card in pool
    ]


def _deal(pool: tuple[torch.device, ...], place: int, sharers: int) -> tuple[torch.device, ...]:
    """The accelerators of the process at this place, among those that see the same pool."""
    share = len(pool) // sharers
    if share or not pool:
        return pool[place * share : (place + 1) * share]
    shortage = f"{sharers} processes have only {len(pool)} accelerators between them"
    if pool[0].type != "sim":
        raise TrainkitError(f"{shortage}. Lower parallel.processes, or set parallel.devices=[] to use none.")
    log.warning(f"{shortage}. Simulated devices can be shared, but real cards cannot.")
    return (pool[place % len(pool)],)


def simulator() -> Any:
    """The simulator's module, if this process has started it."""
    module = sys.modules.get("trainkit.sim")
    return module if module and module.counters.count else None


def peak_bytes(device: torch.device) -> int:
    module = torch.get_device_module(device)
    return module.max_memory_allocated(device) if hasattr(module, "max_memory_allocated") else 0
