"""Keeping a store's work out of the step's way."""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from trainkit.base.memory import lazy_zeros
from trainkit.base.world import World
from trainkit.checkpoint.reader import Checkpoint
from trainkit.checkpoint.store import Staged, Store
from trainkit.checkpoint.tensorfile import Buffers


class Background:
    """Runs another store's calls in order, on a thread. That store talks to the other processes by its own group."""

    def __init__(self, store: Store, world: World, room: Callable[[], float]) -> None:
        """`room` gives the bytes that this process can spare for a copy of what it saves."""
        self._store, self._world, self._room = store, world, room
        self._copy = np.empty(0, np.uint8)  # kept between saves, since fresh pages cost more than copying does
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self.is_waiting = False  # for each call, once there are no more steps to take

    def path_of(self, step: int) -> Path:
        return self._store.path_of(step)

    def has(self, file: str) -> bool:
        self.wait()
        return self._store.has(file)

    def begin(self, resumed: Checkpoint | None) -> bool:
        return self._store.begin(resumed)

    def write(self, staged: Staged) -> None:
        self.wait()
        length = sum(each.length for each in staged.files.values())
        fits = not self.is_waiting and (length <= len(self._copy) or length - len(self._copy) <= self._room())
        if not all(self._world.gather(fits)):
            return self._store.write(staged)
        copied: list[Staged] = []
        self._world.together(lambda: copied.append(self._copied(staged, length)))
        self._start(lambda: self._store.write(copied[0]))

    def _copied(self, staged: Staged, length: int) -> Staged:
        if length > len(self._copy):
            self._copy = lazy_zeros([length + length // 64], torch.uint8).numpy()
        files, end = {}, 0
        for name, buffers in staged.files.items():
            start = end
            for piece in (np.frombuffer(each, np.uint8) for each in buffers.pieces):
                self._copy[end : end + len(piece)] = piece
                end += len(piece)
            files[name] = Buffers(end - start, [self._copy[start:end]])
        return dataclasses.replace(staged, files=files)

    def arrange(self, last: int, best: int | None, also: Sequence[int]) -> None:
        self._start(lambda: self._store.arrange(last, best, also))
        if self.is_waiting:
            self.wait()

    def _start(self, work: Callable[[], None]) -> None:
        def run(earlier: threading.Thread | None) -> None:
            try:
                if earlier:
                    earlier.join()
                if not self._failure:
                    work()
            except BaseException as error:
                self._failure = error

        self._thread = threading.Thread(target=run, args=[self._thread], daemon=True)  # a second Ctrl-C does not wait
        self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()
        self.check()

    def check(self) -> None:
        """Raise what has gone wrong so far, without waiting."""
        if self._failure:
            raise self._failure
