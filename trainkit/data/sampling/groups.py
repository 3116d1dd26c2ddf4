"""Numbering samples by the value of a column, for holding out whole groups and for balancing classes."""

import functools
from collections.abc import Iterable

import numpy as np

from trainkit.data.ids import words
from trainkit.errors import TrainkitError

Run = tuple[slice, np.ndarray, words.Labels | None]


def numbered(runs: Iterable[Run], samples: int, key: str, merges_spellings: bool) -> tuple[words.Words, np.ndarray]:
    """The values in sorted order, so that the file's format does not matter, and each sample's place among them."""
    dictionary, numbers, table = words.Dictionary(), np.zeros(samples, np.int64), None

    def note(here: slice, places: np.ndarray, codes: np.ndarray) -> None:
        numbers[here] = codes[places]

    for here, values, labels in runs:
        if len(values) != here.stop - here.start:
            raise TrainkitError(f"{key} names something with several values for each sample. Name one with a single.")
        if labels and labels.is_sorted:  # one table has one list of words
            numbers[here], table = values, labels
        else:
            distinct, places = words.distinct(values, labels)
            distinct = words.as_integers(distinct) if merges_spellings else distinct
            dictionary.add(distinct, functools.partial(note, here, places))
    if table:
        return table.load(), numbers
    dictionary.flush()
    order = words.in_order(dictionary.words)
    return dictionary.words.take(order), order.argsort()[numbers] if len(order) else numbers
