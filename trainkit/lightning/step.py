"""What automatic and manual optimization share: the hooks and schedulers around each batch."""

import contextlib
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from trainkit.base.nested import map_tensors
from trainkit.data.sources.source import Batch, MicroBatch
from trainkit.engine.engine import WeighedBatch
from trainkit.engine.state import TrainingState
from trainkit.engine.step import Outcome, Step
from trainkit.errors import TrainkitError
from trainkit.lightning import callbacks, outputs
from trainkit.lightning.batches import shown_as_one
from trainkit.lightning.marks import Marks
from trainkit.lightning.state import metrics_rewound
from trainkit.lightning.task import LightningTask


class LightningStep(Step):
    def __init__(self, task: LightningTask, state: TrainingState) -> None:
        super().__init__(state)
        self.task, self.trainer, self.hooks = task, task.trainer, task.callbacks["lightning"]
        self.trainer.optimizers = [each.optimizer for each in state.dense]
        for module in self.engine.was_in_eval:  # Lightning leaves each module in the mode that it was given in
            module.training = False
        self._is_split = False  # the running batch
        self.whole_outputs: dict[Any, float] = {}
        if self.engine.splits_exactly:
            plateaus = (each.monitor for each in self.trainer.lr_scheduler_configs if each.reduce_on_plateau)
            watched = (each.monitor for each in callbacks.with_monitor(self.trainer.callbacks))
            task.log.must_be_exact = set(filter(None, (task.config.trainer.monitor, *plateaus, *watched)))
        self._checks_attributes = self.engine.splits_exactly

    def train(self, batch: WeighedBatch, number: int, measure: bool = False) -> Outcome:
        with self.hooks.state.tallies.watching():
            return self._train(batch, number, measure)

    def _train(self, batch: WeighedBatch, number: int, measure: bool) -> Outcome:
        task, own = self.task, self._own_or_borrowed(batch)
        self.hooks.begin_batch(number)
        task.log.rows = rows = sum(each.rows for each in batch.own)
        self._is_split = self.engine.world.size > 1 or len(batch.parts) > 1
        shown = self._start_batch([each.fields for each in own])
        if self.trainer.optimizers != [each.optimizer for each in self.state.dense]:
            raise TrainkitError(
                "A hook has replaced trainer.optimizers, but a run keeps its optimizers. Change their param_groups, or "
                "return all of them from configure_optimizers and use manual optimization."
            )
        marks = Marks({"": task.model}) if self._is_split and self._checks_attributes else None
        outcome = super().train(batch._replace(own=own) if task.is_manual else batch, number, measure)
        task.log.rows, task.transferred = rows, {}
        if marks:
            self._note_what_parts_keep(marks)
        with contextlib.nullcontext() if batch.own else metrics_rewound(self.trainer):
            self.hooks.end_batch(self._outputs(batch), shown)
        return outcome

    def _note_what_parts_keep(self, marks: Marks) -> None:
        model, self._checks_attributes = self.task.model, False
        read = getattr(getattr(model.on_train_epoch_end, "__code__", None), "co_names", ())
        changed = self.engine.world.gather([name for _, name in marks.changed() if name in vars(model)])[0]
        self.task.log.kept_by_parts = sorted(set(changed).intersection(read))

    def part(self, micro_batch: MicroBatch, rows: int) -> contextlib.AbstractContextManager[None]:
        """Around each run of training_step. `settle` follows the last."""
        if not self._is_split:
            return contextlib.nullcontext()
        return self.task.log.split.part(self.task.log.batch, rows, self.task.weighting.of(micro_batch))

    def settle(self) -> None:
        if self._is_split:
            with self.engine.routed():
                self.whole_outputs = self.task.log.settle()

    def _outputs(self, batch: WeighedBatch) -> Any:
        """What training_step would have returned for the batch that the hooks see."""
        returned = self.task.returned[: len(batch.parts) or None]
        if batch.has_empty_share and self.task.listeners.have("on_train_batch_end"):
            lent: list[list[Any]] = self.engine.world.gather(map_tensors(Tensor.cpu, returned) if batch.own else [])
            returned = returned or next(filter(None, lent), [])
        if not self._is_split:
            return next(iter(returned), None)
        return outputs.joined(returned, self.whole_outputs)

    def _start_batch(self, parts: list[Any]) -> Any:
        """Transfer the micro-batches, and return the one batch that the batch hooks see."""
        task = self.task
        if not task.listeners.have("on_train_batch_start", "on_train_batch_end"):
            return None
        with self.engine.callback_context():
            shown, transferred = shown_as_one(list(map(task.transfer, parts)), self._call_start_hook)
        task.transferred = dict(zip(map(id, parts), transferred, strict=True))
        return shown

    def _call_start_hook(self, batch: Any) -> None:
        is_share = self.engine.world.size > 1 and self.engine.splits_exactly
        marks = Marks({"": SimpleNamespace(batch=batch)}) if is_share else None
        if self.task.listeners.call("on_train_batch_start", batch, self.trainer.batch_index) == -1:
            raise TrainkitError("on_train_batch_start gave -1, but an epoch cannot end early. Use trainer.max_steps.")
        if marks and marks.changed():
            raise TrainkitError(
                "on_train_batch_start changes the batch, of which each process has only a share, so a change that "
                "mixes rows would give another result. Make it in on_after_batch_transfer, where that is tested, or "
                "in the loader's collate_fn."
            )

    def _own_or_borrowed(self, batch: WeighedBatch) -> Batch:
        """Hooks may change weights, so a process without rows in this batch runs them too, with another's."""
        if not batch.has_empty_share:
            return batch.own
        shares = self.engine.world.gather(batch.own)
        return batch.own or next(filter(None, shares))

    def logged_values(self, keep: bool) -> dict[str, float]:
        return super().logged_values(keep) | self.task.log.to_write(self.task.log.read_step("train", keep))
