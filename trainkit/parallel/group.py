"""Joining the process group, whether torchrun or trainkit started the processes."""

import contextlib
import datetime
import gc
import hashlib
import itertools
import os
import re
from collections.abc import Iterator

import torch.distributed as dist

from trainkit.base.world import World
from trainkit.internals import pytorch

_JOBS = itertools.count()


@contextlib.contextmanager
def joined(timeout: float, store_file: str | None = None) -> Iterator[World]:
    """Ranks talk over gloo. DDP adds a NCCL group for CUDA."""
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"
    rank, size, local_rank, local_size, node = (int(os.environ.get(name, "SIZE" in name)) for name in names)
    limit = datetime.timedelta(seconds=timeout)
    world = World(rank, size, local_rank, local_size, node, limit)
    if world.size == 1:
        yield world
        return
    patient = max(limit, datetime.timedelta(minutes=5))  # processes start at different speeds
    store, *_ = next(
        dist.rendezvous(f"file://{store_file}" if store_file else "env://", world.rank, world.size, timeout=patient)
    )
    # torchrun's store outlives restarts, and a script may call `trainkit.run` more than once.
    store = dist.PrefixStore(f"trainkit/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_JOBS)}", store)
    _meet(store, "arrived", world, patient)
    dist.init_process_group("gloo", store=store, rank=world.rank, world_size=world.size, timeout=limit)
    yield world
    # No rank may close its connections while another still reads. The last word goes through the store, and the groups
    # are collected now, because a gloo thread that is still busy when Python shuts down aborts the process.
    _meet(store, "finished", world, patient)
    _meet(store, "leaving", world, patient, waits=world.rank == 0)  # it may be the store's host
    dist.destroy_process_group()
    gc.collect()


def _meet(store: dist.Store, point: str, world: World, timeout: datetime.timedelta, waits: bool = True) -> None:
    store.set(f"{point}{world.rank}", "")
    if waits:
        store.wait([f"{point}{rank}" for rank in range(world.size)], timeout)


def lost_a_peer(error: BaseException) -> bool:
    """Whether this is only the echo of another rank's fault."""
    signs = r"Connection (closed|reset)|Timed out|Broken pipe|gloo/transport|Application timeout"
    return isinstance(error, RuntimeError) and bool(re.search(signs, str(error)))


def first_to_report(error: BaseException) -> bool:
    """An error that several ranks meet is shown by only one."""
    if not dist.is_initialized():
        return os.environ.get("LOCAL_RANK", "0") == "0"
    with contextlib.suppress(RuntimeError):  # the store's host has gone
        return pytorch.default_store().add(hashlib.sha256(str(error).encode()).hexdigest(), 1) == 1
    return True
