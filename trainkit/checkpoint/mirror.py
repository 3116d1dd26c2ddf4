"""`checkpoint.mirror`: a copy of the run folder at an address, from which an empty machine resumes."""

import contextlib
import hashlib
import os
import socket
import uuid
from collections.abc import Sequence
from pathlib import Path

from trainkit.addresses import Address
from trainkit.base.files import explaining, write_together
from trainkit.base.world import World
from trainkit.checkpoint import manifest
from trainkit.checkpoint.blocks import Damaged
from trainkit.checkpoint.disk import DiskStore
from trainkit.checkpoint.manifest import MANIFEST, name_of
from trainkit.checkpoint.reader import Checkpoint
from trainkit.checkpoint.remote import RemoteCheckpoints, in_threads
from trainkit.checkpoint.retention import Retention
from trainkit.checkpoint.store import Staged
from trainkit.errors import TrainkitError

KEY = "checkpoint.mirror"
_WRITER = "writer"  # at the address: the run that may write there
MIRRORED = ".mirror"  # in checkpoints/: marks the address that this folder has written to
GROWING = "metrics.jsonl", "tensorboard/events.out.tfevents.trainkit"
_RECORDS = *GROWING, ".hydra/config.yaml", ".hydra/hydra.yaml", ".hydra/overrides.yaml", "plan.json", "trainkit.log"


def mark_of(address: Address) -> bytes:
    """A digest, since the address may hold a secret."""
    return hashlib.sha256(str(address).encode()).hexdigest().encode()


def leads_its_folder(path: Path, world: World) -> bool:
    """Whether this process is the one that acts for all that see the same files at this path."""
    token = path / f".leader-{world.first(lambda: uuid.uuid4().hex)}.partial"

    def take() -> bool:
        with explaining(path), contextlib.suppress(FileExistsError):
            path.mkdir(parents=True, exist_ok=True)
            token.touch(exist_ok=False)
            return True
        return False

    first = world.first(take)  # so that the first process leads its own
    leads = world.together(lambda: first if world.rank == 0 else take())[world.rank]
    token.unlink(missing_ok=True)
    return leads


class Mirror:
    """A store that writes to the disk, and copies from there. Each machine sends the files that it has."""

    def __init__(self, run_folder: Path, address: str, keep: int, world: World) -> None:
        self._run_folder, self._path, self._world = run_folder, run_folder / "checkpoints", world
        self._leads = leads_its_folder(self._path, world)
        self._disk = DiskStore(self._path, keep, world, self._leads)
        self._address, self._retention = Address(address, KEY), Retention(keep)
        self._token = f"{socket.gethostname()}, process {os.getpid()}, {uuid.uuid4().hex}\n".encode()
        self._files: set[str] = set()  # that the mirror has under checkpoints/
        self._sent: dict[str, int] = {}  # the last state of each record and link

    def path_of(self, step: int) -> Path:
        return self._disk.path_of(step)

    def has(self, file: str) -> bool:
        return self._disk.knows(file) and file.removeprefix("../") in self._files

    def begin(self, resumed: Checkpoint | None) -> bool:
        is_own = self._disk.begin(resumed)
        self._files = self._world.first(lambda: self._take_over(resumed if is_own else None))
        return is_own

    def _take_over(self, resumed: Checkpoint | None) -> set[str]:
        """Become the one run that may write, and remove what is unfinished or comes after this run's start."""
        remote = RemoteCheckpoints(self._address / "checkpoints")
        later = [name for name in remote.names if not resumed or int(name[5:]) > resumed.step]
        if unseen := [name for name in later if not any(self._path.glob(f"damaged-{name}-*"))]:
            raise TrainkitError(
                f"{KEY}: another run has just written {unseen[-1]} to {self._address}. Stop it, or choose another."
            )
        (self._address / _WRITER).write(self._token)
        write_together({self._path / MIRRORED: mark_of(self._address)})
        self._files, kept = remote.files, [name for name in remote.names if name not in later]
        for name in {file.partition("/")[0] for file in remote.files if file.startswith("step-")} - set(kept):
            self._remove(name)
        for name in kept:
            with contextlib.suppress(Damaged):
                self._retention.add(name, manifest.needs(remote.manifest(name)))
        return self._files

    def write(self, staged: Staged) -> None:
        self._disk.write(staged)

    def arrange(self, last: int, best: int | None, also: Sequence[int]) -> None:
        self._disk.arrange(last, best, also)
        wanted = [name_of(step) for step in sorted({last, *also, *([] if best is None else [best])})]
        for name in self._world.first(lambda: self._to_send(wanted)):
            self._send(name)
        self._files = self._world.first(lambda: self._tidy(last, best, wanted))

    def _to_send(self, wanted: list[str]) -> list[str]:
        self._check_writer()
        self._send_records()
        local = [name for name in wanted if (self._path / name / MANIFEST).exists()]
        bases = {each for name in local for each in manifest.needs(self._manifest(name)) if each.startswith("step-")}
        return sorted(name for name in {*local, *bases} if f"{name}/{MANIFEST}" not in self._files)

    def _manifest(self, name: str) -> manifest.Manifest:
        return manifest.read(self._path / name / MANIFEST)

    def _send(self, name: str) -> None:
        checkpoints, listed = self._address / "checkpoints", self._world.first(lambda: self._manifest(name))
        new = {os.path.normpath(f"{name}/{file}") for file in listed["files"]} - self._files

        def send_own() -> list[str]:
            own = [file for file in new if self._leads and (self._path / file).exists()]
            in_threads(lambda file: (checkpoints / file).upload(self._path / file), own)
            return own

        def commit() -> None:
            self._check_writer()
            (checkpoints / name / MANIFEST).upload(self._path / name / MANIFEST)
            self._retention.add(name, manifest.needs(listed))

        if lost := new.difference(*self._world.together(send_own)):
            raise TrainkitError(f"{KEY}: no machine has {self._path / min(lost)}. Leave checkpoints/ as it is written.")
        self._world.first(commit)
        self._files |= {*new, f"{name}/{MANIFEST}"}

    def _tidy(self, last: int, best: int | None, wanted: list[str]) -> set[str]:
        for link, step in (("last", last), ("best", best)):
            if step is not None and self._sent.get(link) != step and f"{name_of(step)}/{MANIFEST}" in self._files:
                (self._address / "checkpoints" / link).write(f"{name_of(step)}\n".encode())
                self._sent[link] = step
        for name in self._retention.unwanted(wanted):
            self._remove(name)
        return self._files

    def _remove(self, name: str) -> None:
        """Remove a shared file, or a checkpoint, whose manifest goes first."""
        files = {file for file in self._files if f"{file}/".startswith(f"{name}/")}
        for some in (files & {f"{name}/{MANIFEST}"}, files - {f"{name}/{MANIFEST}"}):
            in_threads(lambda file: (self._address / "checkpoints" / file).remove(), some)
        self._files -= files
        if name.startswith("step-") and not self._address.is_object_store:
            with contextlib.suppress(TrainkitError):
                (self._address / "checkpoints" / name).attempt("remove", lambda client, path: client.rm(path, True))

    def _check_writer(self) -> None:
        if (writer := (self._address / _WRITER).read_if_there()) != self._token:
            who = writer.decode(errors="replace").rpartition(",")[0] if writer else "unknown"
            raise TrainkitError(
                f"{KEY}: another run ({who}) has taken over {self._address}, so this one stops. Its checkpoints "
                f"are in {self._run_folder}. Give each run an address of its own."
            )

    def _send_records(self) -> None:
        present = (name for name in _RECORDS if (self._run_folder / name).exists())
        stamps = {name: (self._run_folder / name).stat().st_mtime_ns for name in present}
        _send_files(self._run_folder, self._address, [name for name in stamps if self._sent.get(name) != stamps[name]])
        self._sent |= stamps.items()


def send_results(run_folder: Path, address: str) -> None:
    """The files that a run writes after its last checkpoint."""
    _send_files(run_folder, Address(address, KEY), [*GROWING, "trainkit.log", "summary.json"])


def _send_files(run_folder: Path, address: Address, names: Sequence[str]) -> None:
    """Each is read at once, since it may be growing."""
    in_threads(lambda name: (address / name).write((run_folder / name).read_bytes()), names)
