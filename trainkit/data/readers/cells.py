"""Reading a column of text as numbers, without guessing."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainkit.errors import TrainkitError

_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$|^[-+]?(inf|infinity|nan)$"
_EMPTY = pa.array(["", "na", "n/a", "#n/a", "null", "none"])
_SPACES = "[ \u00a0\u202f']"


def looks_numeric(text: Any) -> bool:
    """Whether this is a column of numbers, perhaps with a few mistakes in it."""
    filled = text.filter(pc.invert(pc.is_in(pc.utf8_lower(text), _EMPTY)))
    numeric = pc.match_substring_regex(
        filled, r"^[-+]?[\d.,' ]+(e[-+]?\d+)?$|^(true|false|nan|-?inf)$", ignore_case=True
    )
    return 2 * (pc.sum(numeric).as_py() or 0) >= len(filled)


def numbers(text: Any, decimal: str | None, where: str) -> tuple[np.ndarray, np.ndarray]:
    """The values, with NaN for an empty cell, and a mask of the cells that are not numbers."""
    for kind in (pa.int64(), pa.float64())[: 2 if decimal == "." else 1]:
        try:
            return text.cast(kind).to_numpy(zero_copy_only=False), np.zeros(len(text), bool)
        except pa.ArrowInvalid:
            pass
    text = pc.replace_substring(pc.utf8_lower(text), "\u2212", "-")
    for word, value in (("true", "1"), ("false", "0")):
        text = pc.if_else(pc.equal(text, word), value, text)
    text = _plain(text, decimal or _infer_mark(text, where))
    empty = pc.is_in(text, _EMPTY)
    valid = pc.match_substring_regex(text, _NUMBER)
    values = pc.if_else(valid, text, "nan").cast(pa.float64()).to_numpy(zero_copy_only=False)
    whole = pc.all(pc.or_(empty, pc.match_substring_regex(text, r"^[-+]?\d+$"))).as_py()
    junk = ~pc.or_(valid, empty).to_numpy(zero_copy_only=False)
    return values.astype(np.int64) if whole and not np.isnan(values).any() else values, junk


def _plain(text: Any, decimal: str) -> Any:
    """Drop marks between thousands, and make the decimal mark a point. A misplaced mark makes the cell junk."""
    other = "," if decimal == "." else r"\."
    grouped = pc.match_substring_regex(text, rf"^[-+]?[1-9]\d{{0,2}}(({other}|{_SPACES})\d{{3}})+(\{decimal}\d*)?$")
    text = pc.if_else(grouped, pc.replace_substring_regex(text, f"{other}|{_SPACES}", ""), text)
    return text if decimal == "." else pc.replace_substring(pc.replace_substring(text, ".", "?"), ",", ".")


def _infer_mark(text: Any, where: str) -> str:
    marked = text.filter(pc.match_substring_regex(text, r"^[-+]?[\d.,]*[.,]\d+(e[-+]?\d+)?$")).to_pylist()
    sure = pc.invert(pc.match_substring_regex(pa.array(marked, pa.string()), r"^[-+]?[1-9]\d{0,2}([.,]\d{3})+$"))
    marks = {max(".,", key=cell.rfind) for cell, is_sure in zip(marked, sure.to_pylist(), strict=True) if is_sure}
    if marked and len(marks) != 1:
        raise TrainkitError(
            f"{where}: in {marked[0]} the mark may be a decimal one or stand between thousands. "
            "Set data.csv.decimal to '.' or ','."
        )
    return marks.pop() if marks else "."
