"""Weighting the parts of a split batch by what their losses turn out to be means over.

Each mean needs its count over the whole batch. The processes exchange counts after their first forward pass, which
settles the totals if none has a second. Otherwise the totals are estimates, and the gradient is corrected at the end.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainkit.base.nested import tensors
from trainkit.base.world import World
from trainkit.errors import TrainkitError, listing
from trainkit.tasks.mixing import Mixing
from trainkit.tasks.terms import (
    SUMS,
    Key,
    Kind,
    Number,
    Reading,
    Site,
    Term,
    Terms,
    Tested,
    irregularity,
    keyed,
    read_later,
)

_ADVICE = (
    "Keep batches whole (parallel.mode=dp splits only what is safe), say what the loss is a mean over with "
    "task.weight (rows, sum, or a function that counts), or set parallel.allow_coupled=true to accept another result."
)


class Part(NamedTuple):
    rows: int
    readings: list[Reading]


class Shares:
    """For one batch. Every process calls `agree` and `settle` once, also one that has no rows."""

    def __init__(self, world: World, rows: int, step: int, is_strict: bool, tested: Tested | None) -> None:
        """Without `is_strict`, what cannot be split exactly is weighted by its rows."""
        self._world, self._rows, self._step, self._is_strict = world, rows, step, is_strict
        self._tested = tested
        self._own: list[tuple[int, Callable[[], list[Reading]]]] = []
        self._totals: dict[Key, Number] = {}  # as estimated
        self._first_mean: Key | None = None  # if the totals are estimates
        self._all: list[Part] | None = None  # if the first passes were all
        self._as_one: list[tuple[int, list[Key]]] = []  # the parts whose terms could not be weighted one by one

    def mixing(self, rows: int) -> Mixing | None:
        """What must follow the forward pass of a micro-batch."""
        return Mixing(rows, self._tested.cleared) if self._is_strict and self._tested and rows else None

    def add(self, terms: Terms, rows: int) -> int:
        """Note the loss of a micro-batch, and return how many there have been. Padding has no rows."""
        self._own.append((rows, read_later(self._usable(terms))))
        if self._world.size == 1:  # the counts stay on their cards, so that no pipeline has to wait
            for key, count in _counts(terms).items():
                before = self._totals.get(key, 0.0)
                self._totals[key] = before + (before == 0) * count * (self._rows / rows)
            if len(self._own) == 1:
                self._first_mean = next(iter(self._totals), None)
        return len(self._own)

    def agree(self) -> None:
        """After the first forward pass, if there are several processes."""
        parts = self._gathered()
        self._check(parts)
        rows = sum(each.rows for each in parts)
        self._totals = {key: count * (self._rows / rows) or self._rows for key, count in totals(parts).items()}
        if rows == self._rows:
            self._all = parts
        else:
            self._first_mean = next(iter(self._totals), None)

    def weighted(self, loss: Tensor, terms: Terms, rows: int) -> Tensor:
        """The part's loss, such that the parts' gradients add up to the whole batch's but for `settle`'s factor."""
        terms, counts = self._usable(terms), _counts(terms)
        trained = {key: each for key, each in keyed(terms).items() if _has_gradient(each)}
        weights = [self._weight(key, each.kind, counts, rows) for key, each in trained.items()]
        if any(each.is_sealed for each in trained.values()):
            self._as_one.append((len(self._own) - 1, list(trained)))
        elif len(trained) > 1 or any(each.counting_divisors or tensors(each.factors) for each in trained.values()):
            amounts = map(_times, map(_finite_amount, trained.values()), weights)
            return sum((each.to(loss.device).reshape(()) for each in amounts), loss.new_zeros((), dtype=torch.float32))
        return _times(loss, next(iter(weights), 0.0))

    def _weight(self, key: Key, kind: Kind, counts: dict[Key, Number], rows: int) -> Number:
        if not rows or kind in SUMS:
            return float(rows > 0)
        if kind != "mean":  # it needs weights that add up to 1, and the first mean's do once they are corrected
            if self._first_mean is None:
                return rows / self._rows
            key = self._first_mean
        total = self._totals.get(key, self._rows)
        return counts.get(key, 0.0) / (total + (total == 0))

    def settle(self) -> tuple[float, float]:
        """Returns this process's part of the batch's loss, and the factor that its summed gradient still needs."""
        parts = self._all or self._gathered()
        self._check(parts)
        found, self._totals = totals(parts), {key: float(each) for key, each in self._totals.items()}
        own = [Part(rows, read()) for rows, read in self._own]
        loss = sum(share_of_loss(each, found, self._rows) for each in own)
        factors = {key: float(self._totals.get(key, self._rows)) / total for key, total in found.items() if total}
        if self._is_strict:
            self._check_sealed(own)
            self._check_factors(parts, factors)
        # A mean over nothing is no loss, and makes no update. One whose count has a floor is 0, with zero gradients.
        readings = [each for part in parts for each in part.readings]
        counts_nothing = not factors and all(each.kind == "mean" for each in readings)
        is_undefined = counts_nothing and any(math.isnan(each.amount) for each in readings)
        return loss, 0.0 if is_undefined else next(iter(factors.values()), 1.0)

    def _usable(self, terms: Terms) -> Terms:
        """Without the test of splitting that `parallel.allow_coupled` turns off, a bare sum may as well be a mean."""
        if self._is_strict:
            return terms
        return tuple(each._replace(kind="unknown") if each.kind == "bare sum" else each for each in terms)

    def _gathered(self) -> list[Part]:
        own = [Part(rows, read()) for rows, read in self._own if rows]
        return [part for parts in self._world.gather(own) for part in parts]

    def _check(self, parts: Sequence[Part]) -> None:
        if not self._is_strict or len(parts) == 1 == self._rows:
            return
        for each in (each for part in parts for each in part.readings):
            if each.kind == "coupling":
                self._stop(coupling_words(each.key[0]))
            if each.kind not in ("mean", "constant", *SUMS):
                self._stop(f"it has a term that is no mean or sum over the batch: {each.key[0]}")
        if reason := irregularity([each.readings for each in parts], bool(self._tested and not self._tested.draws)):
            self._stop(reason)
        if self._tested and (new := set(active_sums(parts)) - self._tested.cleared):
            self._stop(f"its {min(new)} was 0 or absent in the test before training, and may be a sum or a mean")

    def _check_sealed(self, own: list[Part]) -> None:
        for index, sealed in self._as_one:
            rows, readings = own[index]
            counts: dict[Key, Number] = {each.key: each.over for each in readings if each.kind == "mean"}
            weights = [
                float(self._weight(each.key, each.kind, counts, rows)) for each in readings if each.key in sealed
            ]
            if not _are_equal(weights):
                sites = listing(site for site, _ in sealed)
                self._stop(
                    f"its terms ({sites}) need weights of their own, but a custom Function hides their gradients"
                )

    def _check_factors(self, parts: Sequence[Part], factors: dict[Key, float]) -> None:
        """One factor must correct all terms. Those whose weights were exact already need it to be 1."""
        others = [each for part in parts for each in part.readings if each.kind != "mean" and each.coefficient]
        exact = [each for each in others if each.kind in SUMS or (each.amount and self._first_mean not in factors)]
        if not _are_equal([*factors.values(), *[1.0] * bool(exact)]):
            sites = dict.fromkeys(str(site) or "a constant" for site, _ in (*factors, *(each.key for each in exact)))
            self._stop(
                f"its terms ({listing(sites)}) are over different counts, which micro-batches learn too late "
                "(processes alone can split such a loss)"
            )

    def _stop(self, reason: str) -> None:
        raise TrainkitError(f"The loss of step {self._step} cannot be split exactly, since {reason}. {_ADVICE}")


def coupling_words(origin: Site) -> str:
    return f"the result of {origin} spans several rows, and enters each of them"


def active_sums(parts: Sequence[Part]) -> list[str]:
    """The sites of the sums that count here. One may be a mean that was divided by its count in some other way."""
    return [str(each.key[0]) for part in parts for each in part.readings if each.kind == "bare sum" and each.amount]


def totals(parts: Sequence[Part]) -> dict[Key, float]:
    """What each mean is over in the whole batch."""
    found: dict[Key, float] = {}
    for each in (each for part in parts for each in part.readings if each.kind == "mean"):
        found[each.key] = found.get(each.key, 0) + each.over
    return found


def share_of_loss(part: Part, counts: dict[Key, float], rows: int) -> float:
    """What a part adds to the loss of a batch with these `totals` and so many rows."""
    loss = 0.0
    for each in part.readings if part.rows else ():
        if each.kind != "mean":
            loss += each.amount if each.kind in SUMS else each.amount * part.rows / rows
        elif each.over:
            loss += each.amount * each.over / counts[each.key]
    return loss


def _counts(terms: Terms) -> dict[Key, Number]:
    means = {key: each.over for key, each in keyed(terms).items() if each.kind == "mean"}
    return {key: count.double() if isinstance(count, Tensor) else count for key, count in means.items()}


def _finite_amount(term: Term) -> Number:
    """A mean over nothing is NaN, which would reach the gradient of a learnt factor."""
    if isinstance(value := term.value, Tensor) and term.factors:
        is_empty = term.over == 0
        if isinstance(is_empty, Tensor):
            term = term._replace(value=value.masked_fill(is_empty.to(value.device), 0))
        elif is_empty:
            term = term._replace(value=value.nan_to_num())
    return term.amount()


def _has_gradient(term: Term) -> bool:
    numbers = term.value, *term.factors, *term.divisors
    is_number = term.kind == "constant" and term.is_sealed
    return (term.is_sealed and not is_number) or any(
        isinstance(each, Tensor) and each.requires_grad for each in numbers
    )


def _times(amount: Number, weight: Number) -> Tensor:
    amount = torch.as_tensor(amount)
    amount = amount.to(torch.promote_types(amount.dtype, torch.float32))
    return amount * (weight.to(amount, non_blocking=not amount.is_cpu) if isinstance(weight, Tensor) else weight)


def _are_equal(numbers: Sequence[float]) -> bool:
    return all(math.isclose(each, numbers[0], rel_tol=1e-6) for each in numbers)
