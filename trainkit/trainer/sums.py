"""Telling a score's sums from its means, where the operators do not: `(errors / len(errors)).sum()` is a mean."""

import contextlib
import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from trainkit.base import randomness
from trainkit.base.nested import map_tensors
from trainkit.base.snapshot import Snapshot
from trainkit.data.sources.source import Batch, MicroBatch
from trainkit.engine.engine import Engine
from trainkit.tasks.terms import Reading, Site, Term, Terms, read_later


class Sums:
    """A micro-batch is scored once more with each row twice. That doubles a sum, and leaves a mean as it was."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._is_on = engine.task.weighting.is_watched and not engine.task.callbacks and not engine.task.needs_whole
        self._forms: dict[Site, str | None] = {}

    def learn(self, scored: list[tuple[MicroBatch, Mapping[str, Terms]]]) -> None:
        """Test the sums that are new in this batch. Every process calls this."""
        if not self._is_on:
            return
        doubtful = [(each, new) for each, values in scored if (new := self._untested(values))][:1]
        if not self._engine.world.sum(len(doubtful))[0]:
            return
        after = self._scored_twice([each for each, _ in doubtful if each.has_rows_first()])
        forms = {site: _form(once, after.get(site)) for _, new in doubtful for site, once in new.items()}
        for each in self._engine.world.gather(forms):
            self._forms |= each

    def _scored_twice(self, batch: Batch) -> dict[Site, Reading]:
        engine, found = self._engine, {}
        twice = [MicroBatch(map_tensors(_doubled, each.fields), 2 * each.rows) for each in batch]
        # A model may take only one size of batch. Among several processes, a probe has shown that it does not.
        with (
            contextlib.suppress(*[Exception] * (engine.world.size == 1)),
            randomness.preserved(engine.devices),
            Snapshot(engine.model, engine.model.buffers()).rewound(),
        ):
            for _, result, _ in engine.eval_batch(twice):
                found = self._untested(result.terms)
        return found

    def _untested(self, values: Mapping[str, Terms]) -> dict[Site, Reading]:
        terms = tuple(each for own in values.values() for each in _bare_sums(own) if each.site not in self._forms)
        return {each.key[0]: each for each in read_later(terms)() if each.amount}

    def resolved(self, terms: Terms) -> Terms:
        return tuple(
            _as(each, self._forms.get(each.site))
            if each.kind == "bare sum"
            else each._replace(inner=tuple(map(self.resolved, each.inner)))
            for each in terms
        )


def _doubled(rows: Tensor) -> Tensor:
    return torch.cat([rows, rows])


def _bare_sums(terms: Terms) -> Iterator[Term]:
    for term in terms:
        if term.kind == "bare sum":
            yield term
        for inner in term.inner:
            yield from _bare_sums(inner)


def _form(once: Reading, twice: Reading | None) -> str | None:
    if twice and math.isclose(twice.amount, 2 * once.amount, rel_tol=0.2):  # with room for noise
        return "sum"
    return "mean" if twice and math.isclose(2 * twice.coefficient, once.coefficient, rel_tol=0.2) else None


def _as(term: Term, form: str | None) -> Term:
    """A mean here is a sum times one over its count. What is neither stays weighted by its rows."""
    if form == "mean":
        factor = torch.as_tensor(term._replace(value=1.0).amount())
        return term._replace(kind="mean", over=(factor != 0) / (abs(factor) + (factor == 0)))
    return term._replace(kind="sum") if form else term
