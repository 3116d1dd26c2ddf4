"""Refusing to split the batches of a model whose rows affect each other."""

import contextlib
import logging

import torch

from trainkit.base.nested import tensors
from trainkit.config.schema import Config
from trainkit.data.source import Batch, Source
from trainkit.errors import TrainkitError
from trainkit.parallel.eligible import warn_of_batch_norm
from trainkit.parallel.trial import agree, batch_norms, steady
from trainkit.trainer.task import Task

log = logging.getLogger(__name__)
_PROBE_ROWS = 7


def check_splitting(config: Config, task: Task, source: Source, processes: int) -> None:
    micro_batches, batch_size = config.trainer.micro_batches, config.data.batch_size
    if batch_size < processes:
        raise TrainkitError(
            f"data.batch_size={batch_size} is less than the {processes} processes. The batch size is global: they "
            f"share one batch. Raise it to at least {processes}."
        )
    if processes == 1 and micro_batches == 1:
        return
    cause = (
        f"parallel.mode=ddp with {processes} processes" if processes > 1 else f"trainer.micro_batches={micro_batches}"
    )
    if task.assumes_rows:
        log.info("task.weight=auto does not know this loss, and assumes that it is a mean over rows.")
    if config.command in ("train", "check") and (norms := batch_norms(task.model)):
        warn_of_batch_norm(next(iter(norms)), "part of a batch", "the first process's running statistics are kept")
    if config.parallel.allow_coupled or config.command == "check" or batch_size == 1:
        return
    whole, split = (source.peek(min(_PROBE_ROWS, batch_size), parts) for parts in (1, 2))
    if whole and (difference := _difference(task, whole[0], split[0], config.command == "predict")):
        raise TrainkitError(
            f"{cause} splits each batch, but this model couples its rows: on a trial batch, {difference}. "
            "Keep batches whole (parallel.mode=dp wraps only what is safe), or set parallel.allow_coupled=true to "
            "accept another result."
        )


def _difference(task: Task, whole: Batch, split: Batch, predicting: bool) -> str | None:
    def run(batch: Batch) -> tuple[list[list[torch.Tensor]], torch.Tensor]:
        if predicting:
            return [tensors(task.predict(piece.fields)) for piece in batch], torch.zeros(())
        results, weights = [task(piece.fields) for piece in batch], [task.weight(piece) for piece in batch]
        shares = zip(results, task.shares(weights, sum(weights)), strict=True)
        loss = sum((each.loss * share for each, share in shares if share), torch.zeros(()))
        return [tensors(each.output) for each in results], loss

    for training in (True, False):  # the second only if something random is left in training mode
        with steady(task.model, training):
            (outputs, loss), (outputs_again, loss_again) = run(whole), run(whole)
            if not agree(loss, loss_again) or not all(map(agree, outputs[0], outputs_again[0])):
                continue
            try:
                parts, split_loss = run(split)
            except (RuntimeError, ValueError, IndexError, TrainkitError):
                return "it fails on part of the rows"
        for full, *pieces in zip(outputs[0], *parts, strict=False):
            with contextlib.suppress(RuntimeError):  # padded to other lengths, so only the loss can tell
                if (joined := torch.cat(pieces)).shape[1:] == full.shape[1:] and not agree(full, joined):
                    return "its output changed when the rows were split"
        if not agree(loss, split_loss):
            return f"the loss went from {loss:.6g} to {split_loss:.6g} (if it is no mean over rows, set task.weight)"
        return None
    log.warning(
        "The model gives random results even for evaluation, so it was not checked for rows that affect each other."
    )
    return None
