"""Refusing an output that would replace something that is needed: an input, or part of a run."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from trainkit.addresses import is_address
from trainkit.assemble.context import Context
from trainkit.base.nested import leaves
from trainkit.checkpoint.manifest import MANIFEST, STATE
from trainkit.checkpoint.weights import encoding_beside
from trainkit.data.files import list_files
from trainkit.data.splits import Splits
from trainkit.errors import TrainkitError

OF_A_RUN = {
    *(".hydra", ".lock", ".trial", "checkpoints", "tensorboard", "trainkit.log", "metrics.jsonl"),
    *("summary.json", "plan.json", "trial.json", "sweep.json", "sweep.txt", "multirun.yaml"),
}


def output_of(context: Context) -> Path:
    return checked(Path(str(context.config.output)).expanduser(), context)


def empty_folder(context: Context) -> Path:
    given = context.config.output
    output = Path(str(given)).expanduser().resolve()
    check_outside_runs(output)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise TrainkitError(f"output={given} exists, and would be overwritten. Give a new or empty folder.")
    return output


def checked(output: Path, context: Context, opened: Splits | None = None) -> Path:
    """Refuse an output that is needed. Call this again with the `opened` data, which may lead to further files."""
    if output.is_dir():
        raise TrainkitError(f"output={output} is a folder. Give the name of a file.")
    check_outside_runs(output)
    for key, paths in _inputs(context, opened) if output.exists() else ():
        for path in paths:
            with contextlib.suppress(OSError, ValueError):
                if output.samefile(path):
                    raise TrainkitError(
                        f"output={output} is part of {key}, and would be overwritten. Choose another name."
                    )
    return output


def check_outside_runs(output: Path) -> None:
    for path in {output.parent.resolve() / output.name, output.resolve()}:
        for folder, inside in zip(path.parents, (path, *path.parents), strict=False):
            is_checkpoint = (folder / MANIFEST).exists() and (folder / STATE).exists()
            if is_checkpoint or (inside.name in OF_A_RUN and (folder / ".lock").exists()):
                raise TrainkitError(
                    f"output={output} is among the files of the run in {folder}, which must stay as they are. "
                    "Choose another name."
                )


def _inputs(context: Context, opened: Splits | None) -> Iterator[tuple[str, Iterable[str | Path]]]:
    config = context.config
    for name in ("train", "val", "test"):
        patterns = getattr(config.data, name)
        patterns = patterns if isinstance(patterns, list) else [patterns] * isinstance(patterns, str)
        for pattern in itertools.filterfalse(is_address, patterns):
            with contextlib.suppress(TrainkitError):  # one that this command does not read
                yield f"data.{name}", [file.path for file in list_files(pattern, "")]
    for source in opened.opened() if opened else ():
        yield source.reading.key, source.files()
    if context.weights:
        yield "checkpoint.weights", [context.weights.path, encoding_beside(context.weights.path)]
    for key, section in (dataclasses.asdict(config) | {"output": None}).items():
        named = [os.path.expanduser(each) for each in leaves(section) if isinstance(each, str) and each.strip("./")]
        inside = (each for name in named if key == "model" and os.path.isdir(name) for each in Path(name).iterdir())
        yield f"what {key} reads", [*named, *inside]
