"""`-m`: trials in processes of their own, ending in a ranked table."""

import contextlib
import functools
import json
import logging
import math
import os
import sys
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from trainkit.base.files import write_json
from trainkit.config.compose import PRIMARY
from trainkit.config.edits import unescape
from trainkit.config.parse import parse
from trainkit.config.targets import Targets
from trainkit.errors import TrainkitError, size
from trainkit.internals.optuna import grid_that_never_stops
from trainkit.job import Job, execute, under_torchrun
from trainkit.report.console import logging_to, shown
from trainkit.report.records import Events
from trainkit.report.text import columns, rate

log = logging.getLogger(__name__)
_TRIAL = "trial.json"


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
        overrides = [*overrides, f"hydra.sweep.dir='{folder}'", *_direction(config, overrides)]
    try:
        with grid_that_never_stops() if is_grid else contextlib.nullcontext():
            hydra.multirun(PRIMARY, functools.partial(_trial, flags, is_new), overrides, with_log_configuration=False)
    except ValueError:  # Optuna's, when no trial is left to be the best
        if not _trials(folder):
            raise
    finally:
        for path in folder.glob("*.yaml"):
            path.write_text(unescape(path.read_text()))
        with logging_to(None):
            trials = _report(folder)
    if failed := [trial for trial in trials if trial["error"]]:
        raise TrainkitError(f"{len(failed)} of {len(trials)} trials failed. The others' results are in {folder}.")


def _direction(config: DictConfig, overrides: list[str]) -> list[str]:
    """Optuna minimises unless it is told otherwise."""
    if "direction" not in config.hydra.sweeper or any("hydra.sweeper.direction=" in each for each in overrides):
        return []
    from trainkit.config.compose import resolve
    from trainkit.trainer.scoring import make_metrics, monitor_mode

    sys.path.insert(0, os.getcwd())
    job = parse(resolve(OmegaConf.masked_copy(config, ["task", "trainer"])))
    name = job.trainer.monitor.removeprefix("val/").partition("/")[0]
    specs = {name: job.task.metrics[name]} if name in job.task.metrics and job.trainer.monitor_mode == "auto" else {}
    metrics = make_metrics(specs, Targets({"vocab": lambda _: 2, "width": lambda _: 2}))  # any size gives the direction
    direction = f"{monitor_mode(job, dict.fromkeys(job.task.metrics) | metrics)}imize"
    log.info(f"The sweeper will {direction} {job.trainer.monitor}.")
    return [f"hydra.sweeper.direction={direction}"]


def _trial(flags: list[str], folder_is_new: bool, composed: DictConfig) -> float | None:
    """Returns the best monitored value, for the sweeper. A failure is recorded, and the sweep goes on."""
    hydra = HydraConfig.get()
    overrides = [each.replace("\\:", ":") for each in hydra.overrides.task]
    trial: dict[str, Any] = {"number": hydra.job.num, "overrides": overrides, "error": None}
    print(f"\nTrial {hydra.job.num}: {' '.join(overrides)}", flush=True)
    try:
        summary = execute(Job.from_hydra(composed, flags, {}, folder_is_new), isolated=True)
    except TrainkitError as error:
        print(f"Error: {error}", file=sys.stderr, flush=True)
        summary, trial["error"] = {}, str(error)
    metrics = summary.get("metrics", {})
    last: Any = next((name for name in (composed.trainer.monitor, "train/loss") if name in metrics), None)
    best: Any = summary.get("best") or {
        "metric": last,
        "value": metrics.get(last),
        "mode": "max" if composed.trainer.monitor_mode == "max" else "min",
    }
    trial |= {key: best[key] for key in ("metric", "value", "mode")}
    trial |= {key: summary.get(key) for key in ("samples_per_second", "peak_bytes")}
    write_json(Path(hydra.runtime.output_dir, _TRIAL), trial)
    return best["value"]


def _trials(folder: Path) -> list[dict[str, Any]]:
    trials = [json.loads(path.read_text()) | {"folder": str(path.parent)} for path in folder.rglob(_TRIAL)]

    def rank(trial: dict[str, Any]) -> tuple[float, int]:
        return math.inf if trial["value"] is None else trial["value"] * (-1 if trial["mode"] == "max" else 1), trial[
            "number"
        ]

    return sorted(trials, key=rank)


def _report(folder: Path) -> list[dict[str, Any]]:
    trials = _trials(folder)
    if not trials:
        return []
    common = set.intersection(*(set(trial["overrides"]) for trial in trials)) if len(trials) > 1 else set()
    rows = [["rank", "overrides", trials[0]["metric"] or "metric", "samples/s", "peak memory", "folder"]]
    for place, trial in enumerate(trials, 1):
        own = [each for each in trial["overrides"] if each not in common]
        value = "failed" if trial["error"] else "" if trial["value"] is None else f"{trial['value']:.4g}"
        speed = rate(trial["samples_per_second"]) if trial["samples_per_second"] else ""
        peaks = ", ".join(f"{device} {size(count)}" for device, count in (trial["peak_bytes"] or {}).items())
        rows.append([str(place), " ".join(own), value, speed, peaks, os.path.relpath(trial["folder"])])
        if trial["value"] is not None:
            _write_hparams(trial, own)
    table = columns(rows, right=(0, 2, 3))
    write_json(folder / "sweep.json", trials)
    (folder / "sweep.txt").write_text(table + "\n")
    log.info(
        f"\n{table}\n\nThis table is in {shown(folder / 'sweep.txt')}. To compare the trials: "
        f"tensorboard --logdir {shown(folder)}"
    )
    return trials


def _write_hparams(trial: dict[str, Any], overrides: list[str]) -> None:
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb

    values: dict[str, Any] = {}
    for key, _, value in (each.lstrip("+").partition("=") for each in overrides):
        values[key] = value
        with contextlib.suppress(ValueError):
            values[key] = float(value)
    path = Path(trial["folder"], "tensorboard", "events.out.tfevents.trial")
    path.parent.mkdir(exist_ok=True)
    with open(path, "wb") as file:
        events = Events(file)
        events.summary(hparams_pb(values, trial_id=str(trial["number"])))
        events.scalars(0, {f"best/{trial['metric'].partition('/')[2]}": trial["value"]})
