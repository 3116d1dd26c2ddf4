"""Which checkpoints are no longer wanted."""

import collections
from collections.abc import Collection, Iterator

from trainkit.checkpoint.manifest import SHARED


class Retention:
    """It is told of each checkpoint once, so a save takes no longer when many are kept."""

    def __init__(self, keep: int) -> None:
        self._keep = keep
        self._latest: collections.deque[str] = collections.deque()
        self._older: list[str] = []
        self._needs: dict[str, set[str]] = {}
        self._needed: collections.Counter[str] = collections.Counter()

    def add(self, name: str, needs: set[str]) -> None:
        self._needs[name] = needs
        self._needed.update(needs)
        self._latest.append(name)
        if len(self._latest) > self._keep:
            self._older.append(self._latest.popleft())

    def unwanted(self, also: Collection[str]) -> Iterator[str]:
        """The checkpoints and shared files to remove. The last few stay, those in `also`, and all that they need."""
        for name in self._older[::-1]:  # those that need others go first
            if name not in also and not self._needed[name]:
                self._older.remove(name)
                self._needed.subtract(needs := self._needs.pop(name))
                yield name
                yield from (each for each in needs if each.startswith(SHARED) and not self._needed[each])
