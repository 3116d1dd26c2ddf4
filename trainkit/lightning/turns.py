"""Scoring among processes: whole batches in turn, since what a step logs need not be a mean over rows."""

import dis
import functools
import inspect
import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from trainkit.base.frames import is_users
from trainkit.base.world import World
from trainkit.data.sources.source import Batch
from trainkit.errors import listing
from trainkit.internals import torchmetrics
from trainkit.lightning import hooks
from trainkit.lightning.callbacks import Listeners
from trainkit.lightning.marks import Marks, own_callbacks, within
from trainkit.lightning.trainer import TrainerProxy

log = logging.getLogger(__name__)
_EXCHANGES = "all_gather", "all_reduce", "gather_object"
_RANKS = "global_rank", "local_rank"


def can_take_turns(trainer: TrainerProxy) -> bool:
    """Code that gathers by itself expects each process to have a share of every batch."""
    names = (name for each in _methods_of([trainer.model, *trainer.callbacks]) for name in _names_in(each))
    return trainer.world_size > 1 and not trainer.is_sharded and not any("all_gather" in name for name in names)


class Turns:
    """Where steps collect their results in attributes, each process also runs the others' batches, to have them all.

    Those are given as of no rows, so that they count once in the log and in metrics.
    """

    def __init__(self, trainer: TrainerProxy, listeners: Listeners, world: World) -> None:
        self._trainer, self._listeners, self._world = trainer, listeners, world
        self.index = 0  # of the running batch, in its split
        self.is_anothers = False
        self._has_told = False

    @functools.cached_property
    def expects_one_process(self) -> bool:
        """Otherwise the user's code puts the processes' results together, itself or through what it calls."""
        holders = [self._trainer.model, *own_callbacks(self._trainer).values()]
        held = (each for holder in holders for value in vars(holder).values() for each in within(value, 1))
        kinds = {type(each): each for each in held if callable(each) and not isinstance(each, nn.Module)}
        return not any(map(_knows_of_ranks, _with_callees(_methods_of([*holders, *kinds.values()]))))

    def deal(self, batches: Iterator[Batch], in_lockstep: bool) -> Iterator[Batch]:
        """In lockstep a process without a batch runs another's anyway, so the first round is run by all."""
        rank, size, marks = self._world.rank, self._world.size, self._marks()
        collects = False
        for start in itertools.count(0, size):
            if not (turn := list(itertools.islice(batches, size))):
                return
            others = [place for place in range(len(turn)) if place != rank]
            if runs_all := collects or (marks is not None and in_lockstep and not start):
                yield from self._given(turn, start, range(len(turn)))
            else:
                yield from self._given(turn, start, [rank])
            if marks and not collects:
                collects = self._has_collected(marks)
            if collects and not runs_all:
                yield from self._given(turn, start, [*others, size][: min(len(turn), size - 1)])
            elif len(turn) < size and not (start or runs_all or in_lockstep):  # or a hook might join an empty list
                yield from self._given(turn, start, [0 if rank >= len(turn) else size])

    def _given(self, turn: list[Batch], start: int, places: Iterable[int]) -> Iterator[Batch]:
        for place in places:
            self.index, self.is_anothers = start + place, place != self._world.rank
            batch = turn[place] if place < len(turn) else []
            yield [each._replace(rows=0) for each in batch] if self.is_anothers else batch

    def _marks(self) -> Marks | None:
        """Of every module and callback, if a hook may read what steps collect. Metrics are put together anyway."""
        model, word = self._trainer.model, hooks.WORDS[self._trainer.stage]
        is_read = self._listeners.are_users(f"on_{word}_epoch_end", f"on_{word}_end", "on_train_epoch_end")
        if not (is_read and self.expects_one_process):
            return None
        metrics = torchmetrics.parts_in(model)
        modules = {path: each for path, each in model.named_modules() if each not in metrics}
        return Marks(modules | own_callbacks(self._trainer))

    def _has_collected(self, marks: Marks) -> bool:
        names = sorted({name for each in self._world.gather(marks.changed()) for _, name in each})
        if names and not self._has_told:
            log.info(f"Scoring changes {listing(names, 4)}, so every process runs all of its batches.")
            self._has_told = True
        return bool(names)


def _methods_of(holders: Iterable[Any]) -> list[Any]:
    methods = (inspect.unwrap(each) for holder in holders for each in hooks.own_methods(holder).values())
    return [each for each in methods if hasattr(each, "__code__")]


def _names_in(function: Any) -> list[str]:
    """The globals and attributes that it uses, also in its comprehensions and inner functions."""
    codes = [function.__code__]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
    return [name for code in codes for name in code.co_names]


def _with_callees(functions: list[Any]) -> list[Any]:
    """These, and the user's functions that they name, directly or in a module."""
    found = dict.fromkeys(each for each in functions if is_users(each.__code__.co_filename))
    for _ in range(2):
        for function in list(found):
            names, space = _names_in(function), function.__globals__
            spaces = [space, *(vars(space[name]) for name in names if inspect.ismodule(space.get(name)))]
            named = (each.get(name) for each in spaces for name in names)
            found |= {each: None for each in named if inspect.isfunction(each) and is_users(each.__code__.co_filename)}
    return list(found)


def _knows_of_ranks(function: Any) -> bool:
    """Whether it exchanges tensors, or uses its rank otherwise than to compare it, as in the name of a file."""
    if any(word in name for name in _names_in(function) for word in _EXCHANGES):
        return True
    steps = itertools.pairwise(dis.get_instructions(function))
    after = (then.opname for one, then in steps if isinstance(one.argval, str) and one.argval in _RANKS)
    return any(each.startswith(("FORMAT", "CALL", "PRECALL")) for each in after)
