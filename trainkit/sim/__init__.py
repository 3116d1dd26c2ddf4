"""Simulated accelerators, `sim:N`: real numbers, CUDA's device errors, a memory limit, counters and a clock.

A simulated tensor is a plain tensor of torch's spare backend, whose storage points at CPU bytes. The backend
rests on private torch interfaces, stays for the life of the process, and takes the place of a real
accelerator, so this package is imported only when a run asks for it.
"""

import gc

import torch

from trainkit.config.schema import RatesConfig
from trainkit.errors import TrainkitError
from trainkit.sim import backend, streams
from trainkit.sim.clock import clock
from trainkit.sim.counters import counters
from trainkit.sim.kernel import as_one_kernel, for_interpreter
from trainkit.sim.link import register
from trainkit.sim.sharding import support_fully_shard
from trainkit.sim.streams import pinned_like

__all__ = [
    "as_one_kernel",
    "clock",
    "counters",
    "for_interpreter",
    "pinned_like",
    "register",
    "start",
    "support_fully_shard",
]


def start(count: int, memory: int | None = None, strict: bool | None = None, rates: RatesConfig | None = None) -> None:
    """Offer `count` devices of `memory` bytes each, with all counters at zero. `strict=None` leaves that as it is."""
    if torch.cuda.is_initialized():
        raise TrainkitError(
            "Simulated devices cannot share a process with CUDA, which is already in use. "
            "Start a new process, or drop simulate.devices and sim:N."
        )
    backend.install()
    if any(counters.used.values()):
        gc.collect()  # an earlier run's tensors
    streams.reset()
    counters.reset(count, memory)
    clock.reset(rates)
    if strict is not None:
        counters.strict = strict
