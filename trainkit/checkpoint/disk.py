"""The store in a run's checkpoints/ folder. Each process writes its files aside, and one rename commits them all."""

import contextlib
import os
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from trainkit.base.files import explaining, replacing, sync
from trainkit.base.world import World
from trainkit.checkpoint import blocks, folder, manifest
from trainkit.checkpoint.blocks import Damaged, Record
from trainkit.checkpoint.manifest import MANIFEST, Manifest, name_of, outside
from trainkit.checkpoint.reader import Checkpoint
from trainkit.checkpoint.retention import Retention
from trainkit.checkpoint.store import Staged
from trainkit.errors import TrainkitError


def set_aside(checkpoint: Path, why: str) -> None:
    checkpoint.rename(checkpoint.with_name(f"{why}-{checkpoint.name}-{time.time_ns()}"))


class DiskStore:
    def __init__(self, path: Path, keep: int, world: World, leads: bool | None = None) -> None:
        """Where each machine may have its own folder, `leads` says whether this process acts for its machine's."""
        self._path, self._world, self._retention = path, world, Retention(keep)
        self._is_shared, self._leads = leads is None, world.rank == 0 if leads is None else leads
        self._records: dict[str, Record] = {}  # of the files that a later checkpoint may point to

    def path_of(self, step: int) -> Path:
        return self._path / name_of(step)

    def has(self, file: str) -> bool:
        return self.knows(file) and (self._path / file.removeprefix("../")).is_file()

    def knows(self, file: str) -> bool:
        """Whether this run has written or resumed the file, on any machine."""
        return file in self._records

    def begin(self, resumed: Checkpoint | None) -> bool:
        own = resumed if resumed and resumed.path.parent == self._path.resolve() else None
        if own:
            self._remember(own.path.name, own.manifest["files"])
        self._world.together(lambda: self._take_stock(own.step if own else -1) if self._leads else None)
        return own is not None

    def _take_stock(self, step: int) -> None:
        for path in folder.saved(self._path):
            if int(path.name[5:]) > step:  # a resume passes over later checkpoints only if they are damaged
                set_aside(path, "damaged")
                continue
            needs: set[str] = set()
            with contextlib.suppress(Damaged):
                needs = manifest.needs(manifest.read(path / MANIFEST))
            self._retention.add(path.name, needs)

    def _remember(self, name: str, records: dict[str, Record]) -> None:
        self._records |= {outside(name, file): record for file, record in records.items()}

    def write(self, staged: Staged) -> None:
        aside = self._path / f".{staged.name}.partial"
        try:
            by_rank = self._world.together(lambda: (self._write_files(staged, aside), staged.manifest, staged.needed))
            written = {file: record for own, _, _ in by_rank for file, record in own.items()}
            _, listed, needed = by_rank[0]
            files = written | {file: self._records[file] for file in needed if file not in written}
            self._world.together(lambda: self._commit(aside, listed | {"files": files}) if self._leads else None)
        except TrainkitError:
            shutil.rmtree(aside, ignore_errors=True)
            raise
        self._remember(staged.name, written)

    def _write_files(self, staged: Staged, aside: Path) -> dict[str, Record]:
        records = {}
        with explaining(self._path / staged.name):
            aside.mkdir(parents=True, exist_ok=True)
            for file, buffers in staged.files.items():
                if not file.startswith("../"):
                    records[file] = blocks.write(aside / file, buffers.pieces)
                    continue
                path = self._path / file.removeprefix("../")
                with replacing(path) as partial:
                    records[file] = blocks.write(partial, buffers.pieces)
                sync(path.parent)
        return records

    def _commit(self, aside: Path, listed: Manifest) -> None:
        if absent := [file for file in listed["files"] if self._is_shared and not (aside / file).exists()]:
            raise TrainkitError(
                f"{aside / absent[0]} cannot be seen from the first machine. Put the run folder (hydra.run.dir) on "
                "a file system that all machines share, or set checkpoint.mirror."
            )
        final = self.path_of(listed["step"])
        with explaining(final):
            blocks.write(aside / MANIFEST, [manifest.as_bytes(listed)])
            sync(aside)
            aside.rename(final)
            sync(self._path)
        self._retention.add(final.name, manifest.needs(listed))

    def arrange(self, last: int, best: int | None, also: Sequence[int]) -> None:
        self._world.together(lambda: self._arrange(last, best, also) if self._leads else None)

    def _arrange(self, last: int, best: int | None, also: Sequence[int]) -> None:
        self._point("last", last)
        self._point("best", best if best is not None and self.path_of(best).is_dir() else None)
        for name in self._retention.unwanted([name_of(step) for step in (best, *also) if step is not None]):
            with contextlib.suppress(FileNotFoundError):  # its owner has removed it
                if name.startswith(manifest.SHARED):
                    (self._path / name).unlink()
                else:
                    shutil.rmtree((self._path / name).rename(self._path / f".{name}.removed"), ignore_errors=True)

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
