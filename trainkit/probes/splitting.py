"""Refusing to split the batches of a model whose rows affect each other, or whose state would notice."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainkit.base.nested import leaves, map_tensors, tensors
from trainkit.data.sources.source import Batch, MicroBatch, Source
from trainkit.engine.shares import Part, active_sums, share_of_loss, totals
from trainkit.errors import TrainkitError, listing
from trainkit.internals import pytorch
from trainkit.probes import state
from trainkit.probes.built import BuiltModel
from trainkit.probes.process import ProbeFailed
from trainkit.probes.steady import NoNoise, agree, steadily
from trainkit.tasks.task import BatchInfo, Result, watched
from trainkit.tasks.terms import irregularity, read_later
from trainkit.tasks.weighting import Weighting

log = logging.getLogger(__name__)
_PROBE_ROWS = 7  # in parts of 4 and 3, so that a count and a constant can be told apart


class _Finding(NamedTuple):
    coupling: str | None = None
    is_random: bool = False
    noticing: Sequence[str] = ()  # state that matters, and that ends up otherwise when the batch is split
    changing: Sequence[str] = ()  # all state that matters
    sums: Sequence[str] = ()


class Checked(NamedTuple):
    changing: Sequence[str] = ()  # the state that the forward pass changes, in a way that every process can repeat
    sums: Collection[str] | None = None  # the sites of the loss's sums that were shown to be no means, if it was tested


class _ForwardResult(NamedTuple):
    outputs: list[list[Tensor]]  # of each micro-batch
    loss: Tensor
    irregularity: str | None = None
    sums: Sequence[str] = ()

    def agrees_with(self, other: "_ForwardResult") -> bool:
        return agree(self.loss, other.loss) and all(map(agree, self.outputs[0], other.outputs[0]))


def check_splitting(built: BuiltModel, source: Source, processes: int) -> Checked:
    config = built.config
    micro_batches, batch_size = config.trainer.micro_batches, source.reading.batch_size
    if batch_size < processes:
        raise TrainkitError(
            f"data.batch_size={batch_size} is less than the {processes} processes. The batch size is global: they "
            f"share one batch. Raise it to at least {processes}."
        )
    if processes == micro_batches == 1 or batch_size == 1 or config.parallel.allow_coupled:
        return Checked()
    if built.trains and micro_batches > 1 and (norms := built.batch_norms()):
        log.info(f"As in any loop that accumulates, {norms[0]} and other batch norms see one micro-batch at a time.")
    if config.command == "check":
        return Checked()

    def read() -> list[Batch]:
        return [each for parts in (1, 2) for each in source.peek(min(_PROBE_ROWS, batch_size), parts)]

    try:
        tasks = *built.optimizer_tasks.values(), built.task
        findings = [_probe(dataclasses.replace(built, task=task), read) for task in tasks]
    except ProbeFailed as failure:
        log.warning(f"The model was not checked for rows that affect each other: a test on the CPU failed ({failure}).")
        return Checked()
    by_processes = f"parallel.mode=ddp with {processes} processes"
    for finding in findings:
        _report(finding, by_processes if micro_batches == 1 else f"trainer.micro_batches={micro_batches}")
    sums = None if any(each.is_random for each in findings) else {site for each in findings for site in each.sums}
    return Checked([name for each in findings for name in each.changing], sums)


def _probe(built: BuiltModel, read: Callable[[], list[Batch]]) -> _Finding:
    changing = built.probe(_changing, read) if built.trains else []
    return built.probe(functools.partial(_compare, changing=changing), read)


def _changing(built: BuiltModel, batches: list[Batch]) -> list[str]:
    built.task.batch_info = BatchInfo(whole=batches[0][0].fields if batches else None)
    return state.changed_by_forward(built, batches)


def _report(finding: _Finding, cause: str) -> None:
    if finding.coupling:
        raise TrainkitError(
            f"{cause} splits each batch, but this model couples its rows: on a test batch, {finding.coupling}. "
            "Keep batches whole (parallel.mode=dp wraps only what is safe), or set parallel.allow_coupled=true to "
            "accept another result."
        )
    if finding.noticing:
        raise TrainkitError(
            f"{cause} splits each batch, but the model's forward pass changes {listing(finding.noticing)}, which would "
            "not end up as after the whole batch. Make that change once in a step, in a callback's on_step, keep "
            "batches whole, or set parallel.allow_coupled=true to accept another result."
        )
    if finding.is_random:
        log.warning(
            "The model gives random results that do not come from torch, so it was not checked for rows that affect "
            "each other."
        )


class _Comparison:
    """Runs a batch whole and in parts, each time from the model's first state."""

    def __init__(self, built: BuiltModel, whole: Batch, split: Batch, changing: Collection[str]) -> None:
        self.built, self.whole, self.split = built, whole, split
        self._changing, self._rewinder = changing, state.Rewinder(built, changing)
        self._weighting = Weighting() if built.config.command == "predict" else built.task.weighting
        built.task.batch_info = BatchInfo(whole=whole[0].fields)

    def _forward(self, micro_batch: MicroBatch) -> Result:
        fields = map_tensors(Tensor.clone, micro_batch.fields)  # which the model may change in place
        with self._rewinder.rewound():
            if self._weighting.is_watched:
                return watched(self.built.model, micro_batch.rows, self.built.run, fields)
            return self.built.run(fields)

    def run(self, batch: Batch) -> _ForwardResult:
        results = list(map(self._forward, batch))
        outputs = [[each.detach() for each in tensors(result.output)] for result in results]
        if self._weighting.is_watched:
            readings = [read_later(each.terms.get("loss", ()))() for each in results]
            parts = [Part(micro_batch.rows, own) for micro_batch, own in zip(batch, readings, strict=True)]
            loss = sum(share_of_loss(each, totals(parts), self.whole[0].rows) for each in parts)
            total = torch.tensor(loss).to(results[0].loss.dtype)
            return _ForwardResult(outputs, total, irregularity(readings), active_sums(parts))
        weights = [self._weighting.of(each) for each in batch]
        pairs = zip(results, self._weighting.shares(weights, sum(weights)), strict=True)
        return _ForwardResult(
            outputs, sum((each.loss.detach() * share for each, share in pairs if share), torch.zeros(()))
        )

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
        if split.irregularity:
            return _Finding(f"{split.irregularity} (if the loss is a mean over rows, set task.weight=rows)")
        if not agree(whole.loss, split.loss):
            change = f"the loss went from {whole.loss:.6g} to {split.loss:.6g}"
            return _Finding(f"{change} (if it is a mean over rows or a sum all the same, say so with task.weight)")
        return _Finding(sums=split.sums)

    def differing(self) -> list[str]:
        """Each process starts from the first state, and each micro-batch from the one before."""
        whole = self._rewinder.after(self.whole)
        splits = [self.split] if self.built.config.trainer.micro_batches > 1 else []
        if self.built.config.parallel.mode == "ddp":
            splits += [[each] for each in self.split]
        others = list(map(self._rewinder.after, splits))
        return [
            name
            for name in whole
            if not all(state.are_alike(whole[name], each.get(name, whole[name])) for each in others)
        ]

    def mattering(self) -> set[str]:
        before = self.run(self.whole)

        def is_unchanged() -> bool:
            return before.agrees_with(self.run(self.whole))

        return {name for name in self._changing if self._rewinder.matters(name, self.whole, is_unchanged)}


def _compare(built: BuiltModel, batches: list[Batch], changing: Collection[str]) -> _Finding:
    if not batches:
        return _Finding()
    state.nudge(built)
    for norm in built.model.modules():
        if isinstance(norm, pytorch.BatchNorm) and norm.running_mean is None:  # or eval mode would not steady it
            norm.running_mean, norm.running_var = torch.zeros(norm.num_features), torch.ones(norm.num_features)
    whole, split = batches
    model, comparison = built.model, _Comparison(built, whole, _same_rows(whole[0], split), changing)
    with NoNoise():
        finding = steadily(model, comparison.coupling)
        has_state = bool(changing) and not (finding.coupling or finding.is_random)
        differing = steadily(model, comparison.differing) if has_state else []
        mattering = steadily(model, comparison.mattering) if has_state else set()
        model.eval()
        if has_state and set(differing) - mattering:
            mattering |= steadily(model, comparison.mattering)
        if finding.is_random:  # perhaps for training alone
            finding = steadily(model, comparison.coupling)
    return finding._replace(noticing=[name for name in differing if name in mattering], changing=sorted(mattering))


def _same_rows(whole: MicroBatch, split: Batch) -> Batch:
    """The parts as they were read, unless a Dataset or transform has drawn other random numbers for them."""
    if not all(isinstance(each, Tensor) and each.shape[:1] == (whole.rows,) for each in leaves(whole.fields)):
        return split
    cut, start = [], 0
    for part in split:
        cut.append(part._replace(fields=map_tensors(lambda each: each.narrow(0, start, part.rows), whole.fields)))  # noqa: B023
        start += part.rows
    pairs = zip(tensors([each.fields for each in cut]), tensors([each.fields for each in split]), strict=False)
    is_redrawn = any(one.shape == other.shape and not state.are_alike(one, other) for one, other in pairs)
    return cut if is_redrawn else split
