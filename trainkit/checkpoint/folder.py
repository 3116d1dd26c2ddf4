"""A run's checkpoints/ folder: finding, naming and removing checkpoints."""

import logging
import os
import re
import shutil
import time
from pathlib import Path

from trainkit.base.files import explaining
from trainkit.base.world import World
from trainkit.checkpoint.blocks import Damaged
from trainkit.checkpoint.manifest import MANIFEST, STATE
from trainkit.checkpoint.reader import Checkpoint
from trainkit.errors import TrainkitError

log = logging.getLogger(__name__)


def name_of(step: int) -> str:
    return f"step-{step:08d}"


def saved(folder: Path) -> list[Path]:
    """Finished checkpoints, oldest first."""
    found = [path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name[5:]))


def open_path(given: str, key: str) -> Checkpoint:
    """Open a checkpoint, or the last one of a run. A damaged one is an error."""
    path = followed(given)
    if (path / MANIFEST).exists() or (path / STATE).exists():
        return Checkpoint(path)
    if found := saved(path / "checkpoints") or saved(path):
        return Checkpoint(found[-1])
    state = "holds no checkpoint" if path.exists() else "does not exist"
    raise TrainkitError(
        f"{key}={given} {state}. Give a run folder, or one checkpoint such as <run>/checkpoints/best. "
        "A file of weights goes to checkpoint.weights."
    )


def newest_good(folder: Path, world: World) -> Checkpoint | None:
    """For `auto`: the last checkpoint that is whole. Damaged later ones are set aside under another name."""
    candidates = world.first(lambda: saved(folder))
    causes = []
    for index, path in reversed(list(enumerate(candidates))):
        cause = None
        try:
            checkpoint = Checkpoint(path)
            checkpoint.verify(world.rank, world.size)
        except Damaged as damage:
            cause = damage.cause
        if cause := next(filter(None, world.gather(cause)), None):
            causes.append(cause)
            continue
        if causes:
            world.first(lambda: _set_aside(candidates[index + 1 :]))  # noqa: B023 - called at once
            log.warning(f"{'; '.join(causes)}. Falling back to {path}. The later ones are kept as damaged-step-*.")
        return checkpoint
    if causes:
        raise TrainkitError(
            f"No checkpoint in {folder} is whole: {'; '.join(causes)}. Restore one, or use a new folder."
        )
    return None


def _set_aside(paths: list[Path]) -> None:
    for path in paths:
        path.rename(path.with_name(f"damaged-{path.name}-{int(time.time())}"))


def point(link: Path, step: int | None) -> None:
    """Point `last` or `best` at a step.

    The link is relative, so that the run folder can move. On a file system without links, a file holds the name.
    """
    with explaining(link):
        if link.is_dir() and not link.is_symlink():  # a copy of the run folder followed it
            shutil.rmtree(link)
        if step is None:
            link.unlink(missing_ok=True)
            return
        aside = link.with_name(f".{link.name}.partial")
        aside.unlink(missing_ok=True)
        try:
            aside.symlink_to(name_of(step))
        except (OSError, NotImplementedError):
            aside.write_text(name_of(step) + "\n")
        os.replace(aside, link)


def followed(given: str) -> Path:
    path = Path(given).expanduser()
    if path.name in ("last", "best") and path.is_file() and path.stat().st_size < 100:
        return path.with_name(path.read_text(errors="replace").strip() or path.name)
    return path


def clear_leftovers(folder: Path) -> None:
    for path in folder.glob(".step-*"):
        shutil.rmtree(path, ignore_errors=True)
