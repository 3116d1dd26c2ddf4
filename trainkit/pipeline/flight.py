"""A backward pass that runs one stage at a time."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future

import torch
from torch import Tensor

from trainkit.pipeline import stages
from trainkit.pipeline.crossing import cross
from trainkit.placement.router import router


class _Cancelled(Exception):
    """Unwinds a paused backward pass."""


class Flight:
    """A micro-batch between its forward pass and the end of its backward pass.

    That is one ordinary call of `backward`, on a thread of its own, which pauses before each stage. The thread only
    keeps its place: it and the caller take turns, and never run together.
    """

    def __init__(self, loss: Tensor, backward: Callable[[Tensor], None], threads: Executor) -> None:
        self.lags = stages.divide(loss, self._wait_for_turn)
        self.is_done = False
        self._turn, self._is_cancelled = -1, False
        self._resumed, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self._outcome: Future[None] = threads.submit(contextvars.copy_context().run, self._run, loss, backward)

    def advance(self) -> None:
        """Launch the work of the next stage."""
        self._turn += 1
        self._resumed.release()
        self._paused.acquire()
        if self.is_done:
            self._outcome.result()

    def cancel(self) -> None:
        self._is_cancelled = True
        self._resumed.release()
        self._outcome.exception()

    def _run(self, loss: Tensor, backward: Callable[[Tensor], None]) -> None:
        try:
            self._wait_for_resume()
            # Autograd's thread for each card serves all passes, so a pause there would stop the others too.
            with torch.autograd.set_multithreading_enabled(False), router().copying_with(cross):
                backward(loss)
        finally:
            self.is_done = True
            self._paused.release()

    def _wait_for_turn(self, lag: int) -> None:
        while self._turn < lag and not self.is_done:
            self._paused.release()
            self._wait_for_resume()

    def _wait_for_resume(self) -> None:
        self._resumed.acquire()
        if self._is_cancelled:
            raise _Cancelled
