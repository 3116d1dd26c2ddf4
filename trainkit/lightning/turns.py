"""Scoring among processes: whole batches in turn, since what a step logs need not be a mean over rows."""

import itertools
from collections.abc import Iterator

from trainkit.base.world import World
from trainkit.data.sources.source import Batch
from trainkit.lightning import hooks
from trainkit.lightning.attributes import marks_of_all
from trainkit.lightning.callbacks import Listeners
from trainkit.lightning.trainer import TrainerProxy

_EXCHANGES = "all_gather", "all_reduce", "gather_object"


def can_take_turns(trainer: TrainerProxy) -> bool:
    """Code that gathers by itself expects each process to have a share of every batch."""
    methods = (each for own in (trainer.model, *trainer.callbacks) for each in hooks.own_methods(own).values())
    names = (name for each in methods for name in getattr(getattr(each, "__code__", None), "co_names", ()))
    gathers = any(word in name for name in names for word in _EXCHANGES)
    return trainer.world_size > 1 and not trainer.is_sharded and not gathers


class Turns:
    """Where steps collect their results in attributes, each process also runs the others' batches, to have them all.

    Those are given as of no rows, so that they count once in the log and in metrics.
    """

    def __init__(self, trainer: TrainerProxy, listeners: Listeners, world: World) -> None:
        self._trainer, self._listeners, self._world = trainer, listeners, world
        self.index = 0  # of the running batch, in its split
        self.is_anothers = False

    def deal(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """The first round shows whether the steps collect anything."""
        rank, size, word = self._world.rank, self._world.size, hooks.WORDS[self._trainer.stage]
        runs_all = self._listeners.are_users(f"on_{word}_epoch_end", f"on_{word}_end", "on_train_epoch_end")
        marks = marks_of_all(self._trainer) if runs_all else None
        for start in itertools.count(0, size):
            if not (turn := list(itertools.islice(batches, size))):
                return
            for place in range(len(turn)) if runs_all else [rank]:
                self.index, self.is_anothers = start + place, place != rank
                batch = turn[place] if place < len(turn) else []
                yield [each._replace(rows=0) for each in batch] if self.is_anothers else batch
            if marks and not start:
                runs_all = self._world.sum(len(marks.changed()))[0] > 0
