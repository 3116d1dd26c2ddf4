"""Running the trials."""

import contextlib
import functools
import logging
import os
import sys
import uuid
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from trainkit.base.console import logging_to, say
from trainkit.base.files import locked, write_json, write_together
from trainkit.base.signals import pass_on
from trainkit.config.compose import PRIMARY, quoted
from trainkit.config.edits import unescape
from trainkit.config.parse import parse
from trainkit.config.schema import TaskConfig
from trainkit.config.targets import Targets
from trainkit.errors import Interrupted, TrainkitError
from trainkit.internals.optuna import grid_that_never_stops
from trainkit.job import Job, execute
from trainkit.parallel.seats import given_seat, under_torchrun
from trainkit.report.summary import Summary
from trainkit.sweeps.claims import Claim, settled
from trainkit.sweeps.table import TRIAL, ranked, read_trial, report

log = logging.getLogger(__name__)


def sweep(hydra: Any, overrides: list[str], flags: list[str]) -> None:
    if under_torchrun():
        raise TrainkitError(
            "A sweep cannot run under torchrun. Use parallel.processes, or hydra/launcher=submitit_slurm."
        )
    config = hydra.compose_config(PRIMARY, overrides, RunMode.MULTIRUN)
    HydraConfig.instance().set_config(config)
    folder = Path(config.hydra.sweep.dir).absolute()
    is_new = "${now:" in OmegaConf.to_yaml(OmegaConf.masked_copy(config.hydra.sweep, "dir"))
    is_grid = OmegaConf.select(config, "hydra.sweeper.sampler._target_") == "optuna.samplers.GridSampler"
    with logging_to(None):
        overrides = [*overrides, f"hydra.sweep.dir={quoted(str(folder))}", *_direction(config, overrides)]
    name = uuid.uuid4().hex
    with logging_to(None), locked(folder, "hydra.sweep.dir"):
        is_fresh = config.command == "train" and OmegaConf.select(config, "checkpoint.load") != "auto"
        if is_fresh and any(folder.rglob("checkpoints/step-*")):
            raise TrainkitError(
                f"{folder} already holds a sweep's checkpoints. Carry on from there with checkpoint.load=auto, or "
                "choose another hydra.sweep.dir."
            )
        try:
            with grid_that_never_stops() if is_grid else contextlib.nullcontext():
                trial = functools.partial(_trial, flags, folder, name, is_new)
                hydra.multirun(PRIMARY, trial, overrides, with_log_configuration=False)
        except ValueError:  # Optuna's, when no trial is left to be the best
            if not ranked(folder):
                raise
        finally:
            for path in folder.glob("*.yaml"):
                write_together({path: unescape(path.read_text()).encode()})
            trials = [trial for trial in report(folder) if trial.get("sweep") == name]
    if failed := [trial for trial in trials if trial["error"]]:
        raise TrainkitError(f"{len(failed)} of {len(trials)} trials failed. The others' results are in {folder}.")


def _direction(config: DictConfig, overrides: list[str]) -> list[str]:
    """The override that makes Optuna follow `trainer.monitor`. By itself it would always minimise."""
    if "direction" not in config.hydra.sweeper or any("hydra.sweeper.direction=" in each for each in overrides):
        return []
    from trainkit.config.compose import resolve
    from trainkit.trainer.best import stated_mode
    from trainkit.trainer.metrics import Metrics

    sys.path.insert(0, os.getcwd())
    job = parse(resolve(OmegaConf.masked_copy(config, ["task", "trainer"])))
    name = job.trainer.monitor.removeprefix("val/").partition("/")[0]
    specs = {name: job.task.metrics[name]} if name in job.task.metrics and job.trainer.monitor_mode == "auto" else {}
    any_size = Targets({"vocab": lambda _: 2, "width": lambda _: 2})
    mode: str | None = job.trainer.monitor_mode
    if mode == "auto" and not (
        mode := stated_mode(job.trainer.monitor, Metrics(TaskConfig(metrics=specs), any_size).named)
    ):
        raise TrainkitError(
            f"The sweeper must know whether a lower or a higher {job.trainer.monitor} is better. "
            "Set trainer.monitor_mode to min or max."
        )
    direction = f"{mode}imize"
    log.info(f"The sweeper will {direction} {job.trainer.monitor}.")
    return [f"hydra.sweeper.direction={direction}"]


def _trial(flags: list[str], root: Path, name: str, is_new: bool, composed: DictConfig) -> float | None:
    """Returns the best monitored value, for the sweeper. A failure is recorded, and the sweep goes on."""
    hydra = HydraConfig.get()
    unresolved: Any = OmegaConf.to_container(hydra.overrides.task)
    overrides = [each.replace("\\:", ":") for each in unresolved]
    trial: dict[str, Any] = {"number": hydra.job.num, "overrides": overrides, "error": None, "sweep": name}
    folder, seat, summary = Path(hydra.runtime.output_dir), None, Summary()
    say(f"\nTrial {hydra.job.num}: {' '.join(overrides)}")
    try:
        job = Job.from_hydra(composed, flags, {}, is_new)
        if not (seat := given_seat(job.config.parallel)) or not seat.rank:
            job = settled(job, root, Claim.of(job.config, name, hydra.job.num))
        folder = job.folder
        summary = execute(job, isolated=True)
    except TrainkitError as error:
        say(f"Error: {error}", is_error=True)
        trial["error"] = str(error)
    except Interrupted as interrupt:
        pass_on(interrupt.signal)
        raise
    metrics = summary.get("metrics", {})
    last: Any = next((name for name in (composed.trainer.monitor, "train/loss") if name in metrics), None)
    mode = "max" if composed.trainer.monitor_mode == "max" else "min"
    best: Any = summary.get("best") or {"metric": last, "value": metrics.get(last), "mode": mode}
    trial |= {key: best[key] for key in ("metric", "value", "mode")}
    trial |= {key: summary.get(key) for key in ("samples_per_second", "peak_bytes")}
    if not seat or not seat.rank:
        _record(folder, trial)
    with contextlib.suppress(OSError):
        os.rmdir(hydra.runtime.output_dir)  # if the trial's folder is another
    return best["value"]


def _record(folder: Path, trial: dict[str, Any]) -> None:
    with contextlib.suppress(TrainkitError):  # there is no earlier record, or it is damaged
        earlier = read_trial(folder / TRIAL)
        if trial["error"] and not earlier["error"]:  # a failure does not erase a result
            folder = folder.with_name(f"{folder.name}-failed")
        elif not trial["error"] and not trial["samples_per_second"]:  # it had finished already
            trial = trial | {key: earlier[key] for key in ("samples_per_second", "peak_bytes")}
    write_json(folder / TRIAL, trial)
