"""Lightning's loggers, which are given what Lightning's Trainer would give them."""

import contextlib
import importlib
from collections.abc import Iterator, Mapping
from typing import Any

from trainkit.callback import Callback, Run
from trainkit.internals.lightning import logs_hyperparameters
from trainkit.lightning.callbacks import without_trainer
from trainkit.lightning.trainer import TrainerProxy


@contextlib.contextmanager
def opened(trainer: TrainerProxy) -> Iterator[None]:
    """Tell `rank_zero_only` the rank for the block, and finalize the loggers after it."""
    rank_zero_only = importlib.import_module(f"{trainer.package}.utilities").rank_zero_only
    before, rank_zero_only.rank, status = rank_zero_only.rank, trainer.global_rank, "failed"
    try:
        yield
        status = "success"
    finally:
        for logger in trainer.loggers_in_use():
            logger.finalize(status)
        rank_zero_only.rank = before


def log_hyperparameters(trainer: TrainerProxy) -> None:
    holders = [each for each in (trainer.model, trainer.datamodule) if each is not None and logs_hyperparameters(each)]
    for logger in trainer.given_loggers if trainer.is_global_zero else ():
        if holders:
            logger.log_hyperparams({name: each for own in holders for name, each in own.hparams_initial.items()})
        with without_trainer(trainer.model):
            logger.log_graph(trainer.model)
        logger.save()


def log_values(trainer: TrainerProxy, values: Mapping[str, float]) -> None:
    named = {
        name.removeprefix("logged/") if name in ("logged/step", "logged/epoch") else name: each
        for name, each in values.items()
    }
    step = int(named.pop("step")) if "step" in named else None
    if step is None:
        named.setdefault("epoch", trainer.current_epoch)
    for logger in trainer.given_loggers if values and trainer.is_global_zero else ():
        logger.log_metrics(metrics=dict(named), step=trainer.logged_step if step is None else step)
        logger.save()


class LoggerCallback(Callback):
    """A Lightning logger beside a model that is no LightningModule. It is given what metrics.jsonl is."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger

    def on_log(self, run: Run, values: dict[str, float]) -> None:
        if run.rank == 0:
            self._logger.log_metrics(values | {"epoch": run.epoch}, run.step)
            self._logger.save()

    def on_end(self, run: Run) -> None:
        if run.rank == 0:
            self._logger.finalize("success")
