"""Reading a column of text as numbers, exactly and without guessing."""

import contextlib
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainkit.data.ids.words import mask
from trainkit.errors import TrainkitError

_NUMBER = r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?$|^[-+]?(inf|infinity)$"
_WHOLE = r"^[-+]?[0-9]+(\.0*)?$"
_EMPTY = ["", "na", "n/a", "#n/a", "null", "none", "nan", "-nan", "+nan", "<na>"]
_SPACES = "[ \u00a0\u202f']"


class Numbers(NamedTuple):
    values: np.ndarray  # int64 if all are whole, so that none is rounded
    empty: np.ndarray
    junk: np.ndarray
    is_floating: bool = False  # some were written as floats


def _like(text: Any, pattern: str) -> Any:
    return pc.match_substring_regex(text, pattern, ignore_case=True)


class DecimalMark:
    """Decides between point and comma for one file. Three digits after a mark may be thousands, and prove nothing.

    A column's own numbers decide, or else those of the other numeric fields. Without either, the mark is a point,
    unless a semicolon between the cells, or a comma in any number, speaks against it.
    """

    def __init__(self, given: str | None, separator: str, head: Sequence[Sequence[str]], used: Collection[int]) -> None:
        self._given, self._separator, self._head, self._used = given, separator, head, used
        self._proven: dict[str, str] = {}  # by column
        self._assumed: dict[str, tuple[str, str]] = {}  # by column: the mark, and a cell that it decided
        self._in_head: dict[bool, set[str]] = {}  # of the used columns, and of the others

    def of(self, text: Any, where: str) -> str:
        if known := self._given or self._proven.get(where):
            return known
        if marks := _proven_marks(text[:1000]) or _proven_marks(text):
            mark = self._proven[where] = max(marks, key=marks.__getitem__)
        elif len(marked := text.filter(_like(text, r"^[-+]?[0-9][0-9.,]*[.,][0-9]{3}$"))):
            mark = self._by_the_others(marked, where)
            self._assumed.setdefault(where, (mark, marked[0].as_py()))
        else:
            return "."
        if where in self._assumed and self._assumed[where][0] != mark:
            raise _ambiguous(where, self._assumed[where][1])
        return mark

    def _by_the_others(self, marked: Any, where: str) -> str:
        for is_used in () if self._in_head else (True, False):
            cells = [cell for row in self._head for index, cell in enumerate(row) if (index in self._used) == is_used]
            self._in_head[is_used] = set(_proven_marks(pa.array(cells, pa.string())))
        if len(marks := {*self._proven.values(), *self._in_head[True]}) == 1:
            return marks.pop()
        if "," in marks | self._in_head[False] or self._separator == ";" or pc.any(_like(marked, ",")).as_py():
            raise _ambiguous(where, marked[0].as_py())
        return "."


def _proven_marks(text: Any) -> dict[str, int]:
    """How many cells prove each mark."""
    counts = {}
    for mark, other in ((".", ","), (",", ".")):
        marked = text.filter(pc.match_substring(text, mark))
        marked = marked.filter(pc.invert(_like(marked, rf"^[-+]?[1-9][0-9]{{0,2}}\{mark}[0-9]{{3}}$")))
        whole = rf"([0-9]*|[0-9]{{1,3}}((\{other}|{_SPACES})[0-9]{{3}})+)"
        counts[mark] = pc.sum(_like(marked, rf"^[-+\x{{2212}}]?{whole}\{mark}[0-9]+(e[-+]?[0-9]+)?$")).as_py()
    return {mark: count for mark, count in counts.items() if count}


def _ambiguous(where: str, cell: str) -> TrainkitError:
    return TrainkitError(
        f"{where}: in {cell} the mark may be a decimal one or stand between thousands. "
        "Set data.csv.decimal to '.' or ','."
    )


def looks_numeric(text: Any) -> bool:
    """Whether this is a column of numbers, perhaps with a few mistakes in it."""
    filled = text.filter(pc.invert(pc.is_in(pc.utf8_lower(text), pa.array(_EMPTY))))
    numeric = _like(filled, rf"^[-+\x{{2212}}]?([0-9.,]|{_SPACES})+(e[-+]?[0-9]+)?$|^(true|false|-?inf)$")
    return 2 * (pc.sum(numeric).as_py() or 0) >= len(filled)


def readable_numbers(text: Any) -> np.ndarray:
    """A rough reading, with whichever decimal mark fits more cells, and NaN for the others."""
    readings = [_with_care(_plain(pc.utf8_trim_whitespace(text), mark), integers=False) for mark in ".,"]
    best = min(readings, key=lambda each: each.junk.sum())
    return np.where(best.junk | best.empty, np.nan, best.values)


def numbers(text: Any, decimal: DecimalMark | None, where: str, integers: bool) -> Numbers:
    """Parse text as numbers. With `integers`, one that is not whole counts as a bad cell."""
    is_blank, no_junk = pc.equal(pc.binary_length(text), 0), np.zeros(len(text), bool)
    filled = pc.if_else(is_blank, "0", text) if is_blank.true_count else text
    with contextlib.suppress(pa.ArrowInvalid):
        filled[:100].cast(pa.int64())  # a failure is slow, so it had better be short
        if not pc.any(pc.starts_with(filled, "0x")).as_py():
            return Numbers(filled.cast(pa.int64()).to_numpy(), mask(is_blank), no_junk)
    mark = decimal.of(text, where) if decimal else "."
    with contextlib.suppress(pa.ArrowInvalid):
        if mark == "." and not integers:
            values = filled.cast(pa.float64()).to_numpy()
            return Numbers(values, mask(is_blank) | np.isnan(values), no_junk, is_floating=True)
    return _with_care(_plain(text, mark), integers)


def _with_care(text: Any, integers: bool) -> Numbers:
    empty, valid = pc.is_in(text, pa.array(_EMPTY)), _like(text, _NUMBER)
    floats = pc.if_else(valid, text, "0").cast(pa.float64()).to_numpy()
    junk, is_whole = ~mask(pc.or_(valid, empty)), mask(_like(text, _WHOLE)) & (np.abs(floats) <= 2.0**63)
    is_floating = bool(pc.any(pc.and_(valid, _like(text, "[.e]"))).as_py())
    if integers or (is_whole | ~mask(valid)).all():
        digits = pc.replace_substring_regex(pc.if_else(is_whole, text, "0"), r"^\+|\.0*$", "")
        fits = (floats == np.floor(floats)) & (np.abs(floats) <= 2.0**53)  # such as 1e3
        with contextlib.suppress(pa.ArrowInvalid):  # one is just past the largest
            values = np.where(is_whole, digits.cast(pa.int64()).to_numpy(), np.where(fits, floats, 0).astype(np.int64))
            return Numbers(values, mask(empty), junk | ~(is_whole | fits), is_floating)
    return Numbers(floats, mask(empty), junk | (integers & (np.abs(floats) > 2.0**53)), True)


def _plain(text: Any, decimal: str) -> Any:
    """Drop marks between thousands, and make the decimal mark a point. A misplaced mark makes the cell junk."""
    text = pc.replace_substring(pc.utf8_lower(text), "\u2212", "-")
    for word, value in (("true", "1"), ("false", "0")):
        text = pc.if_else(pc.equal(text, word), value, text)
    other = "," if decimal == "." else r"\."
    grouped = _like(text, rf"^[-+]?[1-9][0-9]{{0,2}}(({other}|{_SPACES})[0-9]{{3}})+(\{decimal}[0-9]*)?$")
    text = pc.if_else(grouped, pc.replace_substring_regex(text, f"{other}|{_SPACES}", ""), text)
    return text if decimal == "." else pc.replace_substring(pc.replace_substring(text, ".", "?"), ",", ".")
