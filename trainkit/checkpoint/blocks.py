"""Files that are written and read in checksummed blocks, in bounded memory."""

import contextlib
import errno
import fcntl
import mmap
import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import xxhash

from trainkit.errors import TrainkitError

BLOCK = 8 << 20
PAGE = 4096


class Record(TypedDict):
    bytes: int  # of the file
    xxh3: list[str]  # of each of its blocks


class Damaged(TrainkitError):
    def __init__(self, path: Path | str, state: str) -> None:
        super().__init__(f"{path} {state}. Load another checkpoint, or restore the file from a copy.")
        self.cause = f"{path} {state}"

    def __reduce__(self) -> Any:
        return TrainkitError, self.args


def write(path: Path, pieces: Iterable[Any]) -> Record:
    """Write buffers one after another, and sync. One block is filled and summed while the last is written."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
    try:
        _bypass_cache(descriptor, True)
        stages = [
            np.frombuffer(mmap.mmap(-1, BLOCK, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), np.uint8) for _ in range(2)
        ]
        sums: list[str] = []
        writing: Future[None] | None = None
        filled = length = 0
        with ThreadPoolExecutor(1) as writer:
            for piece in pieces:
                data = np.frombuffer(piece, np.uint8)
                length += len(data)
                while len(data):
                    count = min(len(data), BLOCK - filled)
                    stages[0][filled : filled + count], data, filled = (data[:count], data[count:], filled + count)
                    if filled == BLOCK:
                        sums.append(xxhash.xxh3_64_hexdigest(stages[0].data))
                        if writing:
                            writing.result()
                        writing, filled = writer.submit(_write_all, descriptor, stages[0]), 0
                        stages.reverse()
            if writing:
                writing.result()
        if filled:
            sums.append(xxhash.xxh3_64_hexdigest(stages[0][:filled].data))
            _bypass_cache(descriptor, False)
            _write_all(descriptor, stages[0][:filled])
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    return {"bytes": length, "xxh3": sums}


def _bypass_cache(descriptor: int, bypass: bool) -> None:
    """Direct writes are faster, and don't push the training data out of the file cache."""
    with contextlib.suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, getattr(os, "O_DIRECT", 0) if bypass else 0)


def _write_all(descriptor: int, data: np.ndarray) -> None:
    while len(data):
        try:
            data = data[os.write(descriptor, data.data) :]
        except OSError as error:
            if error.errno != errno.EINVAL or not fcntl.fcntl(descriptor, fcntl.F_GETFL) & getattr(os, "O_DIRECT", 0):
                raise
            _bypass_cache(descriptor, False)


class Reader:
    def __init__(self, path: Path, record: Record) -> None:
        self.path, self.length, self.sums = path, record["bytes"], record["xxh3"]
        if not path.is_file():
            raise Damaged(path, "is missing")
        if path.stat().st_size != self.length:
            raise Damaged(path, f"is truncated or damaged: it has {path.stat().st_size} bytes instead of {self.length}")
        self._last: tuple[int, np.ndarray] | None = None

    def read_into(self, out: np.ndarray, offset: int) -> None:
        while len(out):
            data = self.block(offset // BLOCK)[offset % BLOCK :][: len(out)]
            out[: len(data)], out, offset = data, out[len(data) :], offset + len(data)

    def read(self, offset: int = 0, length: int | None = None) -> bytes:
        out = np.empty(self.length if length is None else length, np.uint8)
        self.read_into(out, offset)
        return out.tobytes()

    def block(self, index: int) -> np.ndarray:
        if self._last is None or self._last[0] != index:
            data = np.empty(min(BLOCK, self.length - index * BLOCK), np.uint8)
            try:
                with open(self.path, "rb") as file:
                    file.seek(index * BLOCK)
                    file.readinto(data.data)
            except OSError as error:
                raise Damaged(self.path, f"cannot be read ({error.strerror})") from None
            if xxhash.xxh3_64_hexdigest(data.data) != self.sums[index]:
                raise Damaged(self.path, "is damaged: its checksum does not match")
            self._last = index, data
        return self._last[1]
