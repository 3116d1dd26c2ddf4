"""Finding the files that a setting names, and noticing when one of them changes."""

import contextlib
import itertools
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar
from urllib.parse import unquote

from trainkit.data.readers import foreign
from trainkit.data.storage import storage_of
from trainkit.data.storage.interface import State, fetched_ahead
from trainkit.data.versions import Rules
from trainkit.errors import TrainkitError, listing

log = logging.getLogger(__name__)
T = TypeVar("T")

TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".txt", ".dat", ".data", ".jsonl", ".ndjson", ".json", ".parquet", ".pq"}
HDF5_SUFFIXES = {".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".nc", ".nc4", ".mat"}
_PARSED = TABLE_SUFFIXES - {".json"}  # no file of a Zarr store has one of these
_SURELY_TABLES = {".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".pq"}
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
    """A file's state when it was opened, for noticing that it has changed."""

    path: str
    state: State | None

    @classmethod
    def of(cls, path: str) -> "Stamp":
        return cls(path, storage_of(path).state(path))

    def change(self) -> str | None:
        now = Stamp.of(self.path).state
        if now == self.state or self.state is None:
            return None
        if now is None:
            return f"{self.path} was removed during the run"
        if now.identity != self.state.identity:
            return f"{self.path} was replaced during the run"
        return f"{self.path} was {'truncated' if now.size < self.state.size else 'changed'} during the run"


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


def size_of(path: str) -> int:
    state = storage_of(path).state(path)
    return state.size if state else 0


def lookahead_of(paths: Iterable[str]) -> int:
    return max((storage.lookahead for storage in set(map(storage_of, paths))), default=0)


def fetch_ends(path: str) -> int:
    return storage_of(path).fetch_ends(path)


def to_be_opened(items: Sequence[T], path_of: Callable[[T], str] = str) -> Iterator[T]:
    """The items, while the files of the next ones are made ready to open."""
    return fetched_ahead(items, lambda item: fetch_ends(path_of(item)), lookahead_of(map(path_of, items)))


def refresh(paths: Iterable[str]) -> None:
    """Look at the files again, so that `unchanged` also notices a change to one whose bytes are all cached."""
    for storage, own in itertools.groupby(paths, storage_of):
        storage.refresh(own)


def on_disk(paths: Iterable[str]) -> list[str]:
    return [path for storage, own in itertools.groupby(paths, storage_of) for path in storage.on_disk(list(own))]


def is_hdf5(path: str) -> bool:
    """The signature is at 0, or after a user block of 512 bytes times a power of two."""
    storage, offsets = storage_of(path), (0, *(512 << power for power in range(12)))
    storage.fetch(path, [(offset, offset + 8) for offset in offsets])
    with contextlib.closing(storage.open(path)) as file:
        return any(file.read(offset, 8) == b"\x89HDF\r\n\x1a\n" for offset in offsets)


def first_bytes(path: str) -> bytes:
    with contextlib.suppress(OSError), contextlib.closing(storage_of(path).open(path)) as file:
        return bytes(file.read(0, 32))
    return b""


def suffix(path: str) -> str:
    return Path(path.lower().removesuffix(".gz").removesuffix(".bz2").removesuffix(".zst")).suffix


def natural(path: str) -> list[str | int]:
    """A key by which day_2 comes before day_10."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"([0-9]+)", path))]


def list_files(patterns: str | list[str], key: str, order: str | None = None) -> list[File]:
    """Files, folders (with those below them) and globs. Those of each pattern are in sorted order."""
    files: list[File] = []
    for storage, own in itertools.groupby([patterns] if isinstance(patterns, str) else patterns, storage_of):
        for paths, root, is_named in storage.find(list(own), key):
            files += [File(path, root, is_named) for path in (paths if order == "name" else sorted(paths, key=natural))]
    return _each_once(files, key)


def one_file(given: str, key: str) -> str:
    """The path of the file that a setting names."""
    (found,) = storage_of(given).find([given], key)
    if not found.is_named:
        raise TrainkitError(f"{key}={given}: there is no such file, only a folder or a glob. Name one file.")
    return found.paths[0]


def _each_once(files: list[File], key: str) -> list[File]:
    """Leave out the further names that links give to a file. One name that is listed twice is meant."""
    names: dict[object, list[File]] = defaultdict(list)
    for file in files:
        names[storage_of(file.path).identity(file.path)].append(file)
    chosen = {(min(same, key=_is_linked) if len(same) > 1 else same[0]).path for same in names.values()}
    if others := [file.path for file in files if file.path not in chosen]:
        log.warning(
            f"{key}: not reading {listing(others, 5)}, which are other names for files that are read. To read a file "
            "twice, list its name twice."
        )
    return [file for file in files if file.path in chosen]


def _is_linked(file: File) -> tuple[bool, bool]:
    """Whether there is a link below the file's root, and whether there is one anywhere on its path."""
    real = os.path.realpath(file.path)
    return real != os.path.join(os.path.realpath(file.root), *file.steps), real != os.path.abspath(file.path)


def data_files(files: list[File], key: str, rules: Rules) -> tuple[list[File], bool]:
    """The files that hold data, and whether they are HDF5. A damaged one is known by its name."""
    foreign.refuse_zarr(_folders(file for file in files if suffix(file.path) not in HDF5_SUFFIXES | _PARSED))
    files = [file for file in files if not re.fullmatch(_SPARKS_OWN, os.path.basename(file.path))] or files
    try:
        doubtful = [file.path for file in files if _needs_a_look(file, len(files))]
        signed = set(filter(is_hdf5, to_be_opened(doubtful)))
    except OSError as error:
        raise TrainkitError(f"{key}: cannot read {error.filename} ({error.strerror}). Repair or remove it.") from None
    chosen = [file for file in files if suffix(file.path) in HDF5_SUFFIXES or file.path in signed]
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
    if rules.refuses and left_out and (missed := _of_the_same_series(left_out, chosen)):
        raise TrainkitError(
            f"{key}: the data would lack {listing(missed, 5)}, named like the other files, which are {kind}. Convert "
            f"or remove such files, or give a pattern that leaves them out, such as *{Path(chosen[0].path).suffix}."
        )
    if others := [file.path for file in left_out]:
        log.warning(f"{key}: not reading {listing(others, 5)}, which are not {kind} like the rest.")
    finished = [file for file in chosen if not _is_work_in_progress(file, are_hdf5)] or chosen
    if others := sorted(file.path for file in set(chosen) - set(finished)):
        log.warning(
            f"{key}: not reading {listing(others, 5)}, since a name that starts with _ marks unfinished work, as in "
            f"Spark and pandas. To read such a file, name it in {key}."
        )
    return finished, are_hdf5


def _of_the_same_series(others: list[File], chosen: list[File]) -> list[str]:
    """Those such as day_3.xlsx beside day_1.csv. With a day_3.csv it would be a copy or a description of that."""

    def stem(file: File) -> str:
        folder, name = os.path.split(file.path)
        return os.path.join(folder, name.partition(".")[0])

    stems = set(map(stem, chosen))
    series = {re.sub("[0-9]+", "0", each) for each in stems}
    return [file.path for file in others if stem(file) not in stems and re.sub("[0-9]+", "0", stem(file)) in series]


def _needs_a_look(file: File, count: int) -> bool:
    """Whether only its contents tell if it is HDF5. A look costs requests, so many tables are taken at their word."""
    return suffix(file.path) not in (HDF5_SUFFIXES | _SURELY_TABLES if count > 16 else HDF5_SUFFIXES)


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
