"""One job: its run folder, and the processes that carry out its command. Torch is imported only in those."""

import contextlib
import functools
import importlib
import logging
import os
import re
import shlex
import sys
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from trainkit import redaction
from trainkit.base.console import logging_to, record_error, shown
from trainkit.base.files import write_json
from trainkit.base.signals import on_stop_signals
from trainkit.config.compose import quoted, resolve
from trainkit.config.parse import parse
from trainkit.config.schema import Config
from trainkit.errors import Interrupted, TrainkitError
from trainkit.imports import import_torch
from trainkit.parallel.launch import RankLost, launch
from trainkit.parallel.seats import Seat, given_seat
from trainkit.report.summary import Summary
from trainkit.run_folder import LOG, claimed, results_folder

if TYPE_CHECKING:
    from trainkit.base.world import World

log = logging.getLogger(__name__)
_IN_ONE_PROCESS = ("plan", "export", "convert")


@dataclass(frozen=True)
class Job:
    config: Config
    folder: Path
    record: dict[str, str]  # the files of .hydra/
    words: list[str]  # of its command line, but for Hydra's own settings
    variables: dict[str, str]  # that its config took from the environment
    given: dict[str, Any] = field(default_factory=dict)  # objects from `trainkit.run`
    started: str = field(default_factory=lambda: datetime.now().strftime("%Y-%m-%d_%H-%M-%S_%f"))

    @classmethod
    def from_hydra(
        cls, composed: DictConfig, flags: list[str], given: dict[str, Any], in_new_sweep: bool = False
    ) -> "Job":
        """Make the job that Hydra has composed. Call this inside Hydra's task function."""
        hydra: Any = HydraConfig.get()
        redaction.variables.clear()
        settings = resolve(composed)
        redaction.use(redaction.variables, but_in=hydra.runtime.output_dir)
        raw: Any = OmegaConf.to_container(hydra, enum_to_str=True)  # with its interpolations left as they are
        config, overrides = parse(settings), raw["overrides"]["task"]
        is_new = in_new_sweep if "num" in hydra.job else "${now:" in raw["run"]["dir"]
        if config.checkpoint.load == "auto" and is_new and not config.checkpoint.mirror:
            raise TrainkitError(
                "checkpoint.load=auto resumes the run folder's own checkpoint, but that folder is new each time. "
                "Name one, as in hydra.run.dir=outputs/mine (hydra.sweep.dir for a sweep)."
            )
        files = {
            "config.yaml": OmegaConf.to_yaml(composed),
            "hydra.yaml": yaml.safe_dump({"hydra": raw}, sort_keys=False, allow_unicode=True),
            "overrides.yaml": OmegaConf.to_yaml(overrides),
        }
        return cls(
            config, Path(hydra.runtime.output_dir), files, [*flags, *overrides], dict(redaction.variables), given
        )

    def results(self) -> Path:
        return results_folder(self.folder, self.config.command, self.started)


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
            record_error(job.results() / LOG, error)
            raise
    import_torch(for_a_model=job.config.command not in ("export", "convert"))
    from trainkit.base.world import World

    return _carry_out(job, World())


def _join(job: Job, seat: Seat) -> Summary:
    """Be one of the ranks that another launcher has started."""
    import_torch()
    from trainkit.parallel.group import process_group

    parallel = job.config.parallel
    if parallel.mode != "ddp" or job.config.command in _IN_ONE_PROCESS:
        raise TrainkitError(
            f"{seat.launcher} started {seat.size} processes, which would each do all of the work. "
            "Add parallel.mode=ddp, and run plan, export and convert in one process."
        )
    with process_group(seat, parallel.timeout) as world:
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
    from trainkit.checkpoint import mirror
    from trainkit.local_copies import localized
    from trainkit.parallel.group import lost_a_peer

    memory.release()  # of a run that failed
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())  # the user's own modules
    command = importlib.import_module(f"trainkit.commands.{job.config.command}")
    with contextlib.ExitStack() as stack:
        redaction.use(job.variables, but_in=str(job.folder))
        claim = world.first(lambda: stack.enter_context(claimed(job.results(), job.folder, job.config, job.record)))
        folder = claim.folder
        if job.config.command != "train":  # so that partial outputs are removed
            stack.enter_context(on_stop_signals(_interrupt))
        first = world.rank == 0
        stack.enter_context(logging_to(folder / LOG if first else None, terminal=first))
        try:
            with (
                localized(job.config, job.folder, world) as config,
                opened(config, folder, job.folder, world, job.given) as context,
            ):
                summary: Summary = command.run(context) | {"folder": str(folder)}
                summary |= {key: redaction.as_address(each) for key, each in summary.items() if isinstance(each, str)}  # type: ignore[typeddict-item]
            if in_caller and "model" in job.given:
                from trainkit.tables.setup import join_shards

                join_shards(job.given["model"], world)
        except Interrupted:
            if job.config.command == "train":
                log.info(f"To resume: {_how_to_resume(job, folder)}")
            raise
        except Exception as error:
            if not lost_a_peer(error) and not claim.is_refusal(error):
                record_error(folder / LOG, error, world.rank)
            raise
        world.first(lambda: write_json(folder / "summary.json", summary))
        log.info(f"Results are in {shown(folder)}")
        if job.config.command == "train" and (address := job.config.checkpoint.mirror):
            world.first(lambda: mirror.send_results(folder, address))
    del context
    memory.release()
    return summary


def _interrupt(number: int) -> None:
    raise Interrupted(number)


def _how_to_resume(job: Job, folder: Path) -> str:
    words = job.words
    if any(folder.glob("checkpoints/step-*")):
        words = [
            *(each for each in words if not each.lstrip("+").startswith("checkpoint.load=")),
            "checkpoint.load=auto",
        ]
    is_plain = re.fullmatch(r"[\w/.-]+", str(folder), re.ASCII)
    words = [*words, f"hydra.run.dir={folder if is_plain else quoted(str(folder))}"]
    if job.given:
        return f"trainkit.run({', '.join([*map(repr, words), *(f'{name}=...' for name in job.given)])})"
    return shlex.join(["python", "-m", "trainkit", *words])
