"""The first stage: what a command has before there is a model."""

import contextlib
import logging
import re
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
from trainkit.config.data_schema import FieldConfig
from trainkit.config.schema import Config
from trainkit.config.targets import Targets
from trainkit.data.encoding import Encoding
from trainkit.data.sampling import landmarks
from trainkit.data.sampling.holdouts import Draw
from trainkit.data.splits import Splits, Start
from trainkit.errors import TrainkitError, listing
from trainkit.lightning.data import set_up_datamodule
from trainkit.parallel.hosts import Hosts

log = logging.getLogger(__name__)

_TRAINING = "train", "plan", "check"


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
        cleanup.callback(splits.close)
        if isinstance(start, Grown):
            _require_a_new_day(config, start, splits)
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
    if config.command not in _TRAINING:
        raise TrainkitError(f"checkpoint.extend is for training. For command={config.command}, use checkpoint.load.")
    return Grown(checkpoints.open_path(config.checkpoint.extend, "checkpoint.extend").path)


def _splits(config: Config, start: weights.Weights | None, given: Mapping[str, Any]) -> Splits:
    saved = start and weights.saved_encoding(start)
    encoding = Encoding.from_json(saved, start.arrays) if start and saved else None
    how: Start = "weights" if config.checkpoint.weights and config.checkpoint.load is None else "load"
    if isinstance(start, Grown) and encoding:
        how = "extend"
        _recall_division(config, start, encoding, given)
        _require_known_split(config, start, encoding)
    if encoding and how == "weights" and config.command in _TRAINING:
        if isinstance(start, Checkpoint) and start.config()["data"]["train"] == config.data.train:
            _recall_division(config, start, encoding, given)
        encoding = encoding.for_a_new_run()
        if not (encoding.coders or encoding.widths):  # the weights have seen no files
            encoding, how = Encoding(division=encoding.division), "fresh"
    if encoding and encoding.widths and not encoding.rules.decodes:
        log.info("These weights are from an earlier release, so files are read as they were then.")
    draw = _draw(config, start, knows_rows=bool(encoding and encoding.division.rows))
    return Splits(config.data, config.seed, encoding, given, draw, how, _binary_targets(config))


def _require_known_split(config: Config, start: Checkpoint, encoding: Encoding) -> None:
    """A Dataset's samples are not known again by their contents, nor is an earlier release's data once it is gone."""
    if encoding.division.rows:
        return
    then = start.config()
    runs, asked = Draw.of(then["data"], then["seed"]), Draw.of(vars(config.data), config.seed)
    if any(each != runs.holdouts.get(name) and not each.last for name, each in asked.holdouts.items()):
        raise _other_split(runs, asked, "may have")


def _require_a_new_day(config: Config, start: Checkpoint, splits: Splits) -> None:
    """`from_run` brings the last run's data.train along. Counted again, that would drop ids and admit rare ones."""
    counted = [name for name, field in config.data.fields.items() if field.evict_after or field.min_count]
    noted = splits.encoding.division.rows
    if not (counted and noted and config.data.train) or start.config()["data"]["train"] != config.data.train:
        return
    if "train" not in splits.given and landmarks.are_of_same_rows(noted[-1], splits.fitted().division.rows[-1]):
        raise TrainkitError(
            f"checkpoint.extend: data.train is still {config.data.train}, with the same rows, so evict_after and "
            f"min_count would count that day twice for {listing(counted, 4)}. Set data.train to the new day's files, "
            "or train longer on these with checkpoint.load."
        )


def _other_split(runs: Draw, asked: Draw, verb: str) -> TrainkitError:
    return TrainkitError(
        f"The run had {runs.describe()}, and this command has {asked.describe()}, so the model {verb} been trained on "
        "some of these samples. Use the run's values, or give a file of their own."
    )


def _recall_division(config: Config, start: Checkpoint, encoding: Encoding, given: Mapping[str, Any]) -> None:
    """A release that noted nothing of what it trained on left one way to learn that: dividing its data again."""
    if not encoding.division.draws_by_size:
        return
    then = start.config()
    runs, asked = Draw.of(then["data"], then["seed"]), Draw.of(vars(config.data), config.seed)
    keys = "train", "val", "test", "fraction", "file_order"
    data = replace(config.data, **{key: then["data"][key] for key in keys})
    have_groups = all(any(each.by is not None for each in draw.holdouts.values()) for draw in (runs, asked))
    if asked.holdouts and (have_groups or isinstance(data.train, str | list)):
        count = start.decode(start.state["resumes_only_with"])["the number of samples in data.train"]
        trial = Encoding.from_json(weights.saved_encoding(start) or {}, start.arrays)
        with contextlib.suppress(TrainkitError):
            if Splits(data, then["seed"], trial, given if data.train is None else {}).get("train").samples == count:
                encoding.division = trial.division
                return
    if have_groups and isinstance(start, Grown):
        raise TrainkitError(
            f"checkpoint.extend: {start.path} is from an earlier release, which did not note the groups that it "
            f"trained on, and its data.train={data.train} is gone or has changed. Put that data back as it was, with "
            "the new data under another name, or give the held-out splits files of their own."
        )
    encoding.division.draws_by_size = False


def _binary_targets(config: Config) -> dict[str, str] | None:
    """The fields with two labels, and what the model gives for them. None leaves those that the weights know."""
    task, data = config.task, config.data
    loss = "" if task.step else str(task.loss.get("_target_") if isinstance(task.loss, dict) else task.loss or "")
    is_binary = re.search(r"\.(BCE(WithLogits)?Loss|binary_cross_entropy(_with_logits)?)$", loss)
    kind = "probabilities" if is_binary and "logits" not in loss.lower() else "logits"
    targets = {name: kind for name, field in data.fields.items() if field.positive is not None}
    may_recode = data.transform or data.augment or data.collate
    if is_binary and (data.fields.get(str(task.target), FieldConfig()).is_category or not may_recode):
        targets[str(task.target)] = kind
    return targets if targets or task.loss or task.step else None


def _draw(config: Config, start: weights.Weights | None, knows_rows: bool) -> Draw:
    """How to divide data.train. A trained model is scored on what its own run held out, whatever the seed is now.

    `knows_rows` says that the rows it was trained on will be noticed in other files too.
    """
    asked = Draw.of(vars(config.data), config.seed)
    if config.command not in ("evaluate", "predict") or not isinstance(start, Checkpoint):
        return asked
    then = start.config()
    runs = Draw.of(then["data"], then["seed"])
    if not (asked.val and config.command == "evaluate") and not asked.test:
        return asked.with_seed(runs.seed)
    if runs.seed != asked.seed:
        log.info(f"Splitting data.train with the run's own seed, {runs.seed}.")
    is_subset = all(runs.part_for(split, holdout) for split, holdout in asked.holdouts.items())
    if is_subset and asked.fraction in (1, runs.fraction) and then["data"]["train"] == config.data.train:
        return runs
    asked = asked.with_seed(runs.seed)
    if asked == runs or _is_later_part(asked, runs):
        return asked
    if then["data"]["train"] == config.data.train:
        raise _other_split(runs, asked, "has")
    if not knows_rows:
        raise _other_split(runs, asked, "may have")
    return asked


def _is_later_part(asked: Draw, runs: Draw) -> bool:
    """Whether all that is asked for lies within the end of the data that the run held out."""
    mine, theirs = asked.holdouts.values(), runs.holdouts.values()
    are_last = all(each.last for each in (*mine, *theirs)) and asked.fraction == runs.fraction
    return are_last and sum(each.share for each in mine) <= sum(each.share for each in theirs)


def _known_total_steps(config: Config, splits: Splits) -> int:
    if (total := config.trainer.total_steps(splits.get("train").steps)) is None:
        raise TrainkitError(
            "The schedule needs the number of steps, but data.train has no length. Set trainer.max_steps."
        )
    return total
