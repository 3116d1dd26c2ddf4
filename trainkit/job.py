"""One job: its run folder, and the processes that carry out its command. Torch is imported only in those."""

import contextlib
import fcntl
import functools
import importlib
import logging
import os
import shlex
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from trainkit.base.files import explaining, write_json
from trainkit.config.compose import resolve
from trainkit.config.parse import parse
from trainkit.config.schema import Config
from trainkit.errors import Interrupted, TrainkitError
from trainkit.imports import import_torch
from trainkit.parallel.launch import launch
from trainkit.report.console import logging_to, shown
from trainkit.report.summary import Summary

if TYPE_CHECKING:
    from trainkit.base.world import World

log = logging.getLogger(__name__)
_IN_ONE_PROCESS = ("plan", "export", "convert")


@dataclass(frozen=True)
class Job:
    config: Config
    folder: Path
    record: dict[str, str]  # the files of .hydra/
    resume: str  # the command that resumes it, but for its folder
    given: dict[str, Any] = field(default_factory=dict)  # objects from `trainkit.run`

    @classmethod
    def from_hydra(
        cls, composed: DictConfig, flags: list[str], given: dict[str, Any], in_new_sweep: bool = False
    ) -> "Job":
        """Call inside Hydra's task function."""
        hydra: Any = HydraConfig.get()
        config, overrides = parse(resolve(composed)), list(hydra.overrides.task)
        raw: Any = OmegaConf.to_container(hydra, enum_to_str=True)
        if config.checkpoint.load == "auto" and (in_new_sweep if "num" in hydra.job else "${now:" in raw["run"]["dir"]):
            raise TrainkitError(
                "checkpoint.load=auto resumes the run folder's own checkpoint, but that folder is new each time. "
                "Name one, as in hydra.run.dir=outputs/mine (hydra.sweep.dir for a sweep)."
            )
        record = {"config.yaml": composed, "hydra.yaml": OmegaConf.create({"hydra": raw}), "overrides.yaml": overrides}
        kept = [each for each in overrides if not each.lstrip("+").startswith("checkpoint.load=")]
        resume = shlex.join(["python", "-m", "trainkit", *flags, *kept, "checkpoint.load=auto"])
        return cls(
            config,
            Path(hydra.runtime.output_dir),
            {name: OmegaConf.to_yaml(each) for name, each in record.items()},
            resume,
            given,
        )


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ or {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def execute(job: Job, isolated: bool = False) -> Summary:
    """`isolated` uses a new process even for a job that needs only one."""
    parallel = job.config.parallel
    if under_torchrun() and int(os.environ["WORLD_SIZE"]) > 1:
        return _join_torchrun(job)
    processes = 1 if job.config.command in _IN_ONE_PROCESS else parallel.processes
    if processes > 1 or isolated:
        return launch(functools.partial(_carry_out, job), processes, parallel.timeout)
    import_torch(for_a_model=job.config.command not in ("export", "convert"))
    from trainkit.base.world import World

    return _carry_out(job, World())


def _join_torchrun(job: Job) -> Summary:
    import_torch()
    from trainkit.parallel.group import joined

    parallel, size = job.config.parallel, int(os.environ["WORLD_SIZE"])
    if parallel.mode != "ddp" or job.config.command in _IN_ONE_PROCESS:
        raise TrainkitError(
            f"torchrun started {size} processes, which would each do all of the work. "
            "Add parallel.mode=ddp, and run plan, export and convert without torchrun."
        )
    if parallel.processes not in (1, size, int(os.environ.get("LOCAL_WORLD_SIZE", 1))):
        raise TrainkitError(
            f"parallel.processes={parallel.processes}, but torchrun started {size}. Leave that key out."
        )
    with joined(parallel.timeout) as world:
        folder = world.first(lambda: job.folder)
        if folder != job.folder:
            with contextlib.suppress(OSError):
                job.folder.rmdir()  # Hydra made it, for this rank's idea of the time
        return _carry_out(replace(job, folder=folder), world, in_caller=True)


def _carry_out(job: Job, world: "World", in_caller: bool = False) -> Summary:
    from trainkit.assemble.context import opened
    from trainkit.base import memory

    memory.release()  # of a run that failed
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())  # the user's own modules
    command = importlib.import_module(f"trainkit.commands.{job.config.command}")
    with contextlib.ExitStack() as stack:
        folder = world.first(lambda: stack.enter_context(_claimed(job)))
        first = world.rank == 0
        stack.enter_context(logging_to(folder / "trainkit.log" if first else None, terminal=first))
        try:
            with opened(job.config, folder, job.folder, world, job.given) as context:
                summary: Summary = command.run(context) | {"folder": str(folder)}
            if in_caller and "model" in job.given:
                from trainkit.tables.setup import join_shards

                join_shards(job.given["model"], world)
        except Interrupted:
            log.info(f"To resume: {job.resume} {shlex.quote(f'hydra.run.dir={folder}')}")
            raise
        world.first(lambda: write_json(folder / "summary.json", summary))
        log.info(f"Results are in {shown(folder)}")
    del context
    memory.release()
    return summary


@contextlib.contextmanager
def _claimed(job: Job) -> Iterator[Path]:
    """Lock the run folder and record the config there, unless that would harm another run."""
    from trainkit.checkpoint import folder as checkpoints

    folder, config = job.folder, job.config
    if config.command != "train" and checkpoints.saved(folder / "checkpoints"):  # leave the training run's files alone
        folder /= f"{config.command}-{time.strftime('%Y-%m-%d_%H-%M-%S')}"
    with contextlib.ExitStack() as stack:
        with explaining(folder):
            (folder / ".hydra").mkdir(parents=True, exist_ok=True)
            _lock(stack.enter_context(open(folder / ".lock", "w")), folder)
            if (saved := checkpoints.saved(folder / "checkpoints")) and config.checkpoint.load != "auto":
                load = config.checkpoint.load
                if not load or checkpoints.open_path(load, "checkpoint.load").path != saved[-1].resolve():
                    raise TrainkitError(
                        f"{folder} already holds a run's checkpoints, up to {saved[-1].name}, and this run would "
                        "overwrite them. "
                        "Carry on from there with checkpoint.load=auto, or choose another hydra.run.dir."
                    )
            checkpoints.clear_leftovers(folder / "checkpoints")
            for name, text in job.record.items():
                (folder / ".hydra" / name).write_text(text)
        yield folder


def _lock(file: Any, folder: Path) -> None:
    """The system frees the lock when its process ends, however that happens."""
    for _ in range(10):  # a killed run's processes may take a moment to go
        try:
            return fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            time.sleep(0.1)
        except OSError:
            return log.warning(
                f"The file system of {folder} has no locks, so nothing stops a second run from writing there."
            )
    raise TrainkitError(f"Another run is using {folder}. Wait for it to end, or choose another hydra.run.dir.")
