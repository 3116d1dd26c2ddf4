"""Everything of a training run that changes, into checkpoints and back."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil
from torch import Tensor

from trainkit.base import memory, randomness
from trainkit.base.shards import Shard
from trainkit.base.world import World
from trainkit.callback import Callback
from trainkit.checkpoint import codec, divided, lineage
from trainkit.checkpoint.background import Background
from trainkit.checkpoint.disk import DiskStore
from trainkit.checkpoint.increments import not_finite
from trainkit.checkpoint.manifest import name_of
from trainkit.checkpoint.mirror import Mirror
from trainkit.checkpoint.reader import Checkpoint
from trainkit.checkpoint.staging import Contents, Stager
from trainkit.checkpoint.store import Store
from trainkit.checkpoint.weights import open_weights
from trainkit.config.changes import changes
from trainkit.config.schema import CheckpointConfig, Config, TaskConfig
from trainkit.data.sources.source import Source
from trainkit.data.splits import Splits
from trainkit.engine.step import Step
from trainkit.errors import TrainkitError, listing
from trainkit.internals.pytorch import stored_values
from trainkit.probes.process import ProbeFailed, in_child_process
from trainkit.trainer.best import Best
from trainkit.trainer.cadence import Cadence
from trainkit.trainer.run import Position

log = logging.getLogger(__name__)


class Saving:
    def __init__(
        self,
        run_folder: Path,
        step: Step,
        splits: Splits,
        callbacks: Mapping[str, Callback],
        config: Config,
        planned: int,
    ) -> None:
        engine = self._engine = step.engine
        self._state, self._world, self._splits = step.state, engine.world, splits
        self._source, self._callbacks, self._config = splits.get("train"), callbacks, config
        store = _store(run_folder, config.checkpoint, engine.world.apart())
        # On the host, a copy to write from would cost as much memory as sharding has saved.
        is_sharded_on_host = engine.sharded and all(each.is_cpu for each in engine.sharded.dtensors)
        room = (lambda: 0.0) if is_sharded_on_host else functools.partial(_room, planned, engine.world)
        self._store = Background(store, engine.world, room)
        self._cadence, self._has_begun = Cadence(config.checkpoint.every, engine.world), False
        self._stager = Stager(self._store, engine.world)
        self._last_step: int | None = None
        self._lineage: list[str] = []
        # A model may start with infinities on purpose, as in a mask that is added to scores.
        self._infinities = {name: _infinities(each) for name, each in step.state.parameters.items()}
        if self._source.runs_user_code:
            _ = self._conditions  # before the Dataset is in use
        if splits.has("val") and splits.get("val").runs_user_code:
            _ = self._validation
        for name, state in divided.split_off({}, self._components())[2].items():  # rather now than at the first save
            codec.encode(state, name, {})

    def __enter__(self) -> None:
        if not self._has_begun:
            self._store.begin(None)
        if not self._lineage:
            weights = self._config.checkpoint.weights
            self._lineage = lineage.after(open_weights(weights) if weights else None)
        self._cadence.restart()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """An error elsewhere does not cost the save that is under way."""
        if kind is not None and issubclass(kind, Exception):
            with contextlib.suppress(Exception):
                self._store.wait()

    def is_due(self, step: int) -> bool:
        """Every process asks after each step. A save that has failed meanwhile raises here."""
        self._store.check()
        return self._cadence.is_due(step)

    def finish(self) -> None:
        """No step follows, so from now on each call returns only when its work is on the disk and in the mirror."""
        self._store.is_waiting = True
        self._store.wait()

    def save(self, position: Position, best: Best, marks: list[int] | None) -> Path:
        if self._last_step != position.step:
            self._engine.settle()
            if position.step == self._config.trainer.total_steps(self._source.steps):
                self.finish()
            self._world.together(self._require_finite_weights)
            state = self._components() | {
                "position": dataclasses.asdict(position),
                "best": dataclasses.asdict(best),
                "validates_on": self._validation,
                "random": self._world.gather(randomness.state(self._engine.devices)),
                "records": marks,
                "lineage": self._lineage,
                "resumes_only_with": self._conditions,
                "config": dataclasses.asdict(self._config),
                "fields": self._source.describe_fields(),
            }
            weights, shards, state = self._with_shards(state)
            contents = Contents(position.step, weights, shards, state, self._splits.encoding)
            self._store.write(self._stager.stage(contents))
            self._last_step = position.step
            self._cadence.restart()
        return self.path_of(position.step)

    def _require_finite_weights(self) -> None:
        for name, parameter in self._state.parameters.items():
            if _infinities(parameter) > self._infinities.get(name, 0):
                raise not_finite(name)

    def _with_shards(self, state: dict[str, Any]) -> tuple[dict[str, Any], list[Shard], dict[str, Any]]:
        weights, shards = self._engine.model.state_dict(keep_vars=True), list[Shard]()
        if self._engine.sharded:
            weights, shards, state = divided.split_off(weights, state)
        return weights, [*self._engine.tables.shards(), *shards], state

    def path_of(self, step: int) -> Path:
        return self._store.path_of(step)

    def arrange(self, best: Best, *earlier: Best) -> None:
        """Point `last` and `best` at their checkpoints, and remove the old ones that none of these needs."""
        assert self._last_step is not None
        self._store.arrange(self._last_step, best.step, [each.step for each in earlier if each.step is not None])

    def _components(self) -> dict[str, Any]:
        states = {name: each.state_dict() for name, each in self._callbacks.items() if hasattr(each, "state_dict")}
        return self._state.state_dict() | {"callbacks": states, "data": self._source.state_dict()}

    @functools.cached_property
    def _conditions(self) -> dict[str, Any]:
        """What must not change for the saved position and optimizer state to mean the same."""
        return self._world.first(lambda: _conditions_of(self._source)) | {
            "seed": self._config.seed,
            **self._state.conditions(),
        }

    @functools.cached_property
    def _validation(self) -> str | None:
        """What the scores are of, if that can be told."""
        if not self._splits.has("val"):
            return None
        val = self._splits.get("val")
        contents = self._world.first(lambda: _fingerprint_of(val))
        return contents and f"{val.samples} {self._config.trainer.val_batches} {contents}"

    def restore(self, checkpoint: Checkpoint, best: Best) -> tuple[Position, Best, list[int] | None]:
        """Restore all but the weights. The records' marks are returned only if the checkpoint is this run's own."""
        saved, decode = checkpoint.state, checkpoint.decode
        self._check_conditions(checkpoint, self._conditions, "load")
        self._warn_of_changes(checkpoint.config())
        self._state.load_state_dict(saved, decode)
        self._restore_tables(checkpoint)
        self._source.load_state_dict(decode(saved["data"]))
        for name in self._callbacks.keys() & saved["callbacks"].keys():
            self._callbacks[name].load_state_dict(decode(saved["callbacks"][name]))

        position, old_best = Position(**decode(saved["position"])), Best(**decode(saved["best"]))
        randomness.seed_all(self._config.seed, position.step, self._world.rank)  # for ranks and cards that are new
        if len(saved["random"]) == self._world.size:
            randomness.restore(decode(saved["random"][self._world.rank]), self._engine.devices)
        self._has_begun, self._lineage = True, lineage.after(checkpoint)
        if is_own := self._store.begin(checkpoint):
            self._last_step = position.step
            self._stager.carry_on(checkpoint, self._with_shards(self._state.optimizer_state())[1])
        is_same_data = saved.get("validates_on") is None or self._validation in (saved["validates_on"], None)
        if is_same_data and (old_best.metric, old_best.mode) == (best.metric, best.mode):
            best = old_best
            if best.step is not None and (checkpoint.path.parent / name_of(best.step)).is_dir():
                best.checkpoint = str(checkpoint.path.parent / name_of(best.step))
        elif old_best.value is not None:
            log.info("The monitored value, or the data that it is of, has changed, so the best one is sought afresh.")
            for scheduler in self._state.plateau_schedulers():
                scheduler.best, scheduler.num_bad_epochs = math.inf * (1 if scheduler.mode == "min" else -1), 0
        return position, best, saved["records"] if is_own else None

    def _warn_of_changes(self, then: dict[str, Any]) -> None:
        task = dataclasses.asdict(TaskConfig()) | then["task"]
        if changed := changes({"task": task}, {"task": dataclasses.asdict(self._config.task)}):
            log.warning(
                f"The task has changed since the checkpoint: {listing(changed)}. The new one applies, with the old "
                "optimizer state and best value. To start those afresh, use checkpoint.weights."
            )
        if bool(then["trainer"].get("ema")) != bool(self._config.trainer.ema):
            fate = "starts from the weights of this step" if self._config.trainer.ema else "is not carried on"
            log.warning(f"trainer.ema has changed since the checkpoint, so the average {fate}.")

    def inherit(self, checkpoint: Checkpoint) -> None:
        """For `checkpoint.extend`: what the optimizers have learnt. Steps, schedules and settings start afresh."""
        self._check_conditions(checkpoint, self._state.conditions(with_schedules=False), "extend")
        self._lineage = lineage.after(checkpoint)
        self._state.inherit(checkpoint.state, checkpoint.decode)
        self._restore_tables(checkpoint)

    def _restore_tables(self, checkpoint: Checkpoint) -> None:
        self._engine.tables.restore_shards(checkpoint.tables)
        for shard in self._engine.tables.shards():
            for part in checkpoint.tables[shard.name]["state"]:
                checkpoint.read_table(shard.name, part, shard.state[part], shard.offset)

    def _check_conditions(self, checkpoint: Checkpoint, now: Mapping[str, Any], how: str) -> None:
        then = checkpoint.decode(checkpoint.state["resumes_only_with"])
        if differences := changes(then, now):
            raise TrainkitError(
                f"checkpoint.{how}: {checkpoint.path} cannot be resumed, because {listing(differences)}. Restore "
                "those settings, or start a new run from its weights with checkpoint.weights"
                + ", or with checkpoint.extend for new data" * (how == "load")
                + "."
            )


def _store(run_folder: Path, config: CheckpointConfig, world: World) -> Store:
    if config.mirror:
        return Mirror(run_folder, config.mirror, config.keep, world)
    return DiskStore(run_folder / "checkpoints", config.keep, world)


def _room(planned: int, world: World) -> float:
    """Half of this process's part of the memory that neither the plan nor anything else needs."""
    spare = memory.limit() / world.local_size - max(planned, memory.usage()[0])
    return min(spare, psutil.virtual_memory().available / world.local_size) / 2


def _infinities(parameter: Tensor) -> float:
    """Count a tensor's infinities. A NaN counts as more than any number of them."""
    values = stored_values(parameter.detach())
    if math.isfinite(abs(values.sum().item())):
        return 0
    return math.inf if values.isnan().any() else int(values.isinf().sum())


def _fingerprint_of(source: Source) -> str | None:
    if not source.runs_user_code:
        return source.fingerprint()
    with contextlib.suppress(ProbeFailed):
        return in_child_process(lambda found: found, source.fingerprint)
    return None


def _conditions_of(source: Source) -> dict[str, Any]:
    """A Dataset is read in a probe, since it may count its calls or have its own generator."""
    with contextlib.suppress(ProbeFailed):  # such as one whose tensors are on a card
        if source.runs_user_code:
            return in_child_process(lambda found: found, source.resume_conditions)
    return source.resume_conditions()
