"""Work done ahead of its use, on other threads."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")


def in_background(items: Iterator[T]) -> Generator[T, None, None]:
    """The same items, with the next one being made on another thread."""
    with contextlib.closing(ahead(lambda _: list(itertools.islice(items, 1)), itertools.count())) as nexts:
        for (item,) in itertools.takewhile(bool, nexts):
            yield item


def ahead(function: Callable[[T], U], items: Iterable[T], threads: int = 1) -> Generator[U, None, None]:
    """`map`, with the next results being made in the background."""
    pool = ThreadPoolExecutor(threads)
    waiting: collections.deque[Future[U]] = collections.deque()
    try:
        for item in items:
            if len(waiting) < threads:
                waiting.append(pool.submit(function, item))
                continue
            result = [waiting.popleft().result()]
            waiting.append(pool.submit(function, item))
            del item
            yield result.pop()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
