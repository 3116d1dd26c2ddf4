"""Resuming from `checkpoint.mirror`: its checkpoints come into the run folder, and are then the run's own."""

import contextlib
import logging
import shutil
from pathlib import Path

from trainkit.addresses import Address
from trainkit.base.files import explaining, write_together
from trainkit.base.world import World
from trainkit.checkpoint import folder
from trainkit.checkpoint.blocks import Damaged
from trainkit.checkpoint.disk import set_aside
from trainkit.checkpoint.manifest import name_of
from trainkit.checkpoint.mirror import GROWING, KEY, MIRRORED, leads_its_folder, mark_of
from trainkit.checkpoint.reader import Checkpoint
from trainkit.checkpoint.remote import RemoteCheckpoints, download
from trainkit.errors import TrainkitError

log = logging.getLogger(__name__)


def resume_from(address: Address, run_folder: Path, load: str | None, world: World) -> str | None:
    """Bring the mirror's last and best checkpoints into the run folder. Returns what `checkpoint.load` then is."""
    path = run_folder / "checkpoints"
    remote = world.first(lambda: RemoteCheckpoints(address / "checkpoints"))
    if not remote.names:
        return load
    if load != "auto" and not world.first(lambda: load and _is_latest(load, remote, path)):
        raise TrainkitError(
            f"{KEY}: {address} already holds a run's checkpoints, up to {remote.names[-1]}, and this run would "
            f"overwrite them. Carry on from there with checkpoint.load=auto, or choose another {KEY}."
        )
    leads = leads_its_folder(path, world)
    world.together(lambda: _fetch(remote, run_folder, with_records=world.rank == 0) if leads else None)
    return "auto"


def _is_latest(load: str, remote: RemoteCheckpoints, own: Path) -> bool:
    """Whether carrying on from the mirror is carrying on from the checkpoint that `load` names."""
    path = folder.open_path(load, "checkpoint.load").path
    is_own_last = [path] == [each.resolve() for each in folder.saved(own)[-1:]]
    return (is_own_last or path.name == remote.names[-1]) and remote.is_in(path.parent, remote.names[-1])


def _fetch(remote: RemoteCheckpoints, run_folder: Path, with_records: bool) -> None:
    path, address = run_folder / "checkpoints", remote.address.parent
    local = folder.saved(path)
    if not remote.is_in(path, remote.names[-1]):  # so the mirror's run is not the one in this folder, or is ahead
        if local and not ((path / MIRRORED).exists() and (path / MIRRORED).read_bytes() == mark_of(address)):
            raise TrainkitError(
                f"{KEY}: {address} and {run_folder} hold the checkpoints of different runs. To carry on with the "
                f"first, choose an empty hydra.run.dir; with the second, another {KEY}."
            )
        write_together({path / MIRRORED: mark_of(address)})
        for earlier in path.glob("replaced-*"):
            shutil.rmtree(earlier)
        for each in (each for each in local if each.name not in remote.names or not remote.is_in(path, each.name)):
            set_aside(each, "replaced")
        if with_records:
            _fetch_records(address, run_folder, with_log=not local)
        log.info(f"Fetching {remote.names[-1]} from {address}.")
    for name in reversed(remote.names):
        (path / name).mkdir(exist_ok=True)  # a damaged one is then named, and passed over, like any other
        with contextlib.suppress(Damaged):
            remote.fetch(name, path, with_bases=True)
            Checkpoint(path / name).verify()
            break
    best = name_of(step) if (step := _best_step(path / name)) is not None else None
    if best in remote.names:
        with contextlib.suppress(Damaged):
            remote.fetch(str(best), path, with_bases=True)


def _best_step(checkpoint: Path) -> int | None:
    with contextlib.suppress(Damaged):
        return Checkpoint(checkpoint).state["best"]["step"]
    return None


def _fetch_records(address: Address, run_folder: Path, with_log: bool) -> None:
    there = address.files()
    for name in (name for name in GROWING if name in there):
        download(address / name, run_folder / name)
    if with_log and "trainkit.log" in there:
        with explaining(run_folder), open(run_folder / "trainkit.log", "ab") as own:
            own.write((address / "trainkit.log").read())
