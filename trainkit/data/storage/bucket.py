"""Files at an address, read by ranges through a cache. All bytes of an open file are from one version of it."""

import atexit
import contextlib
import functools
import io
import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar

import xxhash

from trainkit import redaction
from trainkit.addresses import Address, Denied, Missing
from trainkit.config.data_schema import DataConfig
from trainkit.data.storage import listing
from trainkit.data.storage.cache import REQUESTS, Cache
from trainkit.data.storage.interface import Found, OpenFile, Ranges, State, Storage, fetched_ahead
from trainkit.errors import TrainkitError

if TYPE_CHECKING:
    from trainkit.data.storage.signed import SignedRequests

T = TypeVar("T")
_LEAST = 64 << 10  # bytes that a request gets when nothing says what will be read next
_GAP = 8 << 10  # bytes that are cheaper to fetch than to make two requests for
_SMALLEST_CACHE = 10**6  # bytes
_USUAL_CACHE = 2 << 30
_FOR_TABLES = 1 / 4  # of the cache
_COPIED = 4 << 20  # bytes at once


@dataclass(frozen=True, slots=True)
class _Object:
    """One version of a file."""

    path: str  # without any credentials, since messages and the parse cache hold it
    state: State
    address: Address = field(compare=False)
    bucket: "Bucket" = field(compare=False)
    look_again: Callable[[], object] = field(compare=False)  # repeats the request that found it

    def download_into(self, memory: memoryview, start: int) -> None:
        self.bucket.download_into(self, memory, start)


class Bucket(Storage):
    """It knows each file as it last saw it: in a listing, or in the reply to a read."""

    follows_links = False

    def __init__(self) -> None:
        self._objects: dict[str, _Object] = {}
        self._settings, self._share = (DataConfig.cache, _USUAL_CACHE), 1.0
        self.has_set_size = False
        self._start_anew()
        os.register_at_fork(after_in_child=self._start_anew)

    def _start_anew(self) -> None:
        """A forked process shares neither its parent's cache nor its connections."""
        self._lock = threading.Lock()
        self._cache: Cache | None = None
        self._signed: SignedRequests | None = None

    def use_cache(self, config: DataConfig) -> None:
        self.has_set_size = config.cache_size != "auto"
        self._change((config.cache, int(config.cache_size) if self.has_set_size else _USUAL_CACHE), 1.0)

    def share_cache(self) -> int:
        """A table's ranges are read only once, so they need little of the cache. Returns the bytes that are left."""
        self._change(self._settings, _FOR_TABLES)
        return int(self._settings[1] * (1 - _FOR_TABLES))

    def _change(self, settings: tuple[Any, int], share: float) -> None:
        if (self._settings, self._share) != (settings, share):
            old, self._cache, self._settings, self._share = self._cache, None, settings, share
            if old:
                old.close()

    @property
    def cache(self) -> Cache:
        if self._settings[1] < _SMALLEST_CACHE:
            raise TrainkitError("data.cache_size is too small to read an address through. Set it to 1MB or more.")
        with self._lock:
            self._cache = self._cache or Cache(self._folder(), int(self._settings[1] * self._share))
            return self._cache

    def _folder(self) -> Path:
        if isinstance(given := self._settings[0], str) and given != "auto":
            return Path(given).expanduser()
        folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "trainkit")
        with contextlib.suppress(OSError):
            if given:
                folder.mkdir(parents=True, exist_ok=True)
                if os.access(folder, os.W_OK):
                    return folder
        return Path(tempfile.gettempdir())

    @property
    def lookahead(self) -> int:
        return self.cache.lookahead

    def find(self, patterns: Sequence[str], key: str) -> list[Found]:
        servers: dict[str, Address] = {}  # those on one server share its client

        def address(pattern: str) -> Address:
            server = pattern if "::" in pattern else "/".join(pattern.split("/")[:3])
            return servers.setdefault(server, Address(pattern, key)).at(pattern.rstrip("/"))

        first, *others = map(address, patterns)
        return [self._find(first), *_at_once([functools.partial(self._find, other) for other in others])]

    def _find(self, address: Address) -> Found:
        """Try the address as a file, a folder and a glob. S3 may answer "denied" for a name that does not exist."""
        path, (root, pattern, prefix) = _without_credentials(address.text), listing.split_glob(address.text)
        denial = None
        try:
            if (file := self._look_at(address)) and file.state.size:  # an empty one may only mark a folder
                return Found([path], os.path.dirname(path), True)
        except Denied as error:
            file, denial = None, error
        is_glob = prefix != pattern and not root.endswith(":/")
        for folder, wanted, start in [(address, "", ""), *[(address.at(root), pattern, prefix)] * is_glob]:
            try:
                if names := listing.matching(self._list(folder, start), wanted):
                    path = _without_credentials(folder.text)
                    return Found([f"{path}/{name}" for name in names], path, False)
            except Denied as error:
                denial = error
        if file:
            return Found([path], os.path.dirname(path), True)
        raise denial or TrainkitError(
            f"{address.key}={path}: there is no such file or folder. Check the address, and the storage's endpoint."
        )

    def _look_at(self, address: Address) -> _Object | None:
        path, details = _without_credentials(address.text), address.details()
        if not details or details["type"] != "file":
            self._objects.pop(path, None)
            return None
        again = functools.partial(self._look_at, address)
        self._objects[path] = _Object(path, listing.state_of(address, details), address, self, again)
        return self._objects[path]

    def _list(self, folder: Address, prefix: str = "") -> list[str]:
        root, states = _without_credentials(folder.text) + "/", listing.objects_under(folder, prefix)
        again = functools.partial(self._list, folder, prefix)
        for path in list(self._objects):
            if path.startswith(root + prefix) and path.removeprefix(root) not in states:
                self._objects.pop(path, None)
        for name, state in states.items():
            self._objects[root + name] = _Object(root + name, state, folder / name, self, again)
        return list(states)

    def refresh(self, paths: Iterable[str]) -> None:
        _at_once({known.look_again for known in map(self._objects.get, paths) if known})

    def state(self, path: str) -> State | None:
        known = self._objects.get(path)
        return known.state if known else None

    def identity(self, path: str) -> object:
        return path

    def version(self, path: str) -> object:
        return tuple(self._object(path).state)

    def _object(self, path: str) -> _Object:
        if known := self._objects.get(path) or self._look_at(Address(path, "data")):
            return known
        raise FileNotFoundError(2, "there is no such file", path)

    def download_into(self, file: _Object, memory: memoryview, start: int) -> None:
        """Raises OSError if the file is no longer that version. `state` then tells what became of it."""

        def is_same(client: Any, path: str) -> bool:
            return listing.state_of(file.address, client.info(path)) == file.state

        def read(client: Any, path: str) -> bytes | None:
            try:
                contents = client.cat_file(path, start=start, end=start + len(memory))
                if len(contents) != len(memory):
                    raise OSError(f"the server sent {len(contents):,} bytes for a range of {len(memory):,}")
            except OSError:
                if is_same(client, path):
                    raise
                return None
            return contents if is_same(client, path) else None

        with contextlib.suppress(Missing):
            if self._signed_requests().read_into(file.address, file.state.identity, memory, start):
                return
            if contents := file.address.attempt("read", read):
                memory[:] = contents
                return
        if self._look_at(file.address) == file:
            raise TrainkitError(f"{file.address.key}: {file.path} keeps changing. Use a copy that nothing writes to.")
        raise OSError(f"{file.path} has changed")

    def _signed_requests(self) -> "SignedRequests":
        from trainkit.data.storage.signed import SignedRequests

        with self._lock:
            if not self._signed:
                self._signed = SignedRequests()
                atexit.register(self._signed.close)
            return self._signed

    def fetch(self, path: str, ranges: Ranges) -> int:
        if not (file := self._objects.get(path)):
            return 0
        joined: list[list[int]] = []
        for start, stop in sorted(ranges):
            if joined and start <= joined[-1][1] + _GAP:
                joined[-1][1] = max(joined[-1][1], min(stop, file.state.size))
            elif 0 <= start < min(stop, file.state.size):
                joined.append([start, min(stop, file.state.size)])
        cache, room = self.cache, 4 * self.lookahead  # more would push its own start out of the cache
        for start, stop in joined:
            if room > 0:
                cache.fetch(file, start, min(stop, start + room))
            room -= stop - start
        return sum(stop - start for start, stop in joined)

    def fetch_ends(self, path: str) -> int:
        size = state.size if (state := self.state(path)) else 0
        return self.fetch(path, [(0, _LEAST), (max(0, size - _LEAST), size)])

    def open(self, path: str) -> "_RemoteFile":
        return _RemoteFile(self._object(path))

    def for_library(self, path: str) -> IO[bytes]:
        return _FileObject(self.open(path))  # type: ignore[return-value]

    def on_disk(self, paths: Sequence[str]) -> list[str]:
        from trainkit.data.storage.copies import copied

        root = "/".join(os.path.commonprefix([path.split("/")[:-1] for path in paths]))  # noqa: RUF071 - by steps
        files = {_inside(path.removeprefix(root)): self._object(path) for path in paths}
        name = xxhash.xxh3_128_hexdigest(repr([(file.path, *file.state) for file in files.values()]).encode())
        sizes = {path: file.state.size for path, file in files.items()}
        folder = copied(self._folder() / "copies", name, sizes, lambda path, to: self._copy(files[path], to))
        redaction.copies[str(folder)] = root
        return [str(folder / _inside(path.removeprefix(root))) for path in paths]

    def _copy(self, file: _Object, to: Path) -> None:
        ranges = ((start, start + _COPIED) for start in range(0, file.state.size, _COPIED))
        with to.open("wb") as copy:
            for start, _ in fetched_ahead(ranges, lambda each: self.fetch(file.path, [each]), self.lookahead // 2):
                try:
                    contents = _RemoteFile(file).read(start, min(_COPIED, file.state.size - start))
                except OSError:
                    raise TrainkitError(f"{file.path} changed while it was being copied. Start again.") from None
                copy.write(contents)


class _RemoteFile(OpenFile):
    def __init__(self, file: _Object) -> None:
        self._file, self.size = file, file.state.size

    def read_into(self, memory: memoryview, offset: int) -> int:
        memory = memory[: max(0, self.size - offset)]
        if memory:
            self._file.bucket.cache.read_into(self._file, memory, offset, min(offset + _LEAST, self.size))
        return len(memory)


class _FileObject(io.RawIOBase):
    def __init__(self, file: _RemoteFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = self._file.read_into(memoryview(buffer).cast("B"), self._position)
        self._position += count
        return count


def _without_credentials(address: str) -> str:
    if redaction.without_credentials(address) == address:
        return address
    return re.sub(r"(?<=://)\*\*\*@|\?.*\*\*\*.*", "", redaction.without_credentials(address))


def _inside(name: str) -> str:
    """An object's name as a relative path that cannot leave its folder."""
    return "/".join(f"_{step}" if step in ("", ".", "..") else step for step in name.removeprefix("/").split("/"))


def _at_once(calls: Iterable[Callable[[], T]]) -> list[T]:
    pool = ThreadPoolExecutor(REQUESTS // 4)
    try:
        return list(pool.map(lambda call: call(), calls))
    finally:
        pool.shutdown(cancel_futures=True)
