"""A run's checkpoints/ folder: finding the checkpoints in it."""

import logging
import re
from pathlib import Path

from trainkit.base.world import World
from trainkit.checkpoint.blocks import Damaged
from trainkit.checkpoint.manifest import MANIFEST, STATE
from trainkit.checkpoint.reader import Checkpoint
from trainkit.errors import TrainkitError

log = logging.getLogger(__name__)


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
    """For `auto`: the last checkpoint that is whole."""
    candidates = world.first(lambda: saved(folder))
    causes = []
    for path in reversed(candidates):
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
            log.warning(
                f"{'; '.join(causes)}. Falling back to {path}. Training keeps the later ones as damaged-step-*."
            )
        return checkpoint
    if causes:
        raise TrainkitError(
            f"No checkpoint in {folder} is whole: {'; '.join(causes)}. Restore one, or use a new folder."
        )
    return None


def followed(given: str) -> Path:
    path = Path(given).expanduser()
    if path.name in ("last", "best") and path.is_file() and path.stat().st_size < 100:
        return path.with_name(path.read_text(errors="replace").strip() or path.name)
    return path
