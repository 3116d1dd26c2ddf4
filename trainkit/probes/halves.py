"""A probe that runs a few rows whole and in two parts, and compares the results."""

import contextlib
import pickle
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainkit.base.nested import map_tensors, tensors
from trainkit.data.sources import generators
from trainkit.data.sources.source import Batch, MicroBatch
from trainkit.engine.shares import Part, active_sums, coupling_words, share_of_loss, totals
from trainkit.errors import TrainkitError
from trainkit.internals import pytorch
from trainkit.probes import state
from trainkit.probes.built import BuiltModel
from trainkit.probes.steady import NoNoise, agree, steadily
from trainkit.tasks.mixing import Mixing, Shapes, row_wise
from trainkit.tasks.task import BatchInfo, Result, watched
from trainkit.tasks.terms import Key, Site, irregularity, read_later
from trainkit.tasks.weighting import Weighting


class Finding(NamedTuple):
    coupling: str | None = None
    is_random: bool = False  # so that nothing could be compared
    draws: bool = False
    noticing: Sequence[str] = ()  # state that matters, and that ends up otherwise when the batch is split
    changing: Sequence[str] = ()  # all state that matters
    cleared: Collection[str] = ()


class _Pass(NamedTuple):
    """The forward passes of one batch."""

    outputs: list[list[Tensor]]  # of each micro-batch
    loss: Tensor
    shapes: dict[str, Shapes]  # that `Mixing` saw in the first micro-batch
    mixed_at: Site | None  # where its rows affected each other
    parts: Sequence[Part] = ()  # these two if the loss is watched
    means: Mapping[Key, Tensor] = {}  # without their factors, which may be 0 at first

    def agrees_with(self, other: "_Pass") -> bool:
        return agree(self.loss, other.loss) and all(map(agree, self.outputs[0], other.outputs[0]))

    def difference_from(self, whole: "_Pass") -> str | None:
        for full, *parts in zip(whole.outputs[0], *self.outputs, strict=False):
            with contextlib.suppress(RuntimeError):  # padded to other lengths, so only the loss can tell
                if (joined := torch.cat(parts)).shape[1:] == full.shape[1:] and not agree(full, joined):
                    return "its output changed when the rows were split"
        if reason := irregularity([each.readings for each in self.parts]):
            return f"{reason} (if the loss is a mean over rows, set task.weight=rows)"
        advice = "(if it is a mean over rows or a sum all the same, say so with task.weight)"
        if not agree(whole.loss, self.loss):
            return f"the loss went from {whole.loss:.6g} to {self.loss:.6g} {advice}"
        for key, before in whole.means.items():
            if not agree(before, after := self.means.get(key, before)):
                return f"the loss's {key[0]} went from {before:.6g} to {after:.6g} {advice}"
        return None


class _Comparison:
    """Each run starts from the model's first state, and from the same state of the random generators."""

    def __init__(self, built: BuiltModel, whole: Batch, split: Batch, changing: Collection[str]) -> None:
        self.built, self.whole, self.split = built, whole, split
        self._changing, self._rewinder = changing, state.Rewinder(built, changing)
        self._weighting = Weighting() if built.config.command == "predict" else built.task.weighting
        built.task.batch_info = BatchInfo(whole=whole[0].fields)
        self._generators = generators.global_generators() | generators.Generators(task=vars(built.task)).found
        self._first_states = generators.states_of(self._generators)
        self.cleared: set[str] = set()

    def _forward(self, micro_batch: MicroBatch, mixing: Mixing) -> Result:
        fields = map_tensors(Tensor.clone, micro_batch.fields)  # which the model may change in place
        with self._rewinder.rewound():
            if self.built.config.task.weight == "auto":  # or else the user has said how the rows combine
                return watched(self.built.model, micro_batch.rows, self.built.run, fields, mixing=mixing)
            return self.built.run(fields)

    def run(self, batch: Batch, draws_on: bool = False) -> _Pass:
        """With `draws_on`, a part draws the numbers after those of the part before, as the rows of a batch do."""
        results, mixings = list[Result](), [Mixing(each.rows, self.cleared) for each in batch]
        for micro_batch, mixing in zip(batch, mixings, strict=True):
            if not (results and draws_on):
                generators.restore(self._generators, self._first_states)
            results.append(self._forward(micro_batch, mixing))
        outputs = [[each.detach().cpu() for each in tensors(result.output)] for result in results]
        judged = tensors(results[0].output) if self.built.config.command == "predict" else [results[0].loss]
        seen = mixings[0].shapes, next(filter(None, map(mixings[0].origin_of, judged)), None)
        if not self._weighting.is_watched:
            weights = [self._weighting.of(each) for each in batch]
            pairs = zip(results, self._weighting.shares(weights, sum(weights)), strict=True)
            losses = [each.loss.detach().cpu() * share for each, share in pairs if share]
            return _Pass(outputs, sum(losses, torch.zeros(())), *seen)
        dtype, rows = results[0].loss.dtype, self.whole[0].rows
        terms = [(each.rows, result.terms.get("loss", ())) for each, result in zip(batch, results, strict=True)]
        parts = [Part(count, read_later(own)()) for count, own in terms]
        counts, means = totals(parts), dict[Key, Tensor]()
        for _, own in terms:
            for each in read_later(tuple(term._replace(factors=()) for term in own))():
                if each.kind == "mean" and each.over:
                    means[each.key] = means.get(each.key, torch.zeros(())) + each.amount * each.over / counts[each.key]
        loss = torch.tensor(sum(share_of_loss(each, counts, rows) for each in parts)).to(dtype)
        return _Pass(outputs, loss, *seen, parts, {key: each.to(dtype) for key, each in means.items()})

    def _used_generators(self) -> set[str]:
        now = generators.states_of(self._generators)
        return {name for name, first in self._first_states.items() if pickle.dumps(now[name]) != pickle.dumps(first)}

    def values(self) -> Finding:
        whole = self.run(self.whole)
        used = self._used_generators()
        draws_outside_torch = bool(used - {"torch"})
        if not whole.agrees_with(self.run(self.whole)):
            return Finding(is_random=True)
        try:
            split = self.run(self.split)
            if split.difference_from(whole) and draws_outside_torch:
                split = self.run(self.split, draws_on=True)
        except (RuntimeError, ValueError, IndexError, TrainkitError):
            return Finding("it fails on part of the rows")
        if difference := split.difference_from(whole):
            return Finding(difference, is_random=draws_outside_torch)
        self.cleared |= row_wise(whole.shapes, split.shapes) | set(active_sums(split.parts))
        return Finding(draws=bool(used))

    def mixing(self) -> str | None:
        """Where the rows affect each other although the values did not show it."""
        origin = self.run(self.whole).mixed_at
        return coupling_words(origin) if origin else None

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

    def clear_row_wise(self) -> None:
        self.cleared |= row_wise(self.run(self.whole).shapes, self.run(self.split).shapes)


def compare(built: BuiltModel, batches: list[Batch], changing: Collection[str]) -> Finding:
    if not batches:
        return Finding(draws=True)
    for norm in built.model.modules():
        if isinstance(norm, pytorch.BatchNorm) and norm.running_mean is None:  # or eval mode would not steady it
            norm.running_mean = torch.zeros(norm.num_features, device=getattr(norm.weight, "device", None))
            norm.running_var = torch.ones_like(norm.running_mean)
    whole, split = batches
    built.task.prepare_for_probe()
    model, comparison = built.model, _Comparison(built, whole, _same_rows(whole[0], split), changing)
    with state.nudged(built), NoNoise():
        finding = steadily(model, comparison.values)
        has_state = bool(changing) and not (finding.coupling or finding.is_random)
        differing = steadily(model, comparison.differing) if has_state else []
        mattering = steadily(model, comparison.mattering) if has_state else set()
        if finding.is_random:
            steadily(model, comparison.clear_row_wise)
        mixing = steadily(model, comparison.mixing)
        model.eval()
        built.task.prepare_for_probe()
        if has_state and set(differing) - mattering:
            mattering |= steadily(model, comparison.mattering)
        if finding.is_random:  # perhaps for training alone
            finding = steadily(model, comparison.values)._replace(draws=True)
    return finding._replace(
        coupling=finding.coupling or mixing,
        noticing=[name for name in differing if name in mattering],
        changing=sorted(mattering),
        cleared=comparison.cleared,
    )


def _same_rows(whole: MicroBatch, split: Batch) -> Batch:
    """The parts as they were read, unless a Dataset or transform has drawn other random numbers for them."""
    if not whole.has_rows_first():
        return split
    cut, start = [], 0
    for part in split:
        cut.append(part._replace(fields=map_tensors(lambda each: each.narrow(0, start, part.rows), whole.fields)))  # noqa: B023
        start += part.rows
    pairs = zip(tensors([each.fields for each in cut]), tensors([each.fields for each in split]), strict=False)
    is_redrawn = any(one.shape == other.shape and not state.are_alike(one, other) for one, other in pairs)
    return cut if is_redrawn else split
