"""What a `LossWatch` knows of a tensor of several numbers that a loss may be made of."""

from typing import NamedTuple

from torch import Tensor

from trainkit.tasks.terms import Site, Term, Terms


class Stack(NamedTuple):
    """Single numbers side by side."""

    items: list[Terms]


class Means(NamedTuple):
    """A tensor of means over the first axis of another."""

    over: int


class ColumnSums(NamedTuple):
    """A sum over the rows for each column, perhaps with a floor by now."""

    values: Tensor  # without the floor


class Ratios(NamedTuple):
    """A mean for each column, each with a count of its own."""

    counts: Tensor
    site: Site

    def terms(self, means: Tensor) -> Terms:
        columns = enumerate(zip(means.flatten().clone(), self.counts.flatten(), strict=True))
        return tuple(
            Term("mean", mean, self.site._replace(operator=f"column {index}"), count)
            for index, (mean, count) in columns
        )
