"""The log and the progress bar."""

import contextlib
import io
import logging
import math
import os
import shlex
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainkit.base.files import explaining
from trainkit.errors import TrainkitError, printable

log = logging.getLogger("trainkit")
FILE_ONLY = {"file_only": True}


_FORMAT = "%(asctime)s %(levelname)s %(message)s"


class _Forgiving(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def outlive_the_terminal() -> None:
    """Drop all output, the user's prints included, once the terminal or pipe is closed, and do not fail."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:  # or the next file to be opened would take its place
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        raw, encoding = _Forgiving(descriptor, "w", closefd=False), getattr(getattr(sys, name), "encoding", "utf-8")
        setattr(sys, name, io.TextIOWrapper(io.BufferedWriter(raw), encoding, "backslashreplace", line_buffering=True))


def say(text: str, is_error: bool = False) -> None:
    """Print a line. The stream is looked up each time, since a progress bar or a notebook may have replaced it."""
    with contextlib.suppress(OSError, ValueError):  # it has been closed
        print(printable(text), file=sys.stderr if is_error else sys.stdout, flush=True)


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not hasattr(record, "file_only"):
            is_warning = record.levelno >= logging.WARNING
            say("Warning: " * is_warning + record.getMessage(), is_warning)


class _File(logging.Handler):
    """Writes trainkit.log. If that fails, training goes on."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter(_FORMAT))
        self._path, self._has_failed = path, False
        with explaining(path):
            self._file = open(path, "ab", buffering=0)  # noqa: SIM115 - closed by `close`

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._file.write(printable(self.format(record)).encode() + b"\n")
        except OSError as error:
            if not self._has_failed:
                say(f"Warning: Cannot write {self._path}: {error.strerror}. Free some disk space.", is_error=True)
            self._has_failed = True

    def close(self) -> None:
        self._file.close()
        super().close()


@contextlib.contextmanager
def logging_to(file: Path | None, terminal: bool = True) -> Iterator[None]:
    handlers: list[logging.Handler] = [_Terminal() if terminal else logging.NullHandler()]
    handlers += [_File(file)] if file else []
    before, level = (log.handlers, log.propagate), log.level
    log.handlers, log.propagate = handlers, False
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.handlers, log.propagate = before
        log.setLevel(level)
        for handler in handlers:
            handler.close()


def record_error(file: Path, error: BaseException, rank: int = 0) -> None:
    """Any process may add its error to the log. One that several meet is written once."""
    text = str(error) if isinstance(error, TrainkitError) else "".join(traceback.format_exception(error)).rstrip()
    with contextlib.suppress(OSError, TrainkitError):
        if not rank or not file.read_text(errors="replace").endswith(f"{text}\n"):
            with logging_to(file, terminal=False):
                log.error(f"Rank {rank}: " * bool(rank) + text)


def shown(path: Path) -> str:
    """A path as one would type it."""
    return shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))


def values_text(values: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in values.items())


class Progress:
    """A bar on a terminal. Elsewhere, plain lines, at most one a second; the log file gets them all."""

    def __init__(self, title: str, total: int | None, done: int = 0, visible: bool = True) -> None:
        self._bar: Any = None
        self._drawn = self._printed = -math.inf
        if visible and sys.stdout and not sys.stdout.closed and sys.stdout.isatty():
            from rich import progress

            columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
            self._bar = progress.Progress(title, *columns, "{task.description}", transient=True, auto_refresh=False)
            self._task = self._bar.add_task("", total=total, completed=done)

    def __enter__(self) -> "Progress":
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def advance(self, done: int) -> None:
        if self._bar and time.monotonic() > self._drawn + 0.2:
            self._bar.update(self._task, completed=done, refresh=True)
            self._drawn = time.monotonic()

    def note(self, line: str, short: str = "", every: float = 1) -> None:
        due = not self._bar and time.monotonic() > self._printed + every
        log.info(line, extra=None if due else FILE_ONLY)
        if due:
            self._printed = time.monotonic()
        elif self._bar:
            self._bar.update(self._task, description=short)
