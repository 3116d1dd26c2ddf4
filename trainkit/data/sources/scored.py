"""The batches of a split that are scored."""

import contextlib
import itertools
from collections.abc import Generator

from trainkit.data.sampling.order import Cursor
from trainkit.data.sampling.stitching import Stitcher
from trainkit.data.sources.source import Batch, Source


class Scored(Source):
    """At most `limit` batches of another source.

    With `keeps_whole` there are no micro-batches, and with `takes_turns` every process is given all batches whole.
    """

    def __init__(self, source: Source, limit: int | None, keeps_whole: bool, takes_turns: bool) -> None:
        self._source, self._limit, self._keeps_whole, self._takes_turns = source, limit, keeps_whole, takes_turns
        self.reading, self.samples, self.fields = source.reading, source.samples, source.fields
        if limit and source.samples:
            self.samples = min(source.samples, limit * source.reading.batch_size)

    def peek(self, rows: int, parts: int = 1, count: int = 1) -> list[Batch]:
        return self._source.peek(rows, parts, count)

    def stitcher(self) -> Stitcher | None:
        return None if self._takes_turns else self._source.stitcher()

    def fingerprint(self) -> str:
        return self._source.fingerprint()

    def _batches(self, at: Cursor, parts: int) -> Generator[Batch, None, None]:
        if self._takes_turns:
            batches = self._source.whole_batches(at.rank, at.world)
        else:
            batches = self._source.batches(at.epoch, at.start, at.rank, at.world, 1 if self._keeps_whole else parts)
        with contextlib.closing(batches):
            yield from itertools.islice(batches, self._limit)
