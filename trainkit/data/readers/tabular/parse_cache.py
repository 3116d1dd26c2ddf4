"""Keeping parsed tables between runs, so that trials, resumes and the ranks of a machine parse them only once."""

import contextlib
import dataclasses
import functools
import logging
import math
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock
import pyarrow as pa
import xxhash

from trainkit.base.files import explaining
from trainkit.config.data_schema import FieldConfig
from trainkit.data.files import TABLE_SUFFIXES, File, lookahead_of, suffix, to_be_opened
from trainkit.data.readers.tabular.blocks import Request
from trainkit.data.readers.tabular.excerpts import Excerpts
from trainkit.data.readers.tabular.formats import is_parquet
from trainkit.data.readers.tabular.parsed import Index, Parsed
from trainkit.data.readers.tabular.parser import Parser
from trainkit.data.storage import BUCKET, storage_of
from trainkit.data.stores.columns import Part, Prepare
from trainkit.errors import size

log = logging.getLogger(__name__)

_LARGEST_SHARE = 0.1  # of the disk
_LONGEST_UNUSED = 30 * 24 * 3600  # seconds
_SILENT_WAIT = 2  # seconds
_OURS = "[0-9a-f]" * 32


def parts_of(files: Sequence[File], request: Request, cache: str | bool) -> tuple[list[Part], Prepare | None]:
    """Parse the files, or take them from the cache. Warnings from parsing are repeated either way."""
    room = _room(files)
    if folder := _folder(cache):
        with explaining(folder, "Free some space there, or set data.cache to another folder."):
            folder.mkdir(parents=True, exist_ok=True)
            spare = 0 if BUCKET.has_set_size else shutil.disk_usage(folder).free / 2  # for a copy that processes share
            parsed, index = _cached(files, request, folder, max(room, spare))
    else:
        with explaining(Path(tempfile.gettempdir()), "Free some space there, or set TMPDIR to another folder."):
            parsed = Parsed(tempfile.TemporaryFile())  # noqa: SIM115 - `Parsed` closes it
            index = _parse(files, request, parsed, room, "")
    for warning in index["warnings"]:
        request.warn(warning)
    request.skipped.records |= {str(record): record for record in index["skipped"]}
    if index["is_whole"]:
        return parsed.parts(index, parsed.labels(index)), None
    excerpts = Excerpts(parsed, index, files, request, folder or Path(tempfile.gettempdir()), int(room))
    log.warning(
        f"{files[0].path}{' and others' * (len(files) > 1)}: the parsed columns take {size(index['bytes'])}, which "
        f"data.cache_size has no room for. So each epoch fetches and parses them again, and a shuffled one about "
        f"{excerpts.passes} times. Raise data.cache_size as far as the disk allows."
    )
    return excerpts.parts, excerpts.prepare


def _room(files: Sequence[File]) -> float:
    """The bytes of parsed values that may be kept. Text can be read only from its start, so it is kept whole."""
    is_text = any(suffix(file.path) in TABLE_SUFFIXES - {".parquet", ".pq"} for file in files)
    return math.inf if is_text or not lookahead_of(file.path for file in files) else BUCKET.share_cache()


def _parse(files: Sequence[File], request: Request, out: Parsed, room: float, source: str) -> Index:
    is_bounded = room < math.inf and all(map(is_parquet, to_be_opened([file.path for file in files])))
    return Parser(out, request, room if is_bounded else math.inf).parse(files, source)


def _folder(cache: str | bool) -> Path | None:
    if cache != "auto":
        return Path(cache).expanduser() if isinstance(cache, str) else None
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "trainkit")
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    log.warning(f"{folder} cannot be written, so tables are parsed anew in each run. Set data.cache to a folder.")
    return None


def _cached(files: Sequence[File], request: Request, folder: Path, room: float) -> tuple[Parsed, Index]:
    """Open or make a cache entry. It is named by paths and settings, so a changed file replaces its old entry."""
    fields = {name: _as_parsed(each) for name, each in request.fields.items()}
    settings = fields, request.csv, request.skipped.allowed, request.every_row, request.optional, request.rules
    name = _digest(files, [storage_of(file.path).identity(file.path) for file in files], settings)
    versions = [storage_of(file.path).version(file.path) for file in files]
    path, source = folder / f"{name}.parsed", _digest(_version(), versions)
    with _locked(path.with_suffix(".lock"), files[0].path):
        with contextlib.suppress(FileNotFoundError):
            parsed = Parsed(open(path, "rb"))  # noqa: SIM115
            if (index := parsed.index(source)) and (index["is_whole"] or index["bytes"] > room):
                with contextlib.suppress(OSError):  # another user's
                    path.touch()
                log.info(f"{files[0].path}{' and others' * (len(files) > 1)}: already parsed, in {folder}")
                return parsed, index
        _evict(folder, path)
        aside = folder / f"{name}.{os.urandom(4).hex()}.partial"
        try:
            parsed = Parsed(open(aside, "w+b"))  # noqa: SIM115
            parsed.finish(index := _parse(files, request, parsed, room, source))
            with contextlib.suppress(FileNotFoundError):  # the cache has been cleared meanwhile
                aside.replace(path)
        finally:
            aside.unlink(missing_ok=True)
    return parsed, index


def _as_parsed(config: FieldConfig) -> FieldConfig:
    """A field's settings, without those that apply after parsing, so that a sweep over them shares one entry."""
    category = config.category or config.is_category
    return dataclasses.replace(
        config, category=category, min_count=None, max_size=None, vocabulary=None, shape=None, steps=None, positive=None
    )


def _digest(*things: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(things).encode())


@functools.cache
def _version() -> str:
    """A digest of the readers' code, since another release may read a file differently."""
    package = Path(__file__).parents[1]
    return _digest(pa.__version__, *(each.read_bytes() for each in sorted(package.rglob("*.py"))))


@contextlib.contextmanager
def _locked(path: Path, table: str) -> Iterator[None]:
    """Hold a lock, if the file system has them. Without one, each process parses for itself, which is only slower."""
    lock = filelock.FileLock(path)
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):
            try:
                held.enter_context(lock.acquire(_SILENT_WAIT))
            except filelock.Timeout:
                log.info(
                    f"Waiting for another process to parse {table}; it holds {path}. data.cache=false does not wait."
                )
                held.enter_context(lock)
        yield


def _evict(folder: Path, own: Path) -> None:
    """Remove what killed runs left, and the entries used longest ago. A run that has one open can still read it."""
    for path in [own, *folder.glob(f"{own.stem}.*.partial")]:
        path.unlink(missing_ok=True)
    for path in folder.glob(f"{_OURS}.*.partial"):
        with contextlib.suppress(OSError), filelock.FileLock(folder / f"{path.name.partition('.')[0]}.lock", 0):
            path.unlink()
    room = _LARGEST_SHARE * shutil.disk_usage(folder).total
    with contextlib.suppress(OSError):  # another run is doing the same
        entries = {path: path.stat() for path in folder.glob(f"{_OURS}.parsed")}
        for path, found in sorted(entries.items(), key=lambda entry: -entry[1].st_mtime):
            room -= found.st_size
            if room < 0 or found.st_mtime < time.time() - _LONGEST_UNUSED:
                path.unlink()
                path.with_suffix(".lock").unlink(missing_ok=True)
