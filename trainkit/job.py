"""One job: its run folder, and the processes that carry out its command. Torch is imported only in those."""

import contextlib
import functools
import importlib
import logging
import os
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from trainkit.base.console import logging_to, record_error, shown
from trainkit.base.files import explaining, locked, replacing, write_json
from trainkit.config.compose import resolve
from trainkit.config.parse import parse
from trainkit.config.schema import Config
from trainkit.errors import Interrupted, TrainkitError
from trainkit.imports import import_torch
from trainkit.parallel.launch import RankLost, launch
from trainkit.parallel.seats import Seat, given_seat
from trainkit.report.summary import Summary

if TYPE_CHECKING:
    from trainkit.base.world import World

log = logging.getLogger(__name__)
_LOG = "trainkit.log"
_IN_ONE_PROCESS = ("plan", "export", "convert")


@dataclass(frozen=True)
class Job:
    config: Config
    folder: Path
    record: dict[str, str]  # the files of .hydra/
    resume: str  # the command that resumes it, but for its folder
    given: dict[str, Any] = field(default_factory=dict)  # objects from `trainkit.run`
    started: str = field(default_factory=lambda: datetime.now().strftime("%Y-%m-%d_%H-%M-%S_%f"))

    @classmethod
    def from_hydra(
        cls, composed: DictConfig, flags: list[str], given: dict[str, Any], in_new_sweep: bool = False
    ) -> "Job":
        """Make the job that Hydra has composed. Call this inside Hydra's task function."""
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


def execute(job: Job, isolated: bool = False) -> Summary:
    """Run a job. With `isolated`, it gets a new process even if it needs only one."""
    parallel = job.config.parallel
    if seat := given_seat(parallel):
        return _join(job, seat)
    processes = 1 if job.config.command in _IN_ONE_PROCESS else parallel.processes
    if processes > 1 or isolated:
        try:
            return launch(functools.partial(_carry_out, job), processes, parallel.timeout)
        except RankLost as error:
            record_error(_folder_of(job) / _LOG, error)
            raise
    import_torch(for_a_model=job.config.command not in ("export", "convert"))
    from trainkit.base.world import World

    return _carry_out(job, World())


def _join(job: Job, seat: Seat) -> Summary:
    """Be one of the ranks that another launcher has started."""
    import_torch()
    from trainkit.parallel.group import joined

    parallel = job.config.parallel
    if parallel.mode != "ddp" or job.config.command in _IN_ONE_PROCESS:
        raise TrainkitError(
            f"{seat.launcher} started {seat.size} processes, which would each do all of the work. "
            "Add parallel.mode=ddp, and run plan, export and convert in one process."
        )
    with joined(seat, parallel.timeout) as world:
        if not all(world.gather(parallel.processes in (1, seat.size, world.local_size))):
            raise TrainkitError(
                f"parallel.processes={parallel.processes}, but {seat.launcher} started {seat.size}. Leave that key out."
            )
        folder, checkpoint = world.first(lambda: (job.folder, job.config.checkpoint))
        if folder != job.folder:
            with contextlib.suppress(OSError):
                job.folder.rmdir()  # Hydra made it, for this rank's idea of the time
        return _carry_out(replace(job, folder=folder, config=replace(job.config, checkpoint=checkpoint)), world, True)


def _carry_out(job: Job, world: "World", in_caller: bool = False) -> Summary:
    from trainkit.assemble.context import opened
    from trainkit.base import memory
    from trainkit.parallel.group import lost_a_peer

    memory.release()  # of a run that failed
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())  # the user's own modules
    command = importlib.import_module(f"trainkit.commands.{job.config.command}")
    with contextlib.ExitStack() as stack:
        folder = world.first(lambda: stack.enter_context(_claimed(job)))
        first = world.rank == 0
        stack.enter_context(logging_to(folder / _LOG if first else None, terminal=first))
        try:
            with opened(job.config, folder, job.folder, world, job.given) as context:
                summary: Summary = command.run(context) | {"folder": str(folder)}
            if in_caller and "model" in job.given:
                from trainkit.tables.setup import join_shards

                join_shards(job.given["model"], world)
        except Interrupted:
            log.info(f"To resume: {job.resume} {shlex.quote(f'hydra.run.dir={folder}')}")
            raise
        except Exception as error:
            if not lost_a_peer(error):
                record_error(folder / _LOG, error, world.rank)
            raise
        world.first(lambda: write_json(folder / "summary.json", summary))
        log.info(f"Results are in {shown(folder)}")
    del context
    memory.release()
    return summary


def _folder_of(job: Job) -> Path:
    """Where to write. A command other than `train` gets a new folder inside a training run's."""
    record = job.folder / ".hydra" / "config.yaml"
    is_training = any(job.folder.glob("checkpoints/step-*"))
    is_training |= record.exists() and "command: train" in record.read_text(errors="replace").splitlines()
    if is_training and job.config.command != "train":
        return job.folder / f"{job.config.command}-{job.started}"
    return job.folder


@contextlib.contextmanager
def _claimed(job: Job) -> Iterator[Path]:
    """Lock the run folder and record the config there, unless that would harm another run."""
    from trainkit.checkpoint import folder as checkpoints

    folder, load = _folder_of(job), job.config.checkpoint.load
    with locked(folder, "hydra.run.dir"):
        with explaining(folder):
            saved = checkpoints.saved(folder / "checkpoints") if load != "auto" else []
            if saved and (not load or checkpoints.open_path(load, "checkpoint.load").path != saved[-1].resolve()):
                raise TrainkitError(
                    f"{folder} already holds a run's checkpoints, up to {saved[-1].name}, and this run would "
                    "overwrite them. Carry on from there with checkpoint.load=auto, or choose another hydra.run.dir."
                )
            checkpoints.clear_leftovers(folder / "checkpoints")
            (folder / ".hydra").mkdir(exist_ok=True)
        for name, text in job.record.items():
            with replacing(folder / ".hydra" / name) as aside:
                aside.write_text(text)
        yield folder
