"""Where a run's checkpoints are kept."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from trainkit.checkpoint.manifest import Manifest
from trainkit.checkpoint.reader import Checkpoint
from trainkit.checkpoint.tensorfile import Buffers


@dataclass(frozen=True)
class Staged:
    """One process's part of a checkpoint, ready to be written. Files are named by their path from its folder."""

    name: str
    files: Mapping[str, Buffers]
    manifest: Manifest  # the store adds the files' records
    needed: Sequence[str]  # further files that it lists, which this save or an earlier one wrote


class Store(Protocol):
    """Every process has one, and makes the same calls."""

    def path_of(self, step: int) -> Path: ...

    def has(self, file: str) -> bool:
        """Whether a later checkpoint may point to this file."""

    def begin(self, resumed: Checkpoint | None) -> bool:
        """The run will go ahead. If it resumes one of this store's checkpoints, make that the last and return True."""

    def write(self, staged: Staged) -> None:
        """The checkpoint appears whole or not at all."""

    def arrange(self, last: int, best: int | None, also: Sequence[int]) -> None:
        """Point `last` and `best` at these steps, and remove old checkpoints other than `best` and `also`."""
