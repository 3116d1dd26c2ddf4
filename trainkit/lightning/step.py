"""What automatic and manual optimization share: the hooks and schedulers around each batch."""

from trainkit.data.sources.source import Batch
from trainkit.engine.engine import WeighedBatch
from trainkit.engine.state import TrainingState
from trainkit.engine.step import Outcome, Step
from trainkit.errors import TrainkitError
from trainkit.lightning.task import LightningTask
from trainkit.tasks.task import concatenate_fields


class LightningStep(Step):
    def __init__(self, task: LightningTask, state: TrainingState) -> None:
        super().__init__(state)
        self.task, self.trainer, self.hooks = task, task.trainer, task.callbacks["lightning"]
        self.trainer.optimizers = [each.optimizer for each in state.dense]
        for module in self.engine.was_in_eval:  # Lightning leaves each module in the mode that it was given in
            module.training = False

    def train(self, batch: WeighedBatch, number: int, measure: bool = False) -> Outcome:
        task, trainer, own = self.task, self.trainer, self._own_or_borrowed(batch)
        has_hooks = {"on_train_batch_start", "on_train_batch_end"} & task.overridden
        fields = concatenate_fields([each.fields for each in own]) if has_hooks else None
        rows = sum(each.rows for each in batch.own)
        trainer.is_last_batch = trainer.batch_index + 1 == trainer.num_training_batches
        task.log.batch, task.log.rows = number, rows
        if self.hooks.call("on_train_batch_start", fields, trainer.batch_index) == -1:
            raise TrainkitError("on_train_batch_start gave -1, but an epoch cannot end early. Use trainer.max_steps.")
        outcome = super().train(batch._replace(own=own) if task.is_manual else batch, number, measure)
        self.hooks.step_schedulers("step", plateaus=False)
        if trainer.is_last_batch:
            self.hooks.step_schedulers("epoch", plateaus=False)
        task.log.rows = rows
        self.hooks.call("on_train_batch_end", task.returned, fields, trainer.batch_index)
        self.hooks.step_schedulers("step", plateaus=True)
        trainer.batch_index += 1
        task.log.rows = None
        return outcome

    def _own_or_borrowed(self, batch: WeighedBatch) -> Batch:
        """Hooks may change weights, so a process without rows in this batch runs them too, with another's."""
        if not batch.has_empty_share:
            return batch.own
        shares = self.engine.world.gather(batch.own)
        return batch.own or next(filter(None, shares))

    def logged_values(self) -> dict[str, float]:
        return super().logged_values() | self.task.log.to_write(self.task.log.read_step("train"))
