"""Finding the rows of totals that spreadsheets and reports put among their samples.

A name alone proves nothing, as a shop may be called Total. So the row's numbers must look like totals too.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainkit.data.readers.tabular import cells

_NAMES = "total", "totals", "grand total", "subtotal", "sub-total", "sum", "summe", "gesamt", "totale", "totaal"
_SPELLINGS = pa.array(
    {case(name) + end for name in _NAMES for case in (str, str.title, str.upper) for end in ("", ":")}
)
_NAME = re.compile(rf"(?:{'|'.join(_NAMES)})(?:\s*[:(].*)?|.+ total|total .+", re.IGNORECASE)
_MOST_COLUMNS, _MOST_NAMED = 32, 1000  # that are looked at


def rows_of_totals(first: Any, numeric: Sequence[Any], last_cells: Sequence[str] | None) -> list[int]:
    """Their places in a block. `first` is its first column, and `last_cells` its last row, if that ends the file."""
    named = np.flatnonzero(pc.is_in(first, _SPELLINGS).to_numpy(zero_copy_only=False))[:_MOST_NAMED].tolist()
    end = len(first) - 1
    ends_with_name = any(_NAME.fullmatch(cell) for cell in last_cells or ())
    ends_without_id = bool(last_cells) and not first[end].as_py().strip() and pc.sum(pc.equal(first, "")).as_py() == 1
    if not (named or ends_with_name or ends_without_id):
        return []
    columns = [each for each in map(cells.readable_numbers, numeric[:_MOST_COLUMNS]) if np.isfinite(each).any()]
    table = np.array(columns).reshape(len(columns), len(first)).T
    found: list[int] = []
    is_sample = np.ones(len(first), bool)
    for row in sorted({*named, *[end] * (ends_with_name or ends_without_id)}):
        is_sample[row] = False
        section = table[found[-1] + 1 if found else 0 : row]
        is_total = _adds_up(table[row], section) or (row in (0, end) and _adds_up(table[row], table[is_sample]))
        if row == end and ends_with_name and not is_total and end > 1 and set(named) <= {*found, end}:
            # Means may stand beside the sums, and the file may have begun in an earlier block.
            is_total = _stands_out(table[row], table[is_sample]) if columns else end in named
            is_total &= end in named or any(cell.lower() in _NAMES for cell in last_cells or ())
        if is_total:
            found.append(row)
        is_sample[row] = not is_total
    return found


def _adds_up(row: np.ndarray, others: np.ndarray) -> bool:
    """Whether half of a row's numbers are their columns' sums, of at least two terms, but for rounding."""
    others = np.nan_to_num(others)
    is_sum = np.isclose(row, others.sum(0), rtol=1e-4, atol=0) & (np.count_nonzero(others, 0) > 1)
    return bool(is_sum.any()) and 2 * is_sum.sum() >= np.isfinite(row).sum()


def _stands_out(row: np.ndarray, others: np.ndarray) -> bool:
    return bool((np.abs(row) > np.abs(np.nan_to_num(others)).max(0, initial=0)).any())
