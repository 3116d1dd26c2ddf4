"""A bounded cache of the ranges that are fetched from remote files, filled by many requests at once."""

import bisect
import collections
import contextlib
import operator
import os
import queue
import tempfile
import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np

from trainkit.base.files import explaining

REQUESTS = 64  # at once
_LONGEST_REQUEST = 1 << 20  # bytes
_LOOKAHEAD = 128 << 20  # bytes
_MOST_PIECES = 1 << 16  # so that the index too is bounded
_PATIENCE = 5  # seconds that a reader waits for another thread's request, before it makes its own
NO_ROOM = "Free some space there, lower data.cache_size, or set data.cache to another folder."
_START = operator.attrgetter("start")


class Remote(Hashable, Protocol):
    """One version of a file."""

    def download_into(self, memory: memoryview, start: int) -> None: ...


@dataclass(slots=True, eq=False)
class _Piece:
    """The bytes of one request."""

    remote: Remote
    start: int
    stop: int
    place: int | None = None  # among all bytes that were ever written to the cache
    downloading: threading.Lock = field(default_factory=threading.Lock)


class Cache:
    """A nameless file that is written round and round, so new pieces replace the oldest. It ends with its process."""

    def __init__(self, folder: Path, size: int) -> None:
        self._folder, self._size, self.lookahead = folder, size, min(_LOOKAHEAD, size // 8)
        self._longest = max(1, min(_LONGEST_REQUEST, size // 8))
        with explaining(folder, NO_ROOM):
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self._lock, self._written = threading.Lock(), 0
        self._writing = threading.Lock()  # a file system takes one write to a file at a time, and spins on the others
        self._pieces: dict[Remote, list[_Piece]] = {}  # in the file's order; they do not overlap
        self._by_age: collections.deque[tuple[int, _Piece]] = collections.deque()
        self._wanted: queue.SimpleQueue[_Piece | None] = queue.SimpleQueue()
        self._threads = 0
        weakref.finalize(self, self._file.close)

    def close(self) -> None:
        """End its threads."""
        self._drop_wanted()
        for _ in range(self._threads):
            self._wanted.put(None)

    def fetch(self, remote: Remote, start: int, stop: int) -> None:
        """Download in the background what is not here."""
        self._want(self._covering(remote, start, stop)[1])

    def read_into(self, remote: Remote, memory: memoryview, start: int, least: int = 0) -> None:
        """Fill `memory`. If its bytes must be downloaded, those up to the offset `least` come with them."""
        stop = start + len(memory)
        pieces, new = self._covering(remote, start, stop, least)
        self._want(new[1:])
        for piece in pieces:
            low, high = max(start, piece.start), min(stop, piece.stop)
            target = memory[low - start : high - start]
            while not self._copy(piece, low - piece.start, target):
                if self._download(piece, contents := memoryview(bytearray(piece.stop - piece.start))):
                    target[:] = contents[low - piece.start : high - piece.start]
                    break

    def _covering(self, remote: Remote, start: int, stop: int, least: int = 0) -> tuple[list[_Piece], list[_Piece]]:
        """The pieces of a range, and those of them that are new."""
        found, new = [], []
        with self._lock:
            pieces = self._pieces.setdefault(remote, [])
            index = bisect.bisect_right(pieces, start, key=_START)
            if index and pieces[index - 1].stop > start:
                index -= 1
            while start < stop:
                following = pieces[index].start if index < len(pieces) else max(stop, least)
                if following > start:
                    new.append(_Piece(remote, start, min(following, max(stop, least), start + self._longest)))
                    pieces.insert(index, new[-1])
                found.append(pieces[index])
                start, index = pieces[index].stop, index + 1
        return found, new

    def _want(self, pieces: list[_Piece]) -> None:
        for piece in pieces:
            self._wanted.put(piece)
            if self._threads < REQUESTS:
                self._threads += 1
                threading.Thread(target=self._work, name="trainkit-fetch", daemon=True).start()

    def _work(self) -> None:
        memory = np.empty(self._longest, np.uint8).data  # used again, since fresh pages cost more than the copy
        while piece := self._wanted.get():
            try:
                if piece.place is None:
                    self._download(piece, memory[: piece.stop - piece.start])
            except Exception:  # whoever needs the piece tries again, and reports it
                self._drop_wanted()

    def _drop_wanted(self) -> None:
        with contextlib.suppress(queue.Empty):
            while piece := self._wanted.get_nowait():
                with self._lock:
                    self._forget(piece)
            self._wanted.put(None)

    def _download(self, piece: _Piece, contents: memoryview) -> bool:
        """Store a piece, by way of `contents`. Returns False if another thread has done it meanwhile."""
        is_first = piece.downloading.acquire(timeout=_PATIENCE)
        try:
            if self._holds(piece.place):
                return False
            piece.remote.download_into(contents, piece.start)
            self._store(piece, contents)
            return True
        finally:
            if is_first:
                piece.downloading.release()

    def _store(self, piece: _Piece, contents: memoryview) -> None:
        with self._writing, explaining(self._folder, NO_ROOM):
            room = self._size - self._written % self._size
            place, done = self._written + (room if room < len(contents) else 0), 0
            self._written = place + len(contents)
            while done < len(contents):
                done += os.pwrite(self._file.fileno(), contents[done:], place % self._size + done)
        with self._lock:
            piece.place = place
            self._by_age.append((place, piece))
            while len(self._by_age) > _MOST_PIECES or (self._by_age and not self._holds(self._by_age[0][0])):
                self._forget(self._by_age.popleft()[1])

    def _forget(self, piece: _Piece) -> None:
        pieces = self._pieces.get(piece.remote, [])
        index = bisect.bisect_left(pieces, piece.start, key=_START)
        if pieces[index : index + 1] == [piece]:
            del pieces[index]
            if not pieces:
                del self._pieces[piece.remote]

    def _holds(self, place: int | None) -> bool:
        return place is not None and place >= self._written - self._size

    def _copy(self, piece: _Piece, offset: int, target: memoryview) -> bool:
        """Returns whether the piece was here. That is asked after the copy too, during which it may be overwritten."""
        place = piece.place
        if place is None or not self._holds(place):
            return False
        os.preadv(self._file.fileno(), [target], place % self._size + offset)
        return self._holds(place)
