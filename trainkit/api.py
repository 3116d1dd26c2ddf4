"""trainkit from Python."""

from __future__ import annotations

import contextlib
import os
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from torch import nn

    from trainkit.config.schema import Config

Model = TypeVar("Model", bound="nn.Module")


def run(
    *overrides: str,
    model: nn.Module | None = None,
    train: Any = None,
    val: Any = None,
    test: Any = None,
    callbacks: Sequence[Any] | Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Run one job and return its summary, as in summary.json.

    `overrides` are the command line's words, such as "recipe=recsys" or "--config-dir=conf". `model` stands in for
    the config's, and is trained in place. `train`, `val` and `test` stand in for its data: Datasets, DataLoaders or
    paths. `callbacks` are added to the config's: trainkit's, or Lightning's callbacks and loggers.

    The global random generators, and the model's `requires_grad` and `training` flags, are afterwards as they were.

    Raises TrainkitError for bad input.
    """
    from trainkit.cli import run_one
    from trainkit.config.compose import quoted

    splits = {name: each for name, each in {"train": train, "val": val, "test": test}.items() if each is not None}
    paths = {name: each for name, each in splits.items() if isinstance(each, str | os.PathLike | float)}
    given = {name: each for name, each in splits.items() if name not in paths}
    words = [
        *(f"data.{name}=null" for name in given),
        *overrides,
        *(
            f"data.{name}={each if isinstance(each, float) else quoted(os.fspath(each))}"
            for name, each in paths.items()
        ),
    ]
    if model is not None:
        given["model"] = model
    if callbacks:
        given["callbacks"] = _by_name(callbacks)
    with _generators_kept(), _flags_kept(model):
        summary, config = run_one(words, given)
        if model is not None and config.command == "train" and config.parallel.processes > 1:
            _take_weights(model, config, summary["folder"])
    return dict(summary)


def _take_weights(model: nn.Module, config: Config, run_folder: str) -> None:
    """Other processes have transformed and trained copies of the model."""
    from trainkit.assemble.model import transformed
    from trainkit.base import randomness
    from trainkit.checkpoint import folder, weights
    from trainkit.config.targets import Targets

    randomness.seed_all(config.seed)
    weights.load(transformed(config, model, Targets()), folder.open_path(run_folder, "run"), {}, strict=True)


def _by_name(callbacks: Any) -> dict[str, Any]:
    """Checkpoints keep a callback's state under its name, which for those in a list is that of its class."""
    if isinstance(callbacks, Mapping):
        return dict(callbacks)
    named, kinds = {}, []
    for callback in callbacks if isinstance(callbacks, Sequence) else [callbacks]:
        kinds.append(kind := type(callback).__name__)
        named[kind if kinds.count(kind) == 1 else f"{kind}_{kinds.count(kind)}"] = callback
    return named


@contextlib.contextmanager
def _generators_kept() -> Iterator[None]:
    """Restore the generators that a run seeds. One whose library was not yet imported gets a random seed."""
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy:
            stack.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
        else:
            stack.callback(lambda: "numpy" in sys.modules and sys.modules["numpy"].random.seed())
        if not torch:
            stack.callback(lambda: "torch" in sys.modules and sys.modules["torch"].seed())
        else:
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            for cards in (torch.cuda, torch.xpu):
                if cards.is_initialized():
                    stack.callback(cards.set_rng_state_all, cards.get_rng_state_all())
                else:  # they have drawn nothing yet, and `torch.manual_seed` gives them the host's seed
                    stack.callback(cards.manual_seed_all, torch.initial_seed())
        yield


@contextlib.contextmanager
def _flags_kept(model: nn.Module | None) -> Iterator[None]:
    is_module = hasattr(model, "named_parameters")  # anything else is refused later
    modules = list(model.modules()) if model is not None and is_module else []
    flags: list[tuple[Any, str]] = [(each, "training") for each in modules]
    flags += [(each, "track_running_stats") for each in modules if hasattr(each, "track_running_stats")]
    flags += [(each, "requires_grad") for module in modules for each in module.parameters(recurse=False)]
    before = [getattr(holder, name) for holder, name in flags]
    try:
        yield
    finally:
        for (holder, name), value in zip(flags, before, strict=True):
            if getattr(holder, name) != value:
                setattr(holder, name, value)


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
