"""Whole copies of remote files, for code that can only open a path. The processes of a machine share them."""

import atexit
import fcntl
import os
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock

from trainkit.base.files import clear_partial_files, explaining, replacing
from trainkit.errors import TrainkitError, size

_AT_ONCE = 8  # files
_FIX = "Set data.cache to a larger disk, or give data.train a _target_ that reads the addresses itself."


def copied(cache: Path, name: str, sizes: Mapping[str, int], copy: Callable[[str, Path], None]) -> Path:
    """A folder with a file at each of the relative paths in `sizes`. It goes with the last process that uses it."""
    folder = cache / f".{name}.partial"
    with explaining(cache, _FIX):
        cache.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(cache / "lock"):
            folder.mkdir(exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            atexit.register(_release, descriptor, cache)
            clear_partial_files(cache)
            missing = [path for path in sizes if not (folder / path).exists()]
            if (needed := sum(sizes[path] for path in missing)) > (free := shutil.disk_usage(cache).free):
                raise TrainkitError(
                    f"data.reader is given copies of its files, which take {size(needed)}, but {cache} has "
                    f"{size(free)} free. {_FIX}"
                )

            def fill(path: str) -> None:
                with replacing(folder / path) as aside:
                    copy(path, aside)

            with ThreadPoolExecutor(_AT_ONCE) as pool:
                list(pool.map(fill, missing))
    return folder


def _release(descriptor: int, cache: Path) -> None:
    os.close(descriptor)
    if cache.exists():
        with filelock.FileLock(cache / "lock"):
            clear_partial_files(cache)
