"""The signals that ask a job to save and stop."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

WARNINGS = signal.SIGUSR2, signal.SIGUSR1  # that SLURM sends before a time limit; submitit asks for the first
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, *WARNINGS


@contextlib.contextmanager
def on_stop_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Call `handler` for a stop signal inside the block. Off the main thread, this does nothing."""
    numbers = filter(_is_ours, STOP_SIGNALS) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: handler(number)) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous or signal.SIG_DFL)


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """Stop signals that come during the block take effect after it."""
    received: list[int] = []
    with on_stop_signals(received.append):
        yield
    for number in received:
        signal.raise_signal(number)


def _is_ours(number: int) -> bool:
    """Whether to handle this signal. `nohup` ignores SIGHUP, and a program may have its own use for SIGUSR1."""
    handler = signal.getsignal(number)
    return number in (signal.SIGINT, signal.SIGTERM) or handler == signal.SIG_DFL or _is_submitits(handler)


def _is_submitits(handler: object) -> bool:
    return getattr(handler, "__module__", "").startswith("submitit.")


def pass_on(number: int) -> None:
    """Once the job has saved, let submitit hear its warning, so that it requeues the job."""
    if number in WARNINGS and _is_submitits(signal.getsignal(number)):
        signal.raise_signal(number)
