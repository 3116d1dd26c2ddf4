"""What the readers need of a place that holds files."""

import abc
import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, NamedTuple, TypeVar

T = TypeVar("T")
Ranges = Iterable[tuple[int, int]]  # the start and stop of some runs of bytes
_MOST_AHEAD = 256  # items, however small they are


class State(NamedTuple):
    """What tells one version of a file from another."""

    size: int
    identity: object  # its inode, or an object's tag
    time: int = 0  # of its last change


class Found(NamedTuple):
    """The files that one path, folder or glob stands for, sorted by name."""

    paths: list[str]
    root: str  # the folder that was named, or the part of a glob before its first wildcard
    is_named: bool  # it is the path of a file


class OpenFile(abc.ABC):
    @abc.abstractmethod
    def read_into(self, memory: memoryview, offset: int) -> int:
        """Returns the number of bytes, which may be fewer than fit. Several threads may call this at once."""

    def read(self, offset: int, length: int) -> bytearray:
        found = bytearray(length)
        del found[self.read_into(memoryview(found), offset) :]
        return found

    def close(self) -> None:  # noqa: B027
        """Give back what it holds."""


class Storage(abc.ABC):
    follows_links: bool  # a library that reads one file can open others by the names in it

    @property
    def lookahead(self) -> int:
        """How many bytes to `fetch` before they are read. It is 0 where that gains nothing."""
        return 0

    @abc.abstractmethod
    def find(self, patterns: Sequence[str], key: str) -> list[Found]:
        """Raises for a pattern that has no files. Hidden ones do not count."""

    @abc.abstractmethod
    def state(self, path: str) -> State | None:
        """The latest that is known without a request. It is None for a file that is not there."""

    def refresh(self, paths: Iterable[str]) -> None:  # noqa: B027
        """Bring what `state` knows up to date."""

    @abc.abstractmethod
    def identity(self, path: str) -> object:
        """A value that all names of one file share."""

    @abc.abstractmethod
    def version(self, path: str) -> object:
        """A value that differs once the file has changed, also from one run to the next."""

    @abc.abstractmethod
    def open(self, path: str) -> OpenFile: ...

    @abc.abstractmethod
    def for_library(self, path: str) -> str | IO[bytes]:
        """What h5py or Arrow can open: a path, or else a file object."""

    @abc.abstractmethod
    def on_disk(self, paths: Sequence[str]) -> list[str]:
        """Paths that any code can open."""

    def fetch(self, path: str, ranges: Ranges) -> int:
        """Start to get bytes that will soon be read. Returns how many they are."""
        return 0

    def fetch_ends(self, path: str) -> int:
        """Fetch the two ends of a file, where formats describe their contents."""
        return 0


def fetched_ahead(items: Iterable[T], fetch: Callable[[T], int], lookahead: int) -> Iterator[T]:
    """The items, with `fetch` called on the next ones until they come to `lookahead` bytes."""
    if not lookahead:
        yield from items
        return
    waiting: collections.deque[tuple[T, int]] = collections.deque()
    ahead = 0
    for item in items:
        waiting.append((item, fetch(item)))
        ahead += waiting[-1][1]
        while ahead >= lookahead or len(waiting) > _MOST_AHEAD:
            ahead -= waiting[0][1]
            yield waiting.popleft()[0]
    yield from (item for item, _ in waiting)
