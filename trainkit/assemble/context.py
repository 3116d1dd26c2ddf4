"""The first stage: what a command has before there is a model."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainkit.base import devices, memory
from trainkit.base.world import World
from trainkit.checkpoint import folder as checkpoints
from trainkit.checkpoint import weights
from trainkit.checkpoint.averaged import averaged
from trainkit.checkpoint.grown import Grown
from trainkit.checkpoint.reader import Checkpoint
from trainkit.config.schema import Config, TaskConfig
from trainkit.config.targets import Targets
from trainkit.data.encoding import Encoding
from trainkit.data.sampling.holdouts import Draw
from trainkit.data.splits import Splits, Start
from trainkit.errors import TrainkitError
from trainkit.lightning.data import set_up_datamodule
from trainkit.parallel.hosts import Hosts

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Context:
    """What a command starts from in one process: the config, the devices, the checkpoint and the data."""

    config: Config
    folder: Path  # for its results
    given: Mapping[str, Any]  # objects from `trainkit.run`
    world: World
    hosts: Hosts
    machine: devices.Machine
    checkpoint: Checkpoint | None  # to resume or score
    weights: weights.Weights | None  # that checkpoint, or that of `checkpoint.weights` or `checkpoint.extend`
    splits: Splits
    targets: Targets
    watch: memory.PeakWatch
    cleanup: contextlib.ExitStack  # ends with the command, and takes the wrappers off the model
    datamodule: Any = None  # Lightning's


@contextlib.contextmanager
def opened(config: Config, folder: Path, run_folder: Path, world: World, given: Mapping[str, Any]) -> Iterator[Context]:
    """`folder` is inside `run_folder` if that belongs to a training run and this command is another."""
    with contextlib.ExitStack() as cleanup:
        watch = cleanup.enter_context(memory.PeakWatch())
        machine = _survey(config, world)
        cleanup.enter_context(machine.on_own_card())
        hosts = Hosts(world)
        if world.size > 1:
            hosts.announce()
        checkpoint = _find_checkpoint(config, run_folder, world)
        if checkpoint and config.command in ("evaluate", "predict", "export"):
            checkpoint = averaged(checkpoint)
        start = checkpoint or _starting_weights(config)
        splits = _splits(config, start, given)
        targets = Targets(
            {
                "vocab": lambda name: splits.fitted().vocab(name),
                "width": lambda name: splits.fitted().width(name, [config.task.target, config.task.sample_weight]),
                "values": splits.values,
                "ids": lambda name: splits.fitted().ids(name),
                "total_steps": lambda _: _known_total_steps(config, splits),
            }
        )
        datamodule = set_up_datamodule(config, world, folder, splits, cleanup)
        yield Context(
            config, folder, given, world, hosts, machine, checkpoint, start, splits, targets, watch, cleanup, datamodule
        )


def _survey(config: Config, world: World) -> devices.Machine:
    if config.command != "plan":
        return devices.survey(config.placement, config.simulate, config.parallel, world)
    as_first = World(size=config.parallel.processes, local_size=config.parallel.processes)
    simulate = devices.for_planning(config.placement, config.simulate)
    return devices.survey(config.placement, simulate, config.parallel, as_first)


def _find_checkpoint(config: Config, run_folder: Path, world: World) -> Checkpoint | None:
    if config.checkpoint.load == "auto":
        return checkpoints.newest_good(run_folder / "checkpoints", world)
    return checkpoints.open_path(config.checkpoint.load, "checkpoint.load") if config.checkpoint.load else None


def _starting_weights(config: Config) -> weights.Weights | None:
    if not config.checkpoint.extend:
        start = weights.open_weights(config.checkpoint.weights) if config.checkpoint.weights else None
        return averaged(start) if isinstance(start, Checkpoint) else start
    if config.command not in ("train", "plan", "check"):
        raise TrainkitError(f"checkpoint.extend is for training. For command={config.command}, use checkpoint.load.")
    return Grown(checkpoints.open_path(config.checkpoint.extend, "checkpoint.extend").path)


def _splits(config: Config, start: weights.Weights | None, given: Mapping[str, Any]) -> Splits:
    saved = start and weights.saved_encoding(start)
    encoding = Encoding.from_json(saved, start.arrays) if start and saved else None
    how: Start = "weights" if config.checkpoint.weights and config.checkpoint.load is None else "load"
    if isinstance(start, Grown) and encoding:
        before, how = {name: len(coder) for name, coder in encoding.coders.items()}, "extend"
        used = [name for name in before if _reaches_the_model(config.task, name)]
        start.growth = lambda: {name: (before[name], len(splits.fitted().coders[name])) for name in used}
    splits = Splits(config.data, config.seed, encoding, given, _draw(config, start), how)
    return splits


def _reaches_the_model(task: TaskConfig, field: str) -> bool:
    inputs = list(task.inputs.values()) if isinstance(task.inputs, dict) else task.inputs
    return inputs is None or bool(task.step) or field in (*inputs, task.target)


def _draw(config: Config, start: weights.Weights | None) -> Draw:
    """How to divide data.train. A trained model is scored on what its own run held out, whatever the seed is now."""
    asked = Draw.of(vars(config.data), config.seed)
    if config.command not in ("evaluate", "predict") or not isinstance(start, Checkpoint):
        return asked
    then = start.config()
    runs = Draw.of(then["data"], then["seed"])
    if not (asked.val and config.command == "evaluate") and not asked.test:
        return replace(asked, seed=runs.seed)
    if runs.seed != asked.seed:
        log.info(f"Splitting data.train with the run's own seed, {runs.seed}.")
    is_subset = all(mine in (None, theirs) for mine, theirs in ((asked.val, runs.val), (asked.test, runs.test)))
    if is_subset and asked.fraction in (1, runs.fraction) and then["data"]["train"] == config.data.train:
        return runs
    if replace(asked, seed=runs.seed) != runs:
        log.warning(
            f"The run had {runs.describe()}, and this command has {asked.describe()}. If data.train is the same, the "
            "model has been trained on some of these samples. Use the run's values, or give a file of their own."
        )
    return replace(asked, seed=runs.seed)


def _known_total_steps(config: Config, splits: Splits) -> int:
    if (total := config.trainer.total_steps(splits.get("train").steps)) is None:
        raise TrainkitError(
            "The schedule needs the number of steps, but data.train has no length. Set trainer.max_steps."
        )
    return total
