"""Files on a file system of this machine."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator, Sequence

import xxhash

from trainkit.data.storage.interface import Found, OpenFile, State, Storage
from trainkit.errors import TrainkitError

_SAMPLED = 1 << 16  # bytes at each end of a file, in case its file system keeps poor times


class DiskFile(OpenFile):
    """Mapping the file instead would kill the process if it were cut short."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def read_into(self, memory: memoryview, offset: int) -> int:
        return os.preadv(self._descriptor, [memory], offset)

    def close(self) -> None:
        os.close(self._descriptor)


class Disk(Storage):
    follows_links = True

    def find(self, patterns: Sequence[str], key: str) -> list[Found]:
        return [_find(pattern, key) for pattern in patterns]

    def state(self, path: str) -> State | None:
        try:
            found = os.stat(path)
        except OSError:
            return None
        return State(found.st_size, found.st_ino, found.st_mtime_ns)

    def identity(self, path: str) -> object:
        """Inodes are compared only for hard links, since some file systems give all files the same one."""
        with contextlib.suppress(OSError):
            if (found := os.stat(path)).st_nlink > 1:
                return found.st_dev, found.st_ino
        return os.path.realpath(path)

    def version(self, path: str) -> object:
        with open(path, "rb") as file:
            found = os.fstat(file.fileno())
            ends = [os.pread(file.fileno(), _SAMPLED, start) for start in (0, max(0, found.st_size - _SAMPLED))]
        return found.st_size, found.st_mtime_ns, found.st_ctime_ns, *map(xxhash.xxh3_64_hexdigest, ends)

    def open(self, path: str) -> OpenFile:
        return DiskFile(os.open(path, os.O_RDONLY))

    def for_library(self, path: str) -> str:
        return path

    def on_disk(self, paths: Sequence[str]) -> list[str]:
        return list(paths)


def _find(given: str, key: str) -> Found:
    pattern = os.path.expanduser(given)
    if not os.path.exists(pattern):
        pattern = pattern.replace("\\", "/")  # written on Windows
    if os.path.exists(pattern):
        matches, root = [pattern], pattern if os.path.isdir(pattern) else os.path.dirname(pattern)
    else:
        matches, root = sorted(_glob(pattern)), os.path.dirname(re.split(r"[*?[]", pattern)[0])
    if not matches:
        raise TrainkitError(f"{key}={given}: there is no such file or folder. Paths start from {os.getcwd()}.")
    paths = list(dict.fromkeys(path for match in matches for path in _files_under(match)))
    if not paths:
        raise TrainkitError(f"{key}={given}: the folder is empty. Put the data there, or correct the path.")
    return Found(paths, root, paths == [pattern])


def _glob(pattern: str) -> list[str]:
    """`glob.glob(recursive=True)`, whose own `**` would follow a cycle of links for ever."""
    found = re.fullmatch(r"(|.*?/)\*\*(?:/(.*))?", pattern)
    if not found:
        return glob.glob(pattern)
    before, after = found.groups()
    if not after:
        return glob.glob(before or "*")
    folders = [folder for top in glob.glob(before or "./") for folder, _ in _walk(top)]
    matches = [match for folder in folders for match in _glob(os.path.join(glob.escape(folder), after))]
    return matches if before else [match.removeprefix("./") for match in matches]


def _files_under(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    return sorted(os.path.join(folder, name) for folder, names in _walk(path) for name in names)


def _walk(top: str) -> Iterator[tuple[str, list[str]]]:
    """Each folder once, with the files in it that are not hidden. Links are followed after all real folders."""
    starts, seen = [top], set()
    for start in starts:
        for folder, below, names in os.walk(start):
            if (real := os.path.realpath(folder)) in seen:
                below.clear()
                continue
            seen.add(real)
            below[:] = sorted(name for name in below if not name.startswith("."))
            starts.extend(filter(os.path.islink, (os.path.join(folder, name) for name in below)))
            yield folder, [name for name in names if not name.startswith(".")]
