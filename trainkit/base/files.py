"""Writing files so that a failure leaves the old ones whole."""

import contextlib
import errno
import fcntl
import json
import logging
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainkit.errors import TrainkitError, one_line

log = logging.getLogger(__name__)


def sync(path: Path) -> None:
    """Push a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def explaining(path: Path, fix: str = "Free some disk space, or write somewhere else.") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else one_line(error)
        raise TrainkitError(f"Cannot write {path}: {reason}. What was saved before is unharmed. {fix}") from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a name to write to, which becomes `path` only if all goes well."""
    aside = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with explaining(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield aside
            sync(aside)
            aside.replace(path)
        finally:
            aside.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(folder: Path, key: str) -> Iterator[None]:
    """Hold a lock on a folder. The system frees it when the process ends, however that happens."""
    with explaining(folder):
        folder.mkdir(parents=True, exist_ok=True)
        file = open(folder / ".lock", "w")  # noqa: SIM115
    with file:
        if not any(_takes_lock(file, folder) for _ in range(10)):
            raise TrainkitError(f"Another run is using {folder}. Wait for it to end, or choose another {key}.")
        yield


def _takes_lock(file: Any, folder: Path) -> bool:
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        time.sleep(0.1)  # a killed run's processes may take a moment to go
        return False
    except OSError:
        log.warning(f"The file system of {folder} has no locks, so nothing stops a second run from writing there.")
    return True


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as aside:
        aside.write_text(json.dumps(strict_json(value), indent=2) + "\n")


def strict_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: strict_json(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
