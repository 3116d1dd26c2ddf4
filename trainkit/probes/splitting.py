"""Refusing to split the batches of a model whose rows affect each other, and warning of buffers that notice."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainkit.base.nested import tensors
from trainkit.base.snapshot import Snapshot
from trainkit.data.sources.source import Batch, Source
from trainkit.errors import TrainkitError, listing
from trainkit.internals import pytorch
from trainkit.probes.built import BuiltModel
from trainkit.probes.process import ProbeFailed
from trainkit.probes.steady import agree, steadily
from trainkit.tasks.task import BatchInfo
from trainkit.tasks.weighting import Weighting

log = logging.getLogger(__name__)
_PROBE_ROWS = 7


class _Finding(NamedTuple):
    coupling: str | None = None
    is_random: bool = False
    buffers: Sequence[str] = ()  # that the model reads, and that end up otherwise when the batch is split


class _ForwardResult(NamedTuple):
    outputs: list[list[Tensor]]  # of each micro-batch
    loss: Tensor

    def agrees_with(self, other: "_ForwardResult") -> bool:
        return agree(self.loss, other.loss) and all(map(agree, self.outputs[0], other.outputs[0]))


def check_splitting(built: BuiltModel, source: Source, processes: int) -> None:
    config = built.config
    micro_batches, batch_size = config.trainer.micro_batches, source.reading.batch_size
    if batch_size < processes:
        raise TrainkitError(
            f"data.batch_size={batch_size} is less than the {processes} processes. The batch size is global: they "
            f"share one batch. Raise it to at least {processes}."
        )
    if processes == 1 and micro_batches == 1:
        return
    if built.task.weighting.assumes_rows:
        log.info("task.weight=auto does not know this loss, and assumes that it is a mean over rows.")
    if built.trains and (norms := built.batch_norms()):
        warn_of_batch_norm(norms[0], "part of a batch", "the first process's running statistics are kept")
    has_state = built.trains and bool(_buffers(built))
    if config.command == "check" or batch_size == 1 or (config.parallel.allow_coupled and not has_state):
        return
    cause = (
        f"parallel.mode=ddp with {processes} processes" if processes > 1 else f"trainer.micro_batches={micro_batches}"
    )

    def read() -> list[Batch]:
        return [each for parts in (1, 2) for each in source.peek(min(_PROBE_ROWS, batch_size), parts)]

    try:
        tasks = *built.optimizer_tasks.values(), built.task
        findings = [dataclasses.replace(built, task=task).probe(_compare, read) for task in tasks]
    except ProbeFailed as failure:
        log.warning(f"The model was not checked for rows that affect each other: a test on the CPU failed ({failure}).")
        return
    worst = max(findings, key=lambda each: (bool(each.coupling), bool(each.buffers), each.is_random))
    _report(worst, cause, config.parallel.allow_coupled)


def _report(finding: _Finding, cause: str, allow_coupled: bool) -> None:
    if finding.coupling and not allow_coupled:
        raise TrainkitError(
            f"{cause} splits each batch, but this model couples its rows: on a test batch, {finding.coupling}. "
            "Keep batches whole (parallel.mode=dp wraps only what is safe), or set parallel.allow_coupled=true to "
            "accept another result."
        )
    if finding.is_random and not allow_coupled:
        log.warning(
            "The model gives random results even for evaluation, so it was not checked for rows that affect each other."
        )
    if finding.buffers:
        warn_of_buffers(finding.buffers, cause)


def warn_of_buffers(names: Sequence[str], cause: str) -> None:
    log.warning(
        f"{cause} splits each batch, and that changes the buffers {listing(names)}, which the model updates and reads. "
        "The result differs from the whole batch's. Keep batches whole, or name their modules in trainer.eval."
    )


def warn_of_batch_norm(path: str, part: str, kept: str) -> None:
    log.warning(
        f"{path} is a batch norm, so each {part} normalises by its own rows and {kept}. The result differs from "
        "the whole batch's; GroupNorm and LayerNorm have no such effect."
    )


def _buffers(built: BuiltModel) -> dict[str, Tensor]:
    """The buffers to compare, without those of batch norms, which have a warning of their own."""
    modules = built.inventory.modules.items()
    others = ((path, module) for path, module in modules if not isinstance(module, pytorch.BatchNorm))
    found = (each for path, module in others for each in module.named_buffers(path, recurse=False))
    return {name: buffer for name, buffer in found if buffer.layout == torch.strided}


class _Comparison:
    """Runs a batch whole and in parts, each time from the model's first state."""

    def __init__(self, built: BuiltModel, whole: Batch, split: Batch) -> None:
        self.built, self.whole, self.split = built, whole, split
        built.task.batch_info = BatchInfo(whole=whole[0].fields)

    def _start(self) -> contextlib.AbstractContextManager[None]:
        return Snapshot(self.built.model, _buffers(self.built).values()).rewound()

    def run(self, batch: Batch) -> _ForwardResult:
        weighting = Weighting() if self.built.config.command == "predict" else self.built.task.weighting
        weights = [weighting.of(each) for each in batch]
        outputs, loss = [], torch.zeros(())
        for micro_batch, share in zip(batch, weighting.shares(weights, sum(weights)), strict=True):
            with self._start():
                result = self.built.run(micro_batch.fields)
            outputs.append([each.detach() for each in tensors(result.output)])
            loss = loss + result.loss.detach() * share if share else loss
        return _ForwardResult(outputs, loss)

    def coupling(self) -> _Finding:
        whole = self.run(self.whole)
        if not whole.agrees_with(self.run(self.whole)):
            return _Finding(is_random=True)
        try:
            split = self.run(self.split)
        except (RuntimeError, ValueError, IndexError, TrainkitError):
            return _Finding("it fails on part of the rows")
        for full, *parts in zip(whole.outputs[0], *split.outputs, strict=False):
            with contextlib.suppress(RuntimeError):  # padded to other lengths, so only the loss can tell
                if (joined := torch.cat(parts)).shape[1:] == full.shape[1:] and not agree(full, joined):
                    return _Finding("its output changed when the rows were split")
        if not agree(whole.loss, split.loss):
            change = f"the loss went from {whole.loss:.6g} to {split.loss:.6g}"
            return _Finding(f"{change} (if it is no mean over rows, set task.weight)")
        return _Finding()

    def changed_buffers(self) -> list[str]:
        """The first part's buffers are the ones that DDP keeps, and that a second micro-batch starts from."""
        whole = self._buffers_after(self.whole)
        splits = [self.split[:1], self.split] if self.built.config.trainer.micro_batches > 1 else [self.split[:1]]
        others = [self._buffers_after(each) for each in splits]
        return [name for name in whole if not all(_alike(whole[name], each.get(name, whole[name])) for each in others)]

    def _buffers_after(self, batch: Batch) -> dict[str, Tensor]:
        with self._start():
            for micro_batch in batch:
                self.built.run(micro_batch.fields)
            return {name: buffer.detach().clone() for name, buffer in _buffers(self.built).items()}

    def reads(self, name: str) -> bool:
        """Whether garbage in this buffer changes the result."""
        before = self.run(self.whole)
        with self._start():
            if (buffer := _buffers(self.built).get(name)) is None:  # forward makes it
                return True
            buffer.data = buffer + (torch.nan if buffer.is_floating_point() else torch.ones_like(buffer) * (2**20 + 1))
            try:
                return not before.agrees_with(self.run(self.whole))
            except Exception:
                return True


def _alike(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape or not one.is_floating_point():
        return torch.equal(one, other)
    return torch.allclose(one, other, rtol=max(1e-6, torch.finfo(one.dtype).eps), atol=1e-9, equal_nan=True)


def _compare(built: BuiltModel, batches: list[Batch]) -> _Finding:
    if not batches:
        return _Finding()
    model, comparison = built.model, _Comparison(built, *batches)
    finding = steadily(model, comparison.coupling)
    changed = steadily(model, comparison.changed_buffers) if built.trains and not finding.coupling else []
    read = steadily(model, lambda: set(filter(comparison.reads, changed)))
    model.eval()
    read |= steadily(model, lambda: set(filter(comparison.reads, set(changed) - read)))
    if finding.is_random:  # something random other than dropout, which may be for training alone
        finding = steadily(model, comparison.coupling)
    return finding._replace(buffers=sorted(read))
