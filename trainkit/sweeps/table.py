"""The results of a sweep's trials: ranked, as text and JSON, and in TensorBoard."""

import contextlib
import json
import logging
import math
import os
import re
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from trainkit.base.console import shown
from trainkit.base.files import json_bytes, replacing, write_together
from trainkit.errors import TrainkitError, size
from trainkit.report.records import Events
from trainkit.report.text import columns, rate

log = logging.getLogger(__name__)

_REPEAT = r"^\+*(seed|data\.(val|test)\.fold)=.*|(?<=[{,])\s*fold\s*:\s*\d+\s*,|,\s*fold\s*:\s*\d+\s*(?=})"
TRIAL = "trial.json"
_KEYS = {"number", "overrides", "error", "metric", "value", "mode", "samples_per_second", "peak_bytes"}


def read_trial(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        if (trial := json.loads(path.read_bytes())).keys() >= _KEYS:
            return trial
    raise TrainkitError(f"{path} is damaged. Run the sweep again with that trial's settings, or remove the file.")


def ranked(folder: Path) -> list[dict[str, Any]]:
    def rank(trial: dict[str, Any]) -> tuple[float, int]:
        sign = -1 if trial["mode"] == "max" else 1
        return math.inf if trial["value"] is None else sign * trial["value"], trial["number"]

    return sorted((read_trial(path) | {"folder": str(path.parent)} for path in folder.rglob(TRIAL)), key=rank)


def report(folder: Path) -> list[dict[str, Any]]:
    trials = ranked(folder)
    if not trials:
        return []
    common = set.intersection(*(set(trial["overrides"]) for trial in trials)) if len(trials) > 1 else set()
    rows = [["rank", "overrides", f"best {trials[0]['metric'] or 'metric'}", "samples/s", "peak memory", "folder"]]
    for place, trial in enumerate(trials, 1):
        own = [each for each in trial["overrides"] if each not in common]
        value = "failed" if trial["error"] else "" if trial["value"] is None else f"{trial['value']:.4g}"
        speed = rate(trial["samples_per_second"]) if trial["samples_per_second"] else ""
        peaks = ", ".join(f"{device} {size(count)}" for device, count in (trial["peak_bytes"] or {}).items())
        rows.append([str(place), " ".join(own), value, speed, peaks, os.path.relpath(trial["folder"])])
        if trial["value"] is not None:
            _write_hparams(trial, own)
    table = columns(rows, right=(0, 2, 3))
    if repeats := _over_repeats(trials, common):
        table += f"\n\n{repeats}"
    write_together({folder / "sweep.json": json_bytes(trials), folder / "sweep.txt": f"{table}\n".encode()})
    log.info(
        f"\n{table}\n\nThis table is in {shown(folder / 'sweep.txt')}. To compare the trials: "
        f"tensorboard --logdir {shown(folder)}"
    )
    return trials


def _over_repeats(trials: list[dict[str, Any]], common: set[str]) -> str | None:
    """A table of the mean and spread of trials that differ only in their fold and seed. Each trial gets its own too."""
    groups = defaultdict(list)
    for trial in trials:
        own = (re.sub(_REPEAT, "", each) for each in trial["overrides"] if each not in common)
        groups[" ".join(sorted(filter(None, own)))].append(trial)
    if len(groups) == len(trials):
        return None
    sign, ranks = -1 if trials[0]["mode"] == "max" else 1, []
    for settings, group in groups.items():
        values = [trial["value"] for trial in group if trial["value"] is not None and not trial["error"]]
        mean = sum(values) / len(values) if values else None
        std = statistics.stdev(values) if len(values) > 1 and all(map(math.isfinite, values)) else None
        for trial in group:
            trial["repeats"] = {"mean": mean, "std": std, "count": len(values)}
        count = f"{len(values)}" + (f" of {len(group)}" if len(values) < len(group) else "")
        cells = [settings or "all", *("" if each is None else f"{each:.4g}" for each in (mean, std)), count]
        ranks.append((len(values) < len(group), math.inf if mean is None else sign * mean, cells))
    rows = [[str(place), *cells] for place, (*_, cells) in enumerate(sorted(ranks), 1)]
    header = ["rank", "over folds and seeds", f"mean {trials[0]['metric'] or ''}".strip(), "std", "trials"]
    return columns([header, *rows], right=(0, 2, 3, 4))


def _write_hparams(trial: dict[str, Any], overrides: list[str]) -> None:
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb

    values: dict[str, Any] = {}
    for key, _, value in (each.lstrip("+").partition("=") for each in overrides):
        values[key] = value
        with contextlib.suppress(ValueError):
            values[key] = float(value)
    path = Path(trial["folder"], "tensorboard", "events.out.tfevents.trial")
    with replacing(path) as aside, open(aside, "wb") as file:
        events = Events(file)
        events.summary(hparams_pb(values, trial_id=Path(trial["folder"]).name))
        events.scalars(0, {f"best/{trial['metric'].partition('/')[2]}": trial["value"]})
