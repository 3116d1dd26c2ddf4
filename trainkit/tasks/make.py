"""Choosing the kind of task."""

import logging

from torch import nn

from trainkit.config.schema import Config, TaskConfig
from trainkit.config.targets import Targets
from trainkit.errors import TrainkitError
from trainkit.tasks import weighting
from trainkit.tasks.own_loss import OwnLoss
from trainkit.tasks.supervised import Supervised
from trainkit.tasks.task import Task

log = logging.getLogger(__name__)


def make_task(config: TaskConfig, targets: Targets, model: nn.Module) -> Task:
    given = weighting.configured(config, targets)
    if config.sample_weight is not None and config.weight not in ("auto", "sum"):
        raise TrainkitError("task.sample_weight says what the loss is a mean over. Remove task.weight.")
    if config.step:
        if config.loss:
            log.warning("task.step computes the loss, so task.loss is not used. Set task.loss=null to say so.")
        return OwnLoss(config, model, targets.function(config.step, "task.step"), given)
    if config.loss:
        return Supervised(config, model, targets.function(config.loss, "task.loss"), given)
    return OwnLoss(config, model, None, given)


def make_optimizer_tasks(config: Config, targets: Targets, model: nn.Module) -> dict[str, Task]:
    """A task for each optimizer with a step of its own."""
    given = weighting.configured(config.task, targets)
    keys = {name: (each.step, f"optimizers.{name}.step") for name, each in config.optimizers.items() if each.step}
    return {
        name: OwnLoss(TaskConfig(), model, targets.function(step, key), given, key)
        for name, (step, key) in keys.items()
    }
