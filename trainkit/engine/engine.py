"""The placed model: its devices, tables and precision, and its forward passes. A `Step` trains it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch

from trainkit.base.devices import CPU
from trainkit.base.world import World
from trainkit.data.sources.source import Batch, MicroBatch
from trainkit.engine.finite import FiniteCheck
from trainkit.parallel.batch_norm import SharedStatistics
from trainkit.parallel.lockstep import Lockstep
from trainkit.placement.router import Frame, router
from trainkit.tables.optimizer import RowOptimizer
from trainkit.tables.unseen import UnseenRows
from trainkit.tasks.task import BatchInfo, Result, Task, concatenate_fields, watched
from trainkit.tasks.terms import Tested

if TYPE_CHECKING:
    from trainkit.sharding.sharded import ShardedModules

T = TypeVar("T")


class WeighedBatch(NamedTuple):
    """This process's part of a batch, after all processes have compared theirs."""

    own: Batch
    parts: list[tuple[MicroBatch, float]]  # those that count, each with its share of the whole batch's loss
    rows: int  # of the whole batch
    stop: bool  # some process wants to stop
    has_empty_share: bool  # some process has no rows
    whole: Any  # the fields of the whole batch, if the task asks for them
    padding: Sequence[MicroBatch] = ()  # with `rows` of 0, so that this process has as many passes as any other


class Engine:
    def __init__(
        self,
        task: Task,
        tables: RowOptimizer,
        unseen: UnseenRows,
        devices: list[torch.device],
        precision: torch.dtype | None,
        world: World,
        lockstep: Lockstep,
        sharded: "ShardedModules | None" = None,
    ) -> None:
        self.model, self.task, self.tables, self.devices, self.world = task.model, task, tables, devices, world
        self._unseen, self._precision, self.finite = unseen, precision, FiniteCheck()
        self._is_plain = devices == [CPU] and precision is None and not tables.disguised and not sharded
        self.lockstep, self.sharded, lockstep.finish_lookups = lockstep, sharded, tables.end_forward
        self.shared_statistics: SharedStatistics | None = None  # of batch norms, among several processes
        self.splits_exactly = True  # or stops; `parallel.allow_coupled` lifts that
        self.tested: Tested | None = None  # if batches are split
        self.was_in_eval = {module for module in self.model.modules() if not module.training}

    def weigh(self, batch: Batch, stop: bool = False, task: Task | None = None) -> WeighedBatch:
        """Find each micro-batch's share of the loss, in one exchange between the processes."""
        task = task or self.task
        if self.world.size == 1 and len(batch) == 1:
            (only,) = batch
            parts = [(only, 1.0)] if task.weighting.of(only) else []
            return WeighedBatch(batch, parts, only.rows, stop, False, self._whole(batch, task))
        weights = [task.weighting.of(each) for each in batch]
        own_weight, own_rows = sum(weights), sum([each.rows for each in batch])
        totals, rows, stops, lengths = self.world.columns(own_weight, own_rows, stop, len(batch))
        total = sum(totals)
        parts = list(zip(batch, task.weighting.shares(weights, total), strict=True))
        whole, has_empty_share = self._whole(batch, task), 0 in lengths
        if self.lockstep.in_training and total:
            padding = self._padding(batch, lengths)
            return WeighedBatch(batch, parts, int(sum(rows)), any(stops), has_empty_share, whole, padding)
        parts = [each for each in parts if each[1]]
        return WeighedBatch(batch, parts, int(sum(rows)), any(stops), has_empty_share, whole)

    def _padding(self, batch: Batch, lengths: list[float]) -> Batch:
        """A process with fewer micro-batches than another repeats one, which it borrows if it has none."""
        example = batch[-1:]
        if 0 in lengths and any(lengths):
            lender = lengths.index(max(lengths))
            borrowed = self.world.gather(example if self.world.rank == lender else None)[lender]
            example = example or borrowed or []
        return [each._replace(rows=0) for each in example] * (int(max(lengths)) - len(batch))

    def _whole(self, batch: Batch, task: Task) -> Any:
        if not task.needs_whole:
            return None
        shares = self.world.gather([each.fields for each in batch])
        return concatenate_fields([fields for share in shares for fields in share])

    def forward(self, function: Callable[[Any], T], micro_batch: MicroBatch, training: bool = True) -> T:
        """Call a task, or its `predict`, under mixed precision and routing."""
        if self._is_plain:
            return function(micro_batch.fields)
        with contextlib.ExitStack() as stack:
            for kind in {device.type for device in self.devices} if self._precision else ():
                # Autocast's cache would keep a copy of every sharded weight that has been gathered.
                stack.enter_context(torch.autocast(kind, self._precision, cache_enabled=not self.sharded))
            stack.enter_context(self.tables.forward_pass(training))
            stack.enter_context(self.routed())
            if self.sharded:
                return self.sharded.forward(functools.partial(function, micro_batch.fields))
            return function(micro_batch.fields)

    @contextlib.contextmanager
    def evaluating(self, step: int) -> Iterator[None]:
        """Eval mode without gradients, for one pass over a split. `eval_batch` and `predict_batch` run inside."""
        self.settle()
        self.task.batch_info = BatchInfo(step)
        modes = [(module, module.training) for module in self.task.modules().values()]
        self.task.with_loss().eval()
        try:
            with torch.no_grad(), self._unseen.typical():
                yield
        finally:
            self.tables.forget_whole()
            self.model.train(modes[0][1])  # some models do more here than set the flags
            for module, training in modes:
                module.training = training

    def eval_batch(self, batch: Batch) -> Iterator[tuple[MicroBatch, Result, float]]:
        """Each micro-batch's result, and its weight. Every process must take them all."""
        for micro_batch in self._eval_micro_batches(batch, self.task):
            if self.task.weighting.is_watched:
                result = watched(self.model, micro_batch.rows, self.forward, self.task, micro_batch, False)
            else:
                result = self.forward(self.task, micro_batch, training=False)
            yield micro_batch, result, self.task.weighting.of(micro_batch)
            del result

    def predict_batch(self, batch: Batch) -> list[Any]:
        predict = self.task.predict
        return [self.forward(predict, each, training=False) for each in self._eval_micro_batches(batch, predict)]

    def _eval_micro_batches(self, batch: Batch, function: Callable[[Any], Any]) -> Iterator[MicroBatch]:
        """Yields the micro-batches, and then calls `function` on any padding itself."""
        before, whole, lockstep = self.task.batch_info, self._whole(batch, self.task), self.lockstep
        padding = self._padding(batch, *self.world.columns(len(batch))) if lockstep.in_scoring else []
        for micro_batch in (*batch, *padding):
            self.task.batch_info = BatchInfo(before.step, whole, before.number, micro_batch.rows)
            with lockstep.running(not micro_batch.rows) if lockstep.in_scoring else contextlib.nullcontext():
                if micro_batch.rows:
                    yield micro_batch
                else:
                    self.forward(function, micro_batch, training=False)
                if lockstep.is_running:
                    lockstep.meet("the end of the forward pass")
        self.task.batch_info = BatchInfo(before.step, number=before.number + 1)
        self.tables.end_forward()
        self.tables.zero_grad()  # of a step that takes derivatives

    def routed(self) -> contextlib.AbstractContextManager[None]:
        """Route the code inside, such as the loss or `task.step`, like a module above the whole model."""
        if self.devices == [CPU]:
            return contextlib.nullcontext()
        return router().running(Frame.across(CPU, tuple(self.devices)))

    @contextlib.contextmanager
    def callback_context(self) -> Iterator[None]:
        """Between batches, code inside may use the model as if it were on one device. Every process must enter."""
        with self.tables.for_callbacks(), self.tables.forward_pass(training=False), self.routed():
            yield
        self.leave_callbacks()
        self.tables.end_forward()
        self.tables.forget_whole()

    def leave_callbacks(self) -> None:
        """Stop the run if callbacks have called a sharded module in only some processes, which would wait for ever."""
        if self.sharded:
            self.lockstep.meet("the end of a callback")

    def settle(self) -> None:
        """Finish what the steps so far have left open, so that the weights can be read or saved."""
        self.finite.settle()
        self.tables.flush()
        self._unseen.settle()
