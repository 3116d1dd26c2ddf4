"""What every file format is reduced to: parts, each with some rows of named columns."""

import contextlib
import glob
import math
import mmap
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from trainkit.config.schema import FieldConfig, Key
from trainkit.errors import TrainkitError

Kind = Literal["number", "text", "ragged"]  # the last two are read as arrays of objects
_MAP_FROM = 1 << 20  # bytes; below this a read is cheaper than a mapping
TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".txt", ".dat", ".data", ".jsonl", ".ndjson", ".json", ".parquet", ".pq"}
HDF5_SUFFIXES = {".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".nc", ".nc4", ".mat"}


class BadData(TrainkitError):
    """A sample or file that `data.on_error=skip` may leave out."""

    def __init__(
        self, file: str, reason: str, fix: str = "Repair it", row: int | None = None, unit: str = "row"
    ) -> None:
        self.record = {"file": file, **({} if row is None else {unit: row}), "reason": reason}
        where = file if row is None else f"{file}, {unit} {row}"
        super().__init__(f"{where}: {reason}. {fix}, or set data.on_error=skip to leave it out.")

    def __reduce__(self) -> Any:
        return TrainkitError, self.args


class Handles(contextlib.ExitStack):
    """Whatever one read opens. Nothing stays open between reads, so there is nothing to leak, lock or fork."""

    def __init__(self) -> None:
        super().__init__()
        self._open: dict[Any, Any] = {}

    def get(self, name: Any, make: Callable[[], Any], close: Callable[[Any], Any] | None = None) -> Any:
        if name not in self._open:
            self._open[name] = make()
            if close:
                self.callback(close, self._open[name])
        return self._open[name]

    def close(self) -> None:
        self._open.clear()
        super().close()


@dataclass(frozen=True, slots=True)
class Column:
    read: Callable[[Handles, int, int], np.ndarray]  # rows start to stop, as stored
    dtype: np.dtype
    shape: tuple[int, ...] = ()  # of one row; for a ragged column, the longest if known
    kind: Kind = "number"
    labels: Sequence[str] | dict[int, str] | None = None  # what its integers stand for
    is_category: bool = False  # the file itself says so
    stacked: bool = False  # `convert` made it from all of its field's keys
    is_contiguous: bool = False  # so a long read maps the file instead of copying it
    chunk_rows: int = 1
    missing: float | None = None  # a value that the file uses for "none"


@dataclass(frozen=True, slots=True)
class Part:
    file: str
    rows: int
    columns: dict[str, list[Column]]  # by field
    first_row: int = 0  # in its file


@dataclass
class Skipped:
    """Decides what becomes of bad data, and remembers what was left out."""

    allowed: bool
    records: dict[str, dict[str, Any]] = field(default_factory=dict)

    def add(self, bad: BadData) -> None:
        if not self.allowed:
            raise bad
        self.records[str(bad.record)] = bad.record


def keys_of(name: str, config: FieldConfig) -> list[Key]:
    return config.key if isinstance(config.key, list) else [name if config.key is None else config.key]


def read_bytes(descriptor: int, offset: int, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    length = math.prod(shape) * dtype.itemsize
    if os.fstat(descriptor).st_size < offset + length:
        raise OSError("the file is truncated")
    if length < _MAP_FROM:
        return np.frombuffer(os.pread(descriptor, length, offset), dtype).reshape(shape)
    lead = offset % mmap.ALLOCATIONGRANULARITY
    pages = mmap.mmap(descriptor, lead + length, mmap.MAP_SHARED, mmap.PROT_READ, offset=offset - lead)
    with contextlib.suppress(AttributeError, OSError):  # a cold file is then read 2 MB at a time
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(shape, dtype, pages, lead)


def objects(items: Sequence[Any]) -> np.ndarray:
    return np.fromiter(items, object, len(items))


def is_hdf5(path: str) -> bool:
    """The signature is at 0, or after a user block of 512 bytes times a power of two."""
    with open(path, "rb") as file:
        for offset in (0, *(512 << power for power in range(12))):
            file.seek(offset)
            if file.read(8) == b"\x89HDF\r\n\x1a\n":
                return True
    return False


def suffix(path: str) -> str:
    return Path(path.lower().removesuffix(".gz").removesuffix(".bz2").removesuffix(".zst")).suffix


def list_files(patterns: str | list[str], key: str) -> list[str]:
    """Files, folders (with those below them) and globs, each in sorted order."""
    files = []
    for given in [patterns] if isinstance(patterns, str) else patterns:
        pattern = os.path.expanduser(given)
        if not os.path.exists(pattern):
            pattern = pattern.replace("\\", "/")  # written on Windows
        matches = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
        if not matches:
            raise TrainkitError(f"{key}={given}: there is no such file or folder. Paths start from {os.getcwd()}.")
        for match in matches:
            found = _walk(match) if os.path.isdir(match) else [match]
            if not found and len(matches) == 1:
                raise TrainkitError(f"{key}={given}: the folder is empty. Put the data there, or correct the path.")
            files += found
    return files


def _walk(folder: str) -> list[str]:
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [os.path.join(parent, name) for name in names if not name.startswith(".")]
    return sorted(found)
