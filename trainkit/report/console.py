"""The log and the progress bar."""

import contextlib
import logging
import shlex
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

log = logging.getLogger("trainkit")
FILE_ONLY = {"file_only": True}


class _Terminal(logging.Handler):
    """Looks the streams up each time, since a progress bar or a notebook may stand in for them."""

    def emit(self, record: logging.LogRecord) -> None:
        if not hasattr(record, "file_only"):
            is_warning = record.levelno >= logging.WARNING
            print(
                "Warning: " * is_warning + record.getMessage(),
                file=sys.stderr if is_warning else sys.stdout,
                flush=True,
            )


@contextlib.contextmanager
def logging_to(file: Path | None, terminal: bool = True) -> Iterator[None]:
    handlers: list[logging.Handler] = [_Terminal() if terminal else logging.NullHandler()]
    if file:
        handlers.append(logging.FileHandler(file, encoding="utf-8"))
        handlers[-1].setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    before = log.handlers, log.propagate
    log.handlers, log.propagate = handlers, False
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.handlers, log.propagate = before
        for handler in handlers:
            handler.close()


def shown(path: Path) -> str:
    """A path as one would type it."""
    return shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))


def values_text(values: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in values.items())


class Progress:
    """A bar on a terminal. Elsewhere, plain lines, at most one a second; the log file gets them all."""

    def __init__(self, title: str, total: int | None, done: int = 0, visible: bool = True) -> None:
        self._bar: Any = None
        self._drawn = self._printed = -1.0
        if visible and sys.stdout.isatty():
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

    def note(self, line: str, short: str = "") -> None:
        due = not self._bar and time.monotonic() > self._printed + 1
        log.info(line, extra=None if due else FILE_ONLY)
        if due:
            self._printed = time.monotonic()
        elif self._bar:
            self._bar.update(self._task, description=short)
