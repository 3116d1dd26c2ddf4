"""Everything of a training run that changes, into checkpoints and back."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from trainkit.base import randomness
from trainkit.callback import Callback
from trainkit.checkpoint import codec, folder
from trainkit.checkpoint.reader import Checkpoint
from trainkit.checkpoint.writer import Writer
from trainkit.config.schema import Config
from trainkit.data.arrays import ArraySource
from trainkit.data.splits import Splits
from trainkit.errors import TrainkitError, listing
from trainkit.trainer.scoring import Best
from trainkit.trainer.step import Step


@dataclass
class Position:
    step: int = 0
    epoch: int = 0
    batch: int = 0  # of this epoch, already used
    samples: int = 0
    validated: int | None = None  # the step of the last scheduled validation
    metrics: dict[str, float] = field(default_factory=dict)  # the latest of each


class Saving:
    def __init__(
        self, run_folder: Path, step: Step, splits: Splits, callbacks: Mapping[str, Callback], config: Config
    ) -> None:
        self.path = run_folder / "checkpoints"
        self.step = step
        self.splits = splits
        self.callbacks = callbacks
        self.config = config
        self.placed, self.world = step.placed, step.placed.world
        self.writer = Writer(self.path, self.placed.tables.tables, self.world)
        self.last_step: int | None = None
        for name, state in self._components().items():  # rather now than at the first save
            codec.encode(state, name, {})

    def save(self, position: Position, best: Best, marks: list[int] | None) -> Path:
        if self.last_step != position.step:
            state = self._components() | {
                "position": dataclasses.asdict(position),
                "best": dataclasses.asdict(best),
                "random": self.world.gather(randomness.state(self.placed.devices)),
                "records": marks,
                "resumes_only_with": self._conditions,
                "config": dataclasses.asdict(self.config),
            }
            self.writer.save(
                position.step, self.placed.model.state_dict(keep_vars=True), state, self.splits.encoding.to_json()
            )
            self.last_step = position.step
        return self.path_of(position.step)

    def path_of(self, step: int) -> Path:
        return self.path / folder.name_of(step)

    def arrange(self, *bests: Best) -> None:
        """Point `last` and `best` (the first given) at their checkpoints, and remove those no longer wanted."""
        if self.world.rank == 0:
            present = [each.step for each in bests if each.step is not None and self.path_of(each.step).is_dir()]
            folder.point(self.path / "last", self.last_step)
            folder.point(self.path / "best", present[0] if present and present[0] == bests[0].step else None)
            folder.tidy(self.path, self.config.checkpoint.keep, present)

    def _components(self) -> dict[str, Any]:
        loss = self.placed.task.loss
        return {
            "optimizer": self.step.optimization.state_dict(),
            "loss_scale": self.step.loss_scale and dataclasses.asdict(self.step.loss_scale),
            "loss": dict(loss.named_parameters()) if isinstance(loss, nn.Module) else {},
            "callbacks": {
                name: each.state_dict() for name, each in self.callbacks.items() if hasattr(each, "state_dict")
            },
        }

    @functools.cached_property
    def _conditions(self) -> dict[str, Any]:
        """What must not change for the saved position and optimizer state to mean the same."""
        data, source = self.config.data, self.splits.get("train")
        conditions = {
            "the number of samples in data.train": source.samples,
            "data.batch_size": data.batch_size,
            "data.shuffle": data.shuffle,
            "seed": self.config.seed,
            "tables.optimizer": {table.name: table.rule for table in self.placed.tables.tables},
            **self.step.optimization.kinds(),
            "the contents of data.train (by checksum)": self.world.first(source.fingerprint),
        }
        if isinstance(source, ArraySource):
            conditions["data.shuffle_buffer"] = data.shuffle_buffer if source.is_buffered else "large enough"
        return conditions

    def restore(self, checkpoint: Checkpoint, best: Best) -> tuple[Position, Best, list[int] | None]:
        """All but the weights. The marks of the records are given only if the checkpoint is this run's own."""
        saved, decode = checkpoint.state(), checkpoint.decode
        then = decode(saved["resumes_only_with"])
        if differences := [
            f"{key} was {then[key]} and is {now}" for key, now in self._conditions.items() if then.get(key, now) != now
        ]:
            raise TrainkitError(
                f"checkpoint.load: {checkpoint.path} cannot be resumed, because {listing(differences)}. Restore those "
                "settings, or start a new run from its weights with checkpoint.weights."
            )
        self.step.optimization.load_state_dict(saved["optimizer"], decode)
        for table in self.placed.tables.tables:
            table.steps = checkpoint.tables[table.name]["steps"]
            for part in table.state.keys() & checkpoint.tables[table.name]["state"]:
                checkpoint.read_table(table.name, part, table.state[part], table.own.start)
        if self.step.loss_scale and saved["loss_scale"]:
            vars(self.step.loss_scale).update(saved["loss_scale"])
        if isinstance(self.placed.task.loss, nn.Module):
            self.placed.task.loss.load_state_dict(decode(saved["loss"]), strict=False)
        for name in self.callbacks.keys() & saved["callbacks"].keys():
            self.callbacks[name].load_state_dict(decode(saved["callbacks"][name]))

        position, old_best = Position(**decode(saved["position"])), Best(**decode(saved["best"]))
        if len(saved["random"]) == self.world.size:
            randomness.restore(decode(saved["random"][self.world.rank]), self.placed.devices)
        else:
            randomness.seed_all(self.config.seed, position.step, self.world.rank)
        is_own = checkpoint.path.parent == self.path.resolve()
        if is_own:
            self.last_step = position.step
            self.writer.carry_on(checkpoint)
        if (old_best.metric, old_best.mode) == (best.metric, best.mode):
            best = old_best
            if best.step is not None and (checkpoint.path.parent / folder.name_of(best.step)).is_dir():
                best.checkpoint = str(checkpoint.path.parent / folder.name_of(best.step))
        return position, best, saved["records"] if is_own else None
