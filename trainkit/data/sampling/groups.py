"""Numbering samples by the value of a column, for holding out whole groups and for balancing classes."""

import functools
from collections.abc import Iterable

import numpy as np

from trainkit.data.ids import words
from trainkit.errors import TrainkitError


def numbered(runs: Iterable[tuple[slice, np.ndarray, words.Labels | None]], samples: int, key: str) -> np.ndarray:
    """Number each sample's group, by the sorted order of the values, so that the file's format does not matter."""
    dictionary, numbers = words.Dictionary(), np.zeros(samples, np.int64)

    def note(here: slice, places: np.ndarray, codes: np.ndarray) -> None:
        numbers[here] = codes[places]

    for here, values, labels in runs:
        if len(values) != here.stop - here.start:
            raise TrainkitError(f"{key} names something with several values for each sample. Name one with a single.")
        if labels and labels.is_sorted:  # one table has one list of words
            numbers[here] = values
        else:
            distinct, places = words.distinct(values, labels)
            dictionary.add(distinct, functools.partial(note, here, places))
    dictionary.flush()
    return words.in_order(dictionary.words).argsort()[numbers] if len(dictionary.words) else numbers
