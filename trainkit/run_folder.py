"""A job's hold on its run folder. A command that is refused leaves an earlier run's files as they were."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from trainkit.addresses import is_address
from trainkit.base.files import clear_partial_files, explaining, locked, write_together
from trainkit.config.schema import CheckpointConfig, Config
from trainkit.errors import TrainkitError

LOG = "trainkit.log"
_PROGRESS = "metrics.jsonl", "checkpoints/last"  # a job that has begun its work changes one of these


def results_folder(run_folder: Path, command: str, started: str) -> Path:
    """Where to write. A command other than `train` gets a new folder inside a training run's."""
    record = run_folder / ".hydra" / "config.yaml"
    is_training = any(run_folder.glob("checkpoints/step-*"))
    is_training |= record.exists() and "command: train" in record.read_text(errors="replace").splitlines()
    return run_folder / f"{command}-{started}" if is_training and command != "train" else run_folder


@dataclass(frozen=True)
class Claimed:
    folder: Path
    progress: list[int] | None  # of the earlier run there, if there is one

    def is_refusal(self, error: BaseException) -> bool:
        """Whether this error turned the job away from an earlier run's folder before it began."""
        return isinstance(error, TrainkitError) and self.progress == _progress(self.folder)


def _progress(folder: Path) -> list[int]:
    return [path.lstat().st_mtime_ns for path in map(folder.joinpath, _PROGRESS) if os.path.lexists(path)]


@contextlib.contextmanager
def claimed(folder: Path, run_folder: Path, config: Config, record: Mapping[str, str]) -> Iterator[Claimed]:
    """Lock the folder and record the config there, unless that would harm another run."""
    with locked(folder, "hydra.run.dir"):
        with explaining(folder):
            _check_checkpoints(folder, config.checkpoint)
            claim = Claimed(folder, _progress(folder) if (run_folder / ".hydra").exists() else None)
            files = {folder / ".hydra" / name: text.encode() for name, text in record.items()}
            before = {path: path.read_bytes() if path.exists() else None for path in (*files, folder / "plan.json")}
            log_length = (folder / LOG).stat().st_size if (folder / LOG).exists() else 0
            for each in (folder, folder / "checkpoints", folder / "checkpoints" / "shared"):
                clear_partial_files(each)
        write_together(files)
        try:
            yield claim
        except TrainkitError as error:
            if claim.is_refusal(error) and folder != run_folder:
                shutil.rmtree(folder)
            elif claim.is_refusal(error):
                _put_back(before, folder / LOG, log_length)
            raise


def _check_checkpoints(folder: Path, start: CheckpointConfig) -> None:
    from trainkit.checkpoint import folder as checkpoints  # which imports torch

    load = "auto" if start.mirror and start.load == start.mirror else start.load
    saved = checkpoints.saved(folder / "checkpoints") if load != "auto" else []
    if saved and (
        not load or is_address(load) or checkpoints.open_path(load, "checkpoint.load").path != saved[-1].resolve()
    ):
        raise TrainkitError(
            f"{folder} already holds a run's checkpoints, up to {saved[-1].name}, and this run would "
            "overwrite them. Carry on from there with checkpoint.load=auto, or choose another hydra.run.dir."
        )


def _put_back(files: Mapping[Path, bytes | None], log: Path, log_length: int) -> None:
    write_together({path: contents for path, contents in files.items() if contents is not None})
    for path in (path for path, contents in files.items() if contents is None):
        path.unlink(missing_ok=True)
    if log_length:
        os.truncate(log, log_length)
    else:
        log.unlink(missing_ok=True)
