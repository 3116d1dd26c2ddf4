"""Everything of a training run that changes, into checkpoints and back."""

import dataclasses
import functools
import logging
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from trainkit.base import randomness
from trainkit.callback import Callback
from trainkit.checkpoint import codec, folder
from trainkit.checkpoint.reader import Checkpoint
from trainkit.checkpoint.retention import Retention
from trainkit.checkpoint.writer import NotFinite, Writer
from trainkit.config.schema import Config, TaskConfig, TrainerConfig
from trainkit.data.sources.arrays import ArraySource
from trainkit.data.sources.source import Source
from trainkit.data.splits import Splits
from trainkit.engine.engine import Engine
from trainkit.errors import TrainkitError, listing
from trainkit.internals.pytorch import stored_values
from trainkit.probes.process import ProbeFailed, apart
from trainkit.trainer.run import Position
from trainkit.trainer.scoring import Best

log = logging.getLogger(__name__)
_LEARNT = "state", "own", "attributes", "inner"  # of a dense optimizer
_SAMPLING = "data.balance", "data.window", "data.patch"


class Saving:
    def __init__(
        self, run_folder: Path, engine: Engine, splits: Splits, callbacks: Mapping[str, Callback], config: Config
    ) -> None:
        self.path = run_folder / "checkpoints"
        self._engine, self._world, self._splits, self._callbacks, self._config = (
            engine,
            engine.world,
            splits,
            callbacks,
            config,
        )
        self._writer = Writer(self.path, engine.tables.tables, engine.world)
        self._retention = Retention(self.path, config.checkpoint.keep) if engine.world.rank == 0 else None
        self._last_step: int | None = None
        # A model may start with infinities on purpose, as in a mask that is added to scores.
        self._infinities = {name: _infinities(each) for name, each in engine.training.parameters.items()}
        if not isinstance(splits.get("train"), ArraySource):
            _ = self._conditions  # before the Dataset is in use
        for name, state in self._components().items():  # rather now than at the first save
            codec.encode(state, name, {})

    def save(self, position: Position, best: Best, marks: list[int] | None) -> Path:
        if self._last_step != position.step:
            self._engine.settle()
            for name, parameter in self._engine.training.parameters.items():
                if _infinities(parameter) > self._infinities[name]:
                    raise NotFinite(name)
            state = self._components() | {
                "position": dataclasses.asdict(position),
                "best": dataclasses.asdict(best),
                "random": self._world.gather(randomness.state(self._engine.devices)),
                "records": marks,
                "resumes_only_with": self._conditions,
                "config": dataclasses.asdict(self._config),
                "fields": self._fields(),
            }
            weights = self._engine.model.state_dict(keep_vars=True)
            path = self._writer.save(position.step, weights, state, self._splits.encoding)
            self._last_step = position.step
            if self._retention:
                self._retention.add(path.name)
        return self.path_of(position.step)

    def path_of(self, step: int) -> Path:
        return self.path / folder.name_of(step)

    def arrange(self, *bests: Best) -> None:
        """Point `last` and `best` (the first given) at their checkpoints, and remove those no longer wanted."""
        if self._retention:
            present = [each.step for each in bests if each.step is not None and self.path_of(each.step).is_dir()]
            folder.point(self.path / "last", self._last_step)
            folder.point(self.path / "best", present[0] if present and present[0] == bests[0].step else None)
            self._retention.tidy(present)

    def _components(self) -> dict[str, Any]:
        states = {name: each.state_dict() for name, each in self._callbacks.items() if hasattr(each, "state_dict")}
        return self._engine.state_dict() | {"callbacks": states}

    def _fields(self) -> dict[str, Any]:
        source = self._splits.get("train")
        fields = source.store.fields if isinstance(source, ArraySource) else {}
        return {name: {"kind": f.kind, "dtype": str(f.dtype), "shape": list(f.shape)} for name, f in fields.items()}

    @functools.cached_property
    def _conditions(self) -> dict[str, Any]:
        """What must not change for the saved position and optimizer state to mean the same."""
        data, source = self._config.data, self._splits.get("train")
        conditions = {
            "the number of samples in data.train": source.samples,
            "data.batch_size": source.reading.batch_size,
            "data.shuffle": source.reading.shuffle,
            "data.balance": data.balance,
            "data.window": dataclasses.asdict(data.window) if data.window.length else None,
            "data.patch": dataclasses.asdict(data.patch) if data.patch.size else None,
            "seed": self._config.seed,
            "tables.optimizer": {table.name: table.rule for table in self._engine.tables.tables},
            **{key: kind for each in self._engine.training.dense for key, kind in each.kinds().items()},
            "optimizers": [each.key for each in self._engine.training.dense[1:]],
            "the contents of data.train (by checksum)": self._world.first(lambda: _fingerprint(source)),
        }
        if isinstance(source, ArraySource):
            conditions["data.shuffle_buffer"] = data.shuffle_buffer if source.is_buffered else "large enough"
        return conditions

    def restore(self, checkpoint: Checkpoint, best: Best) -> tuple[Position, Best, list[int] | None]:
        """Restore all but the weights. The records' marks are returned only if the checkpoint is this run's own."""
        saved, decode = self._with_schedule(checkpoint), checkpoint.decode
        self._check_conditions(checkpoint, self._conditions, "load")
        self._warn_of_changes(checkpoint.config())
        self._engine.load_state_dict(saved, decode)
        self._restore_tables(checkpoint)
        for name in self._callbacks.keys() & saved["callbacks"].keys():
            self._callbacks[name].load_state_dict(decode(saved["callbacks"][name]))

        position, old_best = Position(**decode(saved["position"])), Best(**decode(saved["best"]))
        randomness.seed_all(self._config.seed, position.step, self._world.rank)  # for ranks and cards that are new
        if len(saved["random"]) == self._world.size:
            randomness.restore(decode(saved["random"][self._world.rank]), self._engine.devices)
        is_own = checkpoint.path.parent == self.path.resolve()
        if is_own:
            self._last_step = position.step
            self._writer.carry_on(checkpoint)
        if (old_best.metric, old_best.mode) == (best.metric, best.mode):
            best = old_best
            if best.step is not None and (checkpoint.path.parent / folder.name_of(best.step)).is_dir():
                best.checkpoint = str(checkpoint.path.parent / folder.name_of(best.step))
        return position, best, saved["records"] if is_own else None

    def _warn_of_changes(self, then: dict[str, Any]) -> None:
        now = dataclasses.asdict(self._config)
        task = dataclasses.asdict(TaskConfig()) | then["task"]
        if changes := [f"task.{key} ({task[key]} to {each})" for key, each in now["task"].items() if task[key] != each]:
            log.warning(
                f"The task has changed since the checkpoint: {listing(changes)}. The new one applies, with the old "
                "optimizer state and best value. To start those afresh, use checkpoint.weights."
            )
        if bool(then["trainer"].get("ema")) != bool(self._config.trainer.ema):
            fate = "starts from the weights of this step" if self._config.trainer.ema else "is not carried on"
            log.warning(f"trainer.ema has changed since the checkpoint, so the average {fate}.")

    def inherit(self, checkpoint: Checkpoint) -> None:
        """For `checkpoint.extend`: what the optimizers have learnt. Steps, schedules and settings start afresh."""
        kinds = [key for key in self._conditions if key.startswith(("optimizer", "tables.")) and "scheduler" not in key]
        self._check_conditions(checkpoint, kinds, "extend")
        state, saved = self._engine.state_dict(), checkpoint.state
        for name, fresh in state.items():
            if name in saved and isinstance(fresh, dict) and "configured" in fresh:
                state[name] = fresh | {key: each for key, each in saved[name].items() if key in _LEARNT}
            elif name in saved and name not in ("tables", "average", "lightning"):
                state[name] = saved[name]
        self._engine.load_state_dict(state, checkpoint.decode)
        self._restore_tables(checkpoint)

    def _restore_tables(self, checkpoint: Checkpoint) -> None:
        for table in self._engine.tables.tables:
            table.steps, parts = checkpoint.tables[table.name]["steps"], checkpoint.tables[table.name]["state"]
            if parts or table.steps:
                table.make_state()
            for part in parts:
                checkpoint.read_table(table.name, part, table.state[part], table.own.start)

    def _check_conditions(self, checkpoint: Checkpoint, keys: Iterable[str], how: str) -> None:
        then, conditions = checkpoint.decode(checkpoint.state["resumes_only_with"]), self._conditions
        then = dict.fromkeys(_SAMPLING) | {"optimizers": []} | then
        changed = {key: conditions[key] for key in keys if then.get(key, conditions[key]) != conditions[key]}
        if differences := [f"{key} was {then[key]} and is {now}" for key, now in changed.items()]:
            raise TrainkitError(
                f"checkpoint.{how}: {checkpoint.path} cannot be resumed, because {listing(differences)}. Restore "
                "those settings, or start a new run from its weights with checkpoint.weights"
                + ", or with checkpoint.extend for new data" * (how == "load")
                + "."
            )

    def _with_schedule(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """The saved state. If it does not say how its schedule was made, that is worked out from its config."""
        saved, optimizer = checkpoint.state, checkpoint.state["optimizer"]
        if "schedule_steps" in optimizer:
            return saved
        trainer = checkpoint.config()["trainer"]
        length = TrainerConfig(trainer["epochs"], trainer["max_steps"]).total_steps(self._splits.get("train").steps)
        configured = optimizer["configured"] | {"spec": saved["config"]["scheduler"], "total_steps": length}
        steps = optimizer["scheduler"].get("last_epoch", checkpoint.step)
        return saved | {"optimizer": optimizer | {"configured": configured, "schedule_steps": steps}}


def _infinities(parameter: Tensor) -> float:
    """Count a tensor's infinities. A NaN counts as more than any number of them."""
    values = stored_values(parameter.detach())
    if math.isfinite(abs(values.sum().item())):
        return 0
    return math.inf if values.isnan().any() else int(values.isinf().sum())


def _fingerprint(source: Source) -> str:
    """The data's checksum. A Dataset is read in a probe, since it may count its calls or have its own generator."""
    if isinstance(source, ArraySource):
        return source.fingerprint()
    try:
        return apart(lambda checksum: checksum, source.fingerprint)
    except ProbeFailed:  # such as one whose tensors are on a card
        return source.fingerprint()
