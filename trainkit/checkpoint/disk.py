"""The store in a run's checkpoints/ folder. Each process writes its files aside, and one rename commits them all."""

import functools
import os
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from trainkit.base.files import explaining, replacing, sync
from trainkit.base.world import World
from trainkit.checkpoint import blocks, folder, manifest
from trainkit.checkpoint.blocks import Record
from trainkit.checkpoint.manifest import MANIFEST, name_of, outside
from trainkit.checkpoint.reader import Checkpoint
from trainkit.checkpoint.retention import Retention
from trainkit.checkpoint.store import Staged
from trainkit.errors import TrainkitError


class DiskStore:
    def __init__(self, path: Path, keep: int, world: World) -> None:
        self._path, self._keep, self._world = path, keep, world
        self._records: dict[str, Record] = {}  # of the files that a later checkpoint may point to

    @functools.cached_property
    def _retention(self) -> Retention:
        return Retention(self._path, self._keep)

    def path_of(self, step: int) -> Path:
        return self._path / name_of(step)

    def has(self, file: str) -> bool:
        return file in self._records and (self._path / file.removeprefix("../")).is_file()

    def carry_on(self, checkpoint: Checkpoint) -> bool:
        if checkpoint.path.parent != self._path.resolve():
            return False
        self._remember(checkpoint.path.name, checkpoint.manifest["files"])
        self._world.first(lambda: self._set_aside_after(checkpoint.path.name))
        return True

    def _set_aside_after(self, name: str) -> None:
        """A resume passes over later checkpoints only if they are damaged."""
        saved = folder.saved(self._path)
        for path in saved[saved.index(self._path / name) + 1 :]:
            path.rename(path.with_name(f"damaged-{path.name}-{int(time.time())}"))

    def _remember(self, name: str, records: dict[str, Record]) -> None:
        self._records |= {outside(name, file): record for file, record in records.items()}

    def write(self, staged: Staged) -> None:
        aside = self._path / f".{staged.name}.partial"
        try:
            by_rank = self._world.together(lambda: self._write_files(staged, aside))
            records = {file: record for own in by_rank for file, record in own.items()}
            self._world.first(lambda: self._commit(staged, aside, records))
        except TrainkitError:
            shutil.rmtree(aside, ignore_errors=True)
            raise
        self._remember(staged.name, records)

    def _write_files(self, staged: Staged, aside: Path) -> dict[str, Record]:
        records = {}
        with explaining(self._path / staged.name):
            aside.mkdir(parents=True, exist_ok=True)
            for file, pieces in staged.files.items():
                if not file.startswith("../"):
                    records[file] = blocks.write(aside / file, pieces)
                    continue
                path = self._path / file.removeprefix("../")
                with replacing(path) as partial:
                    records[file] = blocks.write(partial, pieces)
                sync(path.parent)
        return records

    def _commit(self, staged: Staged, aside: Path, written: dict[str, Record]) -> None:
        if absent := [file for file in written if not (aside / file).exists()]:
            raise TrainkitError(
                f"{aside / absent[0]} cannot be seen from the first machine. "
                "Put the run folder (hydra.run.dir) on a file system that all machines share."
            )
        files = written | {file: self._records[file] for file in staged.needed if file not in written}
        retention = self._retention  # which lists the folder before this checkpoint is in it
        with explaining(self._path / staged.name):
            blocks.write(aside / MANIFEST, [manifest.as_bytes(staged.manifest | {"files": files})])
            sync(aside)
            aside.rename(self._path / staged.name)
            sync(self._path)
        retention.add(staged.name)

    def arrange(self, last: int, best: int | None, also: Sequence[int]) -> None:
        if self._world.rank == 0:
            self._point("last", last)
            self._point("best", best if best is not None and self.path_of(best).is_dir() else None)
            self._retention.tidy([*also, *([] if best is None else [best])])

    def _point(self, name: str, step: int | None) -> None:
        """The link is relative, so that the run folder can move. Without links, a file holds the name."""
        link, aside = self._path / name, self._path / f".{name}.partial"
        with explaining(link):
            if link.is_dir() and not link.is_symlink():  # a copy of the run folder followed it
                shutil.rmtree(link)
            if step is None:
                link.unlink(missing_ok=True)
                return
            aside.unlink(missing_ok=True)
            try:
                aside.symlink_to(name_of(step))
            except (OSError, NotImplementedError):
                aside.write_text(name_of(step) + "\n")
            os.replace(aside, link)
