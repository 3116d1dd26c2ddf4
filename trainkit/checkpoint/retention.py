"""Removing the checkpoints that are no longer wanted."""

import collections
import contextlib
import shutil
from collections.abc import Collection
from pathlib import Path

from trainkit.checkpoint import folder, manifest
from trainkit.checkpoint.blocks import Damaged


class Retention:
    """Removes old checkpoints. It reads the folder only once, so a save takes no longer when many are kept."""

    def __init__(self, path: Path, keep: int) -> None:
        self._path, self._keep = path, keep
        self._latest: collections.deque[str] = collections.deque()
        self._older: list[str] = []
        self._needs: dict[str, set[str]] = {}
        self._needed: collections.Counter[str] = collections.Counter()
        for each in folder.saved(path):
            self.add(each.name)

    def add(self, name: str) -> None:
        self._needs[name] = set()
        with contextlib.suppress(Damaged):
            self._needs[name] = manifest.needs(manifest.read(self._path / name / manifest.MANIFEST))
        self._needed.update(self._needs[name])
        self._latest.append(name)
        if len(self._latest) > self._keep:
            self._older.append(self._latest.popleft())

    def tidy(self, also: Collection[int]) -> None:
        """Keep the last few, those of the steps in `also`, and whichever hold files that any of them needs."""
        wanted = set(map(manifest.name_of, also))
        for name in self._older[::-1]:  # those that need others go first
            if name not in wanted and not self._needed[name]:
                self._older.remove(name)
                self._needed.subtract(needs := self._needs.pop(name))
                with contextlib.suppress(FileNotFoundError):  # its owner has removed it
                    shutil.rmtree((self._path / name).rename(self._path / f".{name}.removed"), ignore_errors=True)
                for file in (each for each in needs if each.startswith(manifest.SHARED) and not self._needed[each]):
                    (self._path / file).unlink(missing_ok=True)
