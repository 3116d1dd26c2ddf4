"""What automatic and manual optimization share: the hooks and schedulers around each batch."""

from typing import Any

from trainkit.data.sources.source import Batch
from trainkit.engine.engine import WeighedBatch
from trainkit.engine.state import TrainingState
from trainkit.engine.step import Outcome, Step
from trainkit.errors import TrainkitError
from trainkit.lightning.batches import shown_as_one
from trainkit.lightning.task import LightningTask


class LightningStep(Step):
    def __init__(self, task: LightningTask, state: TrainingState) -> None:
        super().__init__(state)
        self.task, self.trainer, self.hooks = task, task.trainer, task.callbacks["lightning"]
        self.trainer.optimizers = [each.optimizer for each in state.dense]
        for module in self.engine.was_in_eval:  # Lightning leaves each module in the mode that it was given in
            module.training = False

    def train(self, batch: WeighedBatch, number: int, measure: bool = False) -> Outcome:
        task, own = self.task, self._own_or_borrowed(batch)
        self.hooks.begin_batch(number)
        task.log.rows = rows = sum(each.rows for each in batch.own)
        shown = self._start_batch([each.fields for each in own])
        if self.trainer.optimizers != [each.optimizer for each in self.state.dense]:
            raise TrainkitError(
                "A hook has replaced trainer.optimizers, but a run keeps its optimizers. Change their param_groups, or "
                "return all of them from configure_optimizers and use manual optimization."
            )
        outcome = super().train(batch._replace(own=own) if task.is_manual else batch, number, measure)
        task.log.rows, task.transferred = rows, {}
        self.hooks.end_batch(task.returned, shown)
        return outcome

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
        if self.task.listeners.call("on_train_batch_start", batch, self.trainer.batch_index) == -1:
            raise TrainkitError("on_train_batch_start gave -1, but an epoch cannot end early. Use trainer.max_steps.")

    def _own_or_borrowed(self, batch: WeighedBatch) -> Batch:
        """Hooks may change weights, so a process without rows in this batch runs them too, with another's."""
        if not batch.has_empty_share:
            return batch.own
        shares = self.engine.world.gather(batch.own)
        return batch.own or next(filter(None, shares))

    def logged_values(self) -> dict[str, float]:
        return super().logged_values() | self.task.log.to_write(self.task.log.read_step("train"))
