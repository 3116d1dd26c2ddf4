"""Finding a trial's folder by its settings. Its number says only where it came in one grid."""

import contextlib
import hashlib
import itertools
import json
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import yaml

from trainkit.base.files import explaining, write_json
from trainkit.config.schema import CheckpointConfig
from trainkit.job import Job

_CLAIM = ".trial"
_NO_SETTINGS = "checkpoint.load", "trainer.epochs", "trainer.max_steps", "hydra"


@dataclass(frozen=True)
class Claim:
    settings: str  # a digest of all that decides the result, but for the length
    length: list[int | None]  # epochs and steps
    sweep: str  # made up anew by each command
    number: int

    @classmethod
    def of(cls, job: Job, sweep: str, number: int) -> "Claim":
        config, trainer = job.config, job.config.trainer
        load = None if config.checkpoint.load == "auto" else config.checkpoint.load
        start = CheckpointConfig(load=load, weights=config.checkpoint.weights, extend=config.checkpoint.extend)
        rest = replace(config, checkpoint=start, trainer=replace(trainer, epochs=None, max_steps=None, log_every=1))
        digest = hashlib.sha256(json.dumps(asdict(rest), sort_keys=True, default=str).encode()).hexdigest()
        return cls(digest, [trainer.last_epoch, trainer.max_steps], sweep, number)

    def carries_on(self, other: "Claim") -> bool:
        """Whether this trial is the other one, perhaps made longer."""
        lengths = zip(self.length, other.length, strict=True)
        return self.settings == other.settings and all(_or_endless(a) >= _or_endless(b) for a, b in lengths)


def _or_endless(count: int | None) -> float:
    return math.inf if count is None else count


def claim_of(folder: Path) -> Claim | None:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return Claim(**json.loads((folder / _CLAIM).read_text()))
    return None


def settled(job: Job, root: Path, claim: Claim) -> Job:
    """The job in its own folder. One that has been requeued resumes there."""
    others = {path.parent: each for path in sorted(root.rglob(_CLAIM)) if (each := claim_of(path.parent))}
    if own := next((folder for folder, each in others.items() if each == claim), None):
        checkpoint = job.config.checkpoint
        if any(own.glob("checkpoints/step-*")):
            checkpoint = replace(checkpoint, load="auto")
        return replace(job, folder=own, config=replace(job.config, checkpoint=checkpoint))
    earlier = {folder: each for folder, each in others.items() if each.sweep != claim.sweep and claim.carries_on(each)}
    same = [folder for folder, each in earlier.items() if each.length == claim.length]
    if job.folder in same or (not same and (job.folder in earlier or _has_our_overrides(job))):
        same = [job.folder]
    folder = same[0] if same else _free_folder(job.folder)
    write_json(folder / _CLAIM, asdict(claim))
    return replace(job, folder=folder)


def _has_our_overrides(job: Job) -> bool:
    """Whether the folder holds this trial, judged by its overrides, for one that has no claim file."""

    def settings(text: str) -> set[str]:
        return {each for each in yaml.safe_load(text) if not each.lstrip("+").startswith(_NO_SETTINGS)}

    record = job.folder / ".hydra" / "overrides.yaml"
    is_unclaimed = record.exists() and not (job.folder / _CLAIM).exists()
    return is_unclaimed and settings(record.read_text()) == settings(job.record["overrides.yaml"])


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
