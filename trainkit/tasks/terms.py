"""A loss as a sum of terms, each of which says how it combines over the parts of a batch."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from trainkit.base.transfers import PendingScalar

Number = Tensor | float
# "sum" is a loss of torch's with reduction="sum". A "bare sum" is any other, whose items may be divided already.
# A "constant" depends on the weights alone. A "function" takes single numbers, as a root of a mean does.
# A "coupling" adds nothing, and only says where the rows affected each other.
Kind = Literal["mean", "sum", "bare sum", "max", "min", "constant", "function", "coupling", "unknown"]
SUMS = "sum", "bare sum"


class Site(NamedTuple):
    """Where in the user's code a term was made. It is the same in every process."""

    operator: str = ""
    line: str = ""
    callers: int = 0  # a checksum of the lines that led there

    def __str__(self) -> str:
        return f"{self.operator} at {self.line}" if self.line else self.operator


Key = tuple[Site, int]  # the number tells apart the terms of one site, as in a loop


class Term(NamedTuple):
    kind: Kind
    value: Number
    site: Site = Site()
    over: Number = 1  # the count of a mean
    factors: tuple[Number, ...] = ()
    divisors: tuple[Number, ...] = ()
    counting_divisors: tuple[Number, ...] = ()  # those that made it a mean. They are 0 where there is nothing to count.
    inner: "tuple[Terms, ...]" = ()  # the single numbers that a function takes
    arguments: tuple[tuple[Any, ...], dict[str, Any]] = (), {}  # its others
    is_sealed: bool = False  # a custom Function or a hook comes after it, so only the loss gives its true gradient

    def amount(self) -> Number:
        """What it adds to the loss."""
        amount = self.value
        for factor in self.factors:
            amount = amount * _beside(amount, factor)
        for divisor in (*self.divisors, *(each + (each == 0) for each in self.counting_divisors)):
            amount = amount / _beside(amount, divisor)
        return amount


Terms = tuple[Term, ...]


def _beside(first: Number, other: Number) -> Number:
    return (
        other.to(first.device)
        if isinstance(first, Tensor) and isinstance(other, Tensor) and not first.is_cpu
        else other
    )


def count_of(terms: Terms, otherwise: Number) -> Number:
    """What a number is a mean over, if it has just one mean."""
    counts = [each.over for each in terms if each.kind == "mean"]
    return counts[0] if len(counts) == 1 else otherwise


def keyed(terms: Sequence[Term]) -> dict[Key, Term]:
    seen: Counter[Site] = Counter()
    found = {}
    for term in terms:
        found[term.site, seen[term.site]] = term
        seen[term.site] += 1
    return found


class Reading(NamedTuple):
    """A term in plain numbers."""

    key: Key
    kind: Kind
    amount: float
    over: float
    coefficient: float
    inner: "list[list[Reading]]"
    arguments: tuple[tuple[Any, ...], dict[str, Any]]


class Tested(NamedTuple):
    """What a probe has shown of a loss, by running a few rows whole and in parts."""

    cleared: frozenset[str] = frozenset()  # the sites of sums that are no means, and of operators that keep rows apart
    draws: bool = True  # random numbers, so that a factor may differ between the parts, as under mixup
    changing: Sequence[str] = ()  # the state that the forward pass changes, in a way that the split does not affect


def read_later(terms: Terms) -> Callable[[], list[Reading]]:
    """Start the terms on their way to the host, and return the function that waits for them."""
    with torch.no_grad():
        pending = [
            (
                key,
                term.kind,
                _later(term.amount()),
                _later(term.over),
                _later(term._replace(value=1.0, counting_divisors=()).amount()),
                list(map(read_later, term.inner)),
                term.arguments,
            )
            for key, term in keyed(terms).items()
        ]
    return lambda: [
        Reading(key, kind, amount(), count(), coefficient(), [each() for each in inner], arguments)
        for key, kind, amount, count, coefficient, inner, arguments in pending
    ]


def _later(number: Number) -> Callable[[], float]:
    return PendingScalar(number.reshape(())).read if isinstance(number, Tensor) else lambda: number


def irregularity(parts: Sequence[Sequence[Reading]], has_fixed_factors: bool = False) -> str | None:
    """Why the means of these parts of a batch cannot be matched with each other, if they cannot.

    A part may lack a term, as after `if mask.any()`. That is then a mean over nothing there.
    """
    means = [{each.key: each.coefficient for each in part if each.kind == "mean"} for part in parts]
    fullest = max(means, key=len, default={})
    repeats = Counter(site for site, _ in fullest)
    for own in (each for each in means if has_fixed_factors or each.keys() != fullest.keys()):
        for site, count in Counter(site for site, _ in own).items():
            if site not in repeats:
                return f"{site} is in the loss of only some parts, in place of another term"
            if count != repeats[site]:
                return f"{site} is in the loss {count} times for one part and {repeats[site]} times for another"
        for key in (key for key in own if not math.isclose(own[key], fullest[key], rel_tol=1e-6)):
            return f"{key[0]} has another factor in some parts than in others"
    return None
