"""Finding a trial's folder by its settings. Its number says only where it came in one grid."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from trainkit import redaction
from trainkit.base.files import explaining, write_json
from trainkit.config import saved
from trainkit.config.compose import resolve
from trainkit.config.parse import parse
from trainkit.config.schema import CheckpointConfig, Config
from trainkit.config.yaml_files import load_yaml
from trainkit.errors import TrainkitError
from trainkit.job import Job

_CLAIM = ".trial"


@dataclass(frozen=True)
class Claim:
    identity: str  # a digest of all that decides the result, but for the length
    length: list[int | None]  # epochs and steps
    sweep: str = ""  # made up anew by each command
    number: int = 0

    @classmethod
    def of(cls, config: Config, sweep: str = "", number: int = 0) -> "Claim":
        trainer, load = config.trainer, None if config.checkpoint.load == "auto" else config.checkpoint.load
        start = CheckpointConfig(load=load, weights=config.checkpoint.weights, extend=config.checkpoint.extend)
        rest = replace(config, checkpoint=start, trainer=replace(trainer, epochs=None, max_steps=None, log_every=1))
        digest = hashlib.sha256(json.dumps(_chosen(rest), sort_keys=True, default=str).encode()).hexdigest()
        return cls(digest, [trainer.last_epoch, trainer.max_steps], sweep, number)

    def carries_on(self, other: "Claim") -> bool:
        """Whether this trial is the other one, perhaps made longer."""
        lengths = zip(self.length, other.length, strict=True)
        return self.identity == other.identity and all(_or_endless(a) >= _or_endless(b) for a, b in lengths)


def _chosen(value: Any) -> Any:
    """Settings without their defaults, so that a new key changes no trial, and without values from the environment."""
    if dataclasses.is_dataclass(value):
        kind: Any = type(value)
        own, default = vars(value), vars(kind())
        return {name: _chosen(each) for name, each in own.items() if each != default[name]}
    if isinstance(value, dict):
        return {str(name): _chosen(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_chosen(each) for each in value]
    return redaction.hidden(value) if isinstance(value, str) else value


def _or_endless(count: int | None) -> float:
    return math.inf if count is None else count


def _claims_of(folder: Path) -> list[Claim]:
    """The trials that a folder may stand for. If its claim is of another form or damaged, its config tells."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return [Claim(**json.loads((folder / _CLAIM).read_text()))]
    with contextlib.suppress(OSError, TrainkitError):
        settings = resolve(load_yaml(folder / ".hydra" / "config.yaml")[0])
        return [Claim.of(parse(each)) for each in (settings, saved.with_todays_defaults(settings))]
    return []


def _with_own_mirror(job: Job, claim: Claim) -> Job:
    if not (root := job.config.checkpoint.mirror):
        return job
    mirror = f"{root.rstrip('/')}/{claim.identity[:12]}-{'-'.join(str(each or 0) for each in claim.length)}"
    word = f"checkpoint.mirror={redaction.hidden(mirror)}"
    recorded = OmegaConf.merge(
        OmegaConf.create(job.record["config.yaml"]), {"checkpoint": {"mirror": redaction.hidden(mirror)}}
    )
    return replace(
        job,
        record=job.record | {"config.yaml": OmegaConf.to_yaml(recorded)},
        config=replace(job.config, checkpoint=replace(job.config.checkpoint, mirror=mirror)),
        words=[*job.words, word],
    )


def settled(job: Job, root: Path, claim: Claim) -> Job:
    """The job in its own folder, and with its own mirror. One that has been requeued resumes there."""
    job = _with_own_mirror(job, claim)
    folders = sorted({path.parent for name in (_CLAIM, ".hydra") for path in root.rglob(name)})
    others = [(folder, each) for folder in folders for each in _claims_of(folder)]
    if own := next((folder for folder, each in others if each == claim), None):
        checkpoint = job.config.checkpoint
        if any(own.glob("checkpoints/step-*")):
            checkpoint = replace(checkpoint, load="auto")
        return replace(job, folder=own, config=replace(job.config, checkpoint=checkpoint))
    earlier = {folder: each for folder, each in others if each.sweep != claim.sweep and claim.carries_on(each)}
    same = [folder for folder, each in earlier.items() if each.length == claim.length]
    if job.folder in same or (not same and job.folder in earlier):
        same = [job.folder]
    folder = same[0] if same else _free_folder(job.folder)
    write_json(folder / _CLAIM, asdict(claim))
    return replace(job, folder=folder)


def _free_folder(first: Path) -> Path:
    """Claim an unused folder. Other trials may be doing the same at this moment, on other machines."""
    for count in itertools.count(1):
        folder = first.with_name(f"{first.name}-{count}") if count > 1 else first
        if not (folder / ".hydra").exists():
            with explaining(folder), contextlib.suppress(FileExistsError):
                folder.mkdir(parents=True, exist_ok=True)
                (folder / _CLAIM).touch(exist_ok=False)
                break
    return folder
