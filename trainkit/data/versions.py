"""What files meant to earlier releases. The rest of the package sees only `Rules`, and never a version.

Weights keep the version of the reader that they were trained with, since that made their inputs. A run also keeps the
version that it began with, so that it resumes and is scored as it was. One that only starts from old weights is new.
"""

import functools
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

VERSION = 2


@dataclass(frozen=True)
class Rules:
    """How files become samples, and outputs become results. Version 1 did none of this."""

    # By the reader's version:
    keeps_line_ends: bool = True  # inside a CSV's cell; otherwise each becomes \n
    decodes: bool = True  # packing, fill values, times and categoricals; otherwise values are as stored
    merges_spellings: bool = True  # 7.0 is the id 7
    # By the run's version:
    refuses: bool = True  # what was only warned of: rounded integers, totals, doubtful quotes, ignored settings, ...
    keeps_series: bool = True  # a holdout's `by` also bounds the windows of splits with files of their own
    collates_whole_batches: bool = True  # otherwise the user's functions see one micro-batch at a time
    stitches_scores: bool = True  # otherwise each patch is scored by itself
    restores_units: bool = True  # of a standardized target's predictions
    forecasts: bool = True  # `predict` also takes the windows whose target lies beyond the data


@functools.cache
def rules_of(reader: int, run: int) -> Rules:
    of_reader = "keeps_line_ends", "decodes", "merges_spellings"
    return Rules(**{rule.name: (reader if rule.name in of_reader else run) > 1 for rule in fields(Rules)})


def upgraded(saved: dict[str, Any]) -> dict[str, Any]:
    """A stored encoding, with the keys that its release did not write."""
    if "reader_version" in saved:
        return saved
    return saved | {"reader_version": 1, "run_version": 1, "division": {"file_order": "name", "draws_by_size": True}}


def groups_drawn_by_size(groups: np.ndarray, share: float, seed: int, purpose: int) -> np.ndarray:
    """Version 1's mask of held-out samples: groups in random order, as many as come closest to the share."""
    _, numbers, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.random.default_rng([seed, 0, 0, 0, purpose]).permutation(len(sizes))
    is_held = np.zeros(len(sizes), bool)
    is_held[order[: np.abs(np.cumsum(sizes[order])[:-1] - share * len(groups)).argmin() + 1]] = True
    return is_held[numbers]
