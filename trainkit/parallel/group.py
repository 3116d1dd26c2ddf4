"""Joining the process group, whether torchrun or trainkit started the processes."""

import contextlib
import dataclasses
import datetime
import gc
import hashlib
import ipaddress
import itertools
import os
import re
import socket
import urllib.parse
from collections.abc import Iterator

import torch.distributed as dist

from trainkit.base import wires
from trainkit.base.world import World
from trainkit.errors import TrainkitError, one_line, suggest
from trainkit.internals import pytorch
from trainkit.parallel.seats import LOOPBACK, Seat

_JOBS = itertools.count()
_UNFINISHED: set[str] = set()  # a job that failed leaves its group open, for `first_to_report`


class SetUpFailed(TrainkitError):
    """This rank could not join the others. The cause is its own, so it is always shown."""


@contextlib.contextmanager
def process_group(seat: Seat, timeout: float, address: str | None = None) -> Iterator[World]:
    """Join the process group for the block. Ranks talk over gloo, and DDP adds a group for its type of device."""
    if seat.size == 1:
        yield World()
        return
    if _UNFINISHED and dist.is_initialized():  # the caller has caught that error, and runs another job
        _leave()
    limit = datetime.timedelta(seconds=timeout)
    long_limit = max(limit, datetime.timedelta(minutes=5))  # processes start at different speeds
    world = World(seat.rank, seat.size, node=seat.node, timeout=limit)
    # torchrun's store outlives restarts, and a script may call `trainkit.run` more than once.
    job = f"trainkit/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_JOBS)}"
    environment = contextlib.ExitStack()
    try:
        host, port = _host_and_port(address or seat.address)
        server = _serve_on_loopback(host, port) if _is_loopback(host) and seat.rank == 0 else None
        store, *_ = next(dist.rendezvous(address or seat.address, seat.rank, seat.size, timeout=long_limit))
        del server  # the store keeps it running
        store = dist.PrefixStore(job, store)
        _check_interfaces(seat, store)
        if not _is_loopback(host):
            store.set("remote", "")
        _barrier(store, "arrived", world, long_limit)
        if store.check(["refused"]):
            raise TrainkitError(store.get("refused").decode())
        if not store.check(["remote"]):  # torchrun's first node may say localhost while the others name it
            _prefer_loopback(environment)
        dist.init_process_group("gloo", store=store, rank=seat.rank, world_size=seat.size, timeout=limit)
    except (RuntimeError, ValueError) as error:
        environment.close()
        raise SetUpFailed(
            f"Rank {seat.rank} cannot join the others: {one_line(error)[:400]}. Check MASTER_ADDR, MASTER_PORT and "
            "GLOO_SOCKET_IFNAME on its machine, and whether another rank has failed."
        ) from None
    local_rank, local_size = world.among((socket.gethostname(), seat.node))
    world = dataclasses.replace(world, local_rank=local_rank, local_size=local_size).wired()
    _UNFINISHED.add(job)
    with environment:
        yield world
    _UNFINISHED.clear()
    # No rank may close its connections while another still reads. The barrier goes through the store, and the groups
    # are collected now, because a gloo thread that is still busy when Python shuts down aborts the process.
    _barrier(store, "finished", world, long_limit)
    _barrier(store, "leaving", world, long_limit, waits=world.rank == 0)  # it may be the store's host
    _leave()
    gc.collect()


def _leave() -> None:
    wires.close_all()
    dist.destroy_process_group()


def _host_and_port(address: str) -> tuple[str, int]:
    if address == "env://":
        return os.environ.get("MASTER_ADDR", ""), int(os.environ.get("MASTER_PORT", 0))
    parts = urllib.parse.urlparse(address)
    return parts.hostname or "", parts.port or 0


def _is_loopback(host: str) -> bool:
    """A machine's own name does not count, even where it resolves to loopback, since other machines may use it."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _serve_on_loopback(host: str, port: int) -> dist.Store | None:
    """Start the store's server, which torch would open to every interface. Torch's rendezvous then shares it."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return None
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError):  # the rendezvous shares this process's earlier server, or says what is wrong
        return None
    return dist.TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())


def _prefer_loopback(cleanup: contextlib.ExitStack) -> None:
    for name in {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"} - os.environ.keys():
        os.environ[name] = LOOPBACK
        cleanup.callback(os.environ.pop, name, None)


def _check_interfaces(seat: Seat, store: dist.Store) -> None:
    """Refuse a network interface that does not exist, and tell the other ranks, which would wait for this one."""
    present, named = [name for _, name in socket.if_nameindex()], os.environ.get("GLOO_SOCKET_IFNAME", "")
    if wrong := [name for name in named.split(",") if name and name not in present]:
        message = (
            f"GLOO_SOCKET_IFNAME={named} on rank {seat.rank}, but {socket.gethostname()} has no network interface "
            f"{wrong[0]}. {suggest(wrong[0], present, 'interfaces there')}"
        )
        store.set("refused", message)
        store.set(f"arrived{seat.rank}", "")
        raise SetUpFailed(message)


def _barrier(store: dist.Store, point: str, world: World, timeout: datetime.timedelta, waits: bool = True) -> None:
    store.set(f"{point}{world.rank}", "")
    if waits:
        store.wait([f"{point}{rank}" for rank in range(world.size)], timeout)


def lost_a_peer(error: BaseException) -> bool:
    """Whether this error only says that another rank has failed."""
    signs = r"Connection (closed|reset)|Timed out|Broken pipe|gloo/transport|Application timeout"
    return isinstance(error, RuntimeError) and bool(re.search(signs, str(error)))


def first_to_report(error: BaseException) -> bool:
    """Whether this rank should show an error. Of several that meet the same one, only the first does."""
    if not dist.is_initialized():
        return isinstance(error, SetUpFailed) or os.environ.get("LOCAL_RANK", "0") == "0"
    with contextlib.suppress(RuntimeError):  # the store's host has gone
        return pytorch.default_store().add(hashlib.sha256(str(error).encode()).hexdigest(), 1) == 1
    return True
