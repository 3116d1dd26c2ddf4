"""trainkit from Python."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from torch import nn

Model = TypeVar("Model", bound="nn.Module")


def run(*overrides: str, model: nn.Module | None = None, train: Any = None, val: Any = None) -> dict[str, Any]:
    """Run one job and return its summary, as in summary.json.

    `overrides` are the command line's words, such as "recipe=recsys" or "--config-dir=conf". `model` stands in for
    the config's, and is trained in place. `train` and `val` stand in for its data: Datasets, or paths.

    Raises TrainkitError for bad input.
    """
    from trainkit.cli import run_one
    from trainkit.config.compose import quoted

    paths = {
        f"data.{name}": each
        for name, each in {"train": train, "val": val}.items()
        if isinstance(each, str | os.PathLike | float)
    }
    words = [f"{key}={each if isinstance(each, float) else quoted(os.fspath(each))}" for key, each in paths.items()]
    given = {
        name: each
        for name, each in {"model": model, "train": train, "val": val}.items()
        if each is not None and f"data.{name}" not in paths
    }
    summary, config = run_one([*(f"data.{name}=null" for name in given.keys() - {"model"}), *overrides, *words], given)
    if model is not None and config.command == "train" and config.parallel.processes > 1 and not config.transforms:
        from trainkit.checkpoint import folder, weights

        weights.load(
            model, folder.open_path(summary["folder"], "run"), {}, strict=True
        )  # other processes trained copies
    return dict(summary)


def place(model: Model, placement: Mapping[str, str] | str) -> Model:
    """Put each module on its device, in place, and return the model.

    `placement` maps module paths and globs, and "default", to devices. Inputs may then be on any device, and outputs
    are on the device that made them. Call it before making the optimizer; calling it again moves the model again.

    Raises TrainkitError, before anything moves, for a map that is wrong.
    """
    from trainkit.assemble.model import audited
    from trainkit.assemble.placing import apply_plan
    from trainkit.assemble.planning import plan_without_data
    from trainkit.base.devices import survey
    from trainkit.base.world import World
    from trainkit.config.edits import flat_placement
    from trainkit.config.schema import ParallelConfig

    entries = flat_placement(dict(placement) if isinstance(placement, Mapping) else placement)
    names = {path: str(device) for path, device in entries.items() if device is not None}
    machine = survey(names, None, ParallelConfig(), World())
    inventory = audited(model)
    apply_plan(inventory, plan_without_data(inventory, names, machine))
    return model
