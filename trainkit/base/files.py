"""Writing files so that a failure leaves the old ones whole."""

import contextlib
import errno
import fcntl
import glob
import json
import logging
import math
import os
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trainkit import redaction
from trainkit.base import signals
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
    """Yields an empty file to write to, which becomes `path` only if all goes well."""
    with replacing_together([path]) as (aside,):
        yield aside


@contextlib.contextmanager
def replacing_together(paths: Sequence[Path], are_folders: bool = False) -> Iterator[list[Path]]:
    """As `replacing`, for files that belong together. None is replaced until all are on the disk."""
    with explaining(paths[0]), contextlib.ExitStack() as stack:
        asides = [stack.enter_context(_partial(path, are_folders)) for path in paths]
        yield asides
        for aside in asides:
            for each in (*aside.rglob("*"), aside):
                sync(each)
        with signals.postponed():
            for aside, path in zip(asides, paths, strict=True):
                aside.replace(path)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """An empty folder for the block, in the user's cache, which has more room than /tmp tends to."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().resolve() / "trainkit" / "transfers"
    with explaining(cache), contextlib.ExitStack() as stack:
        clear_partial_files(cache)
        folder = stack.enter_context(_partial(cache / uuid.uuid4().hex, is_folder=True))
        removal = stack.pop_all()
    with removal:
        yield folder


def write_together(files: Mapping[Path, bytes]) -> None:
    with replacing_together(list(files)) as asides:
        for aside, contents in zip(asides, files.values(), strict=True):
            aside.write_bytes(contents)


@contextlib.contextmanager
def _partial(path: Path, is_folder: bool) -> Iterator[Path]:
    """A hidden file or folder beside `path`. Its lock tells it from one that a killed process has left."""
    path.parent.mkdir(parents=True, exist_ok=True)
    clear_partial_files(path.parent, glob.escape(path.name))
    aside = path.with_name(f".{path.name}.{os.getpid()}.partial")
    (aside.mkdir if is_folder else aside.touch)()
    try:
        with _flock(aside):
            yield aside
    finally:
        _remove(aside)


def clear_partial_files(folder: Path, of: str = "*") -> None:
    """Remove what killed processes were writing or removing in a folder, for the names that match a pattern."""
    for path in (*folder.glob(f".{of}.*partial"), *folder.glob(f".{of}.removed")):
        with contextlib.suppress(OSError), _flock(path):
            _remove(path)


@contextlib.contextmanager
def _flock(path: Path) -> Iterator[None]:
    """Raises BlockingIOError if another process has the lock. A file system without locks grants it."""
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_WRONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if isinstance(error, BlockingIOError):
                raise
        yield
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(folder: Path, key: str) -> Iterator[None]:
    """Hold a lock on a folder. It ends with this process, even if forked children live on, unlike a `flock`."""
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
        log.warning(f"The file system of {folder} has no locks. Make sure that no second run writes there.")
    return True


def write_json(path: Path, value: Any) -> None:
    write_together({path: json_bytes(value)})


def json_bytes(value: Any) -> bytes:
    return json.dumps(strict_json(value), indent=2).encode() + b"\n"


def strict_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null. Values from the environment are left out."""
    if isinstance(value, dict):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [strict_json(item) for item in value]
    if isinstance(value, str):
        return redaction.hidden(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value
