"""Sockets between the processes of one machine, for the small messages of every step.

gloo passes each message through two threads. Where the processes keep all cores busy, those wait so long for their turn
that an exchange can take as long as a small model's backward pass.
"""

import contextlib
import os
import secrets
import select
import socket
from collections.abc import Callable
from typing import Any

from trainkit.errors import TrainkitError

_MOST_RANKS = 64  # each has a socket to every other
_TOKEN = 16  # bytes, by which a process shows that it belongs to the job
_open: list[socket.socket] = []

Rests = dict[int, memoryview]  # by rank, the bytes that have yet to go there or to come from there


class Wires:
    def __init__(self, rank: int, peers: dict[int, socket.socket], seconds: float) -> None:
        self._rank, self._peers, self._seconds = rank, peers, seconds

    def __reduce__(self) -> Any:
        return type(None), ()  # a copy in another process has no wires

    def exchange(self, sent: memoryview, received: memoryview) -> None:
        """Fill `received` with every rank's bytes, which are equally many. A lost rank raises as under gloo."""
        own, lengths = len(sent).to_bytes(8), bytearray(8 * (len(self._peers) + 1))
        self._spread(memoryview(own), memoryview(lengths))
        if lengths != own * (len(self._peers) + 1):
            raise TrainkitError(
                "The processes have come to different exchanges. Look for a callback or hook that calls the model, "
                "the trainer or all_gather in only some of them, and make that call in all."
            )
        self._spread(sent, received)

    def _spread(self, sent: memoryview, received: memoryview) -> None:
        length = len(sent)
        received[self._rank * length : (self._rank + 1) * length] = sent
        unsent = dict.fromkeys(self._peers, sent)
        unfilled = {rank: received[rank * length : (rank + 1) * length] for rank in self._peers}
        while True:
            unsent, unfilled = self._move(socket.socket.send, unsent), self._move(socket.socket.recv_into, unfilled)
            if not unsent and not unfilled:
                return
            self._wait(unsent, unfilled)

    def _move(self, call: Callable[[socket.socket, memoryview], int], rests: Rests) -> Rests:
        """Send or receive as much as needs no waiting."""
        left = {}
        for rank, rest in rests.items():
            try:
                if not (count := call(self._peers[rank], rest)):
                    raise ConnectionResetError
            except BlockingIOError:
                count = 0
            except OSError:
                raise RuntimeError(f"Connection closed between rank {self._rank} and rank {rank}") from None
            if count < len(rest):
                left[rank] = rest[count:]
        return left

    def _wait(self, unsent: Rests, unfilled: Rests) -> None:
        poll, late = select.poll(), unsent.keys() | unfilled.keys()
        for rank in late:
            poll.register(self._peers[rank], select.POLLOUT * (rank in unsent) | select.POLLIN * (rank in unfilled))
        if not poll.poll(min(1000 * self._seconds, 2**31 - 1)):
            raise RuntimeError(f"Timed out waiting {self._seconds:g} seconds for rank {min(late)}")


def connect(rank: int, gather: Callable[[Any], list[Any]], seconds: float) -> Wires | None:
    """Every process calls this. All get None unless each reaches every other, as only those of one machine can."""
    name, token = f"\0trainkit-{secrets.token_hex(16)}", secrets.token_bytes(_TOKEN)
    peers: dict[int, socket.socket] = {}
    with socket.socket(socket.AF_UNIX) as listener:
        with contextlib.suppress(OSError):  # the later ranks then fail to connect
            listener.bind(name)
            listener.listen()
        places = gather((name, token))
        with contextlib.suppress(OSError):
            for other, (its_name, its_token) in enumerate(places[:rank] if len(places) <= _MOST_RANKS else ()):
                peer = _kept(socket.socket(socket.AF_UNIX))
                peer.connect(its_name)
                peer.sendall(its_token + bytes([rank]))
                peers[other] = peer
        if not all(gather(len(peers) == rank)):
            return None
        while len(peers) < len(places) - 1:  # all have connected and written by now
            peer = _kept(listener.accept()[0])
            with contextlib.suppress(OSError):
                if secrets.compare_digest((greeting := peer.recv(_TOKEN + 1))[:-1], token):
                    peers[greeting[-1]] = peer
    return Wires(rank, peers, seconds)


def _kept(peer: socket.socket) -> socket.socket:
    peer.setblocking(False)
    _open.append(peer)
    return peer


def close_all() -> None:
    while _open:
        _open.pop().close()


os.register_at_fork(after_in_child=close_all)  # a probe must not reach the others, nor a worker hide its rank's death
