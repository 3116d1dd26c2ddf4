"""Finding the files that a setting names, and noticing when one of them changes."""

import contextlib
import glob
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from trainkit.data.readers import foreign
from trainkit.errors import TrainkitError, listing

log = logging.getLogger(__name__)

TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".txt", ".dat", ".data", ".jsonl", ".ndjson", ".json", ".parquet", ".pq"}
HDF5_SUFFIXES = {".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".nc", ".nc4", ".mat"}
_PARSED = TABLE_SUFFIXES - {".json"}  # no file of a Zarr store has one of these
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_SPARKS_OWN = r"_(SUCCESS|(common_)?metadata|started_\d+|committed_\w+)"


class File(NamedTuple):
    path: str
    root: str  # the folder that was named, or the part of a glob before its first wildcard
    is_named: bool = False  # by itself, and not through a folder or a glob

    @property
    def steps(self) -> tuple[str, ...]:
        """Its path from the root."""
        return Path(os.path.relpath(self.path, self.root or ".")).parts

    @property
    def partition(self) -> dict[str, str | None]:
        """The columns that folders such as day=1 give to all of its rows."""
        pairs = (unquote(step).partition("=") for step in self.steps[:-1] if "=" in step)
        return {name: None if value == _NULL_PARTITION else value for name, _, value in pairs}


class Stamp(NamedTuple):
    """A file's size, inode and time when it was opened, for noticing that it has changed."""

    path: str
    state: tuple[int, int, int] | None  # its size, inode and time of change

    @classmethod
    def of(cls, path: str) -> "Stamp":
        try:
            found = os.stat(path)
        except OSError:
            return cls(path, None)
        return cls(path, (found.st_size, found.st_ino, found.st_mtime_ns))

    def change(self) -> str | None:
        now = Stamp.of(self.path).state
        if now == self.state or self.state is None:
            return None
        if now is None:
            return f"{self.path} was removed during the run"
        if now[1] != self.state[1]:
            return f"{self.path} was replaced during the run"
        return f"{self.path} was {'truncated' if now[0] < self.state[0] else 'changed'} during the run"


@contextlib.contextmanager
def unchanged(stamps: Sequence[Stamp]) -> Iterator[None]:
    """Raise at the end of the block if a file has changed. That replaces any error inside, which it may have caused."""
    try:
        yield
    finally:
        if change := next(filter(None, map(Stamp.change, stamps)), None):
            raise TrainkitError(
                f"{change}, so it can no longer be read as the same data. "
                "Restore it and resume with checkpoint.load, or train on a copy that nothing writes to."
            ) from None


def is_hdf5(path: str) -> bool:
    """The signature is at 0, or after a user block of 512 bytes times a power of two."""
    with open(path, "rb") as file:
        for offset in (0, *(512 << power for power in range(12))):
            file.seek(offset)
            if file.read(8) == b"\x89HDF\r\n\x1a\n":
                return True
    return False


def first_bytes(path: str) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(32)
    return b""


def suffix(path: str) -> str:
    return Path(path.lower().removesuffix(".gz").removesuffix(".bz2").removesuffix(".zst")).suffix


def natural(path: str) -> list[str | int]:
    """A key by which day_2 comes before day_10."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"([0-9]+)", path))]


def list_files(patterns: str | list[str], key: str, order: str | None = None) -> list[File]:
    """Files, folders (with those below them) and globs. Those of each pattern are in sorted order."""
    files: list[File] = []
    for given in [patterns] if isinstance(patterns, str) else patterns:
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
        files += [
            File(path, root, path == pattern) for path in (paths if order == "name" else sorted(paths, key=natural))
        ]
    return _each_once(files, key)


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


def _each_once(files: list[File], key: str) -> list[File]:
    """Leave out the further names that links give to a file. One name that is listed twice is meant."""
    names: dict[object, list[File]] = defaultdict(list)
    for file in files:
        names[_identity(file.path)].append(file)
    chosen = {(min(same, key=_is_linked) if len(same) > 1 else same[0]).path for same in names.values()}
    if others := [file.path for file in files if file.path not in chosen]:
        log.warning(f"{key}: not reading {listing(others, 5)}, which are other names for files that are read.")
    return [file for file in files if file.path in chosen]


def _identity(path: str) -> object:
    """Inodes are compared only for hard links, since some file systems give all files the same one."""
    with contextlib.suppress(OSError):
        if (found := os.stat(path)).st_nlink > 1:
            return found.st_dev, found.st_ino
    return os.path.realpath(path)


def _is_linked(file: File) -> tuple[bool, bool]:
    """Whether there is a link below the file's root, and whether there is one anywhere on its path."""
    real = os.path.realpath(file.path)
    return real != os.path.join(os.path.realpath(file.root), *file.steps), real != os.path.abspath(file.path)


def data_files(files: list[File], key: str) -> tuple[list[File], bool]:
    """The files that hold data, and whether they are HDF5. A damaged one is known by its name."""
    foreign.refuse_zarr(_folders(file for file in files if suffix(file.path) not in HDF5_SUFFIXES | _PARSED))
    files = [file for file in files if not re.fullmatch(_SPARKS_OWN, os.path.basename(file.path))] or files
    try:
        chosen = [file for file in files if suffix(file.path) in HDF5_SUFFIXES or is_hdf5(file.path)]
    except OSError as error:
        raise TrainkitError(f"{key}: cannot read {error.filename} ({error.strerror}). Repair or remove it.") from None
    are_hdf5 = bool(chosen)
    if not chosen:
        tables = [file for file in files if suffix(file.path) in TABLE_SUFFIXES]
        chosen = [file for file in tables if suffix(file.path) != ".txt"] or tables or files
        chosen = list(filter({*chosen, *(file for file in files if file.is_named)}.__contains__, files))
    kind, left_out = "HDF5" if are_hdf5 else "tables", sorted(set(files) - set(chosen))
    for file in left_out:
        if file.is_named or suffix(file.path) in (".cdf", ".nc3"):
            foreign.refuse_file(file.path, first_bytes(file.path))
            raise TrainkitError(f"{key} names {file.path}, but its other files are {kind}. Give files of one kind.")
    if others := [file.path for file in left_out]:
        log.warning(f"{key}: not reading {listing(others, 5)}, which are not {kind} like the rest.")
    finished = [file for file in chosen if not _is_work_in_progress(file, are_hdf5)] or chosen
    if others := sorted(file.path for file in set(chosen) - set(finished)):
        log.warning(
            f"{key}: not reading {listing(others, 5)}, since a name that starts with _ marks unfinished work, as in "
            f"Spark and pandas. To read such a file, name it in {key}."
        )
    return finished, are_hdf5


def _is_work_in_progress(file: File, is_hdf5: bool) -> bool:
    *folders, name = file.steps
    if is_hdf5:
        return "_temporary" in folders
    is_parquet = suffix(name) in (".parquet", ".pq")
    return any(step.startswith("_") and "=" not in step for step in [*folders, *[name] * is_parquet])


def _folders(files: Iterable[File]) -> list[str]:
    """The folders from each file's root down to the file, the outer ones first."""
    steps = {(file.root, *file.steps[:depth]) for file in files for depth in range(len(file.steps))}
    return [os.path.join(*each) for each in sorted(steps)]


def group_names(files: Sequence[File]) -> dict[str, str]:
    """By its path, what each file is called as a group. Moving the data or adding to it leaves that the same."""
    stems = {file.path: os.path.splitext("/".join(file.steps))[0] for file in files}
    counts = Counter(stems.values())
    return {path: stem if counts[stem] == 1 else os.path.normpath(path) for path, stem in stems.items()}
