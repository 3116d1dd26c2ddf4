"""Knowing rows again that weights were trained on, by their contents, wherever they now are in whichever files.

A run notes the hashes of a few stretches of its rows, and which of those it trains on. Equal rows also occur by
chance, so a later run believes only a whole stretch, or nearly all of the noted rows with each there just once.
"""

import base64
import contextlib
import functools
import math
import weakref
from typing import Any

import numpy as np
import xxhash

from trainkit.data.encoding import Division
from trainkit.data.storage.interface import fetched_ahead
from trainkit.data.stores.columns import Box, Column, Handles, Part, Spans, fetch_rows
from trainkit.data.stores.parts import PartStore

_STRETCHES, _STRETCH = 16, 32  # how many are noted, and the rows of each
_RUN, _VARIED = 16, 8  # so many equal rows in sequence are no accident, if so many differ from each other
_WIDE = 1 << 12  # numbers; of a wider row, only the middle is read
_MOST_RUNS = 8  # of a chain of extended runs, whose notes are kept
_MIX, _TRAINED = np.uint64(0x9E3779B97F4A7C15), np.uint64(1)  # a noted hash's last bit says that it was trained on

_found: weakref.WeakKeyDictionary[PartStore, np.ndarray] = weakref.WeakKeyDictionary()  # both splits ask


def note(store: PartStore, trained: np.ndarray | None, division: Division) -> None:
    """`trained` are rows of the store in rising order, or None for all."""
    if store.starts is None or store.row_bytes > 4 * _WIDE:
        stretches = list(np.unique(np.linspace(0, store.samples - 1, _STRETCH, dtype=np.int64))[:, None])
    elif store.samples <= _STRETCHES * _STRETCH:
        stretches = [np.arange(store.samples)]
    else:
        firsts = np.linspace(0, store.samples - _STRETCH, _STRETCHES, dtype=np.int64)
        stretches = [first + np.arange(_STRETCH) for first in firsts]
    rows = np.concatenate(stretches)
    is_trained = trained is None or trained.take(trained.searchsorted(rows), mode="clip") == rows
    marks = _hashes(store, rows) | (_TRAINED * is_trained)
    noted = {"rows": store.samples, "firsts": [int(each[0]) for each in stretches], "marks": packed(marks)}
    division.rows = [*(each for each in division.rows if each != noted), noted][-_MOST_RUNS:]


def trained_rows(store: PartStore, division: Division, is_settled: bool) -> np.ndarray:
    """Some of the store's rows that have been trained on. `is_settled` says that its split is the last run's."""
    if is_settled or len(division.rows) == 1:
        rows, marks = _stretches(last := division.rows[-1])
        if last["rows"] == store.samples and (_hashes(store, rows.ravel()) == marks.ravel() & ~_TRAINED).all():
            return rows[marks & _TRAINED > 0]
    if store not in _found:
        hashes = _hashes(store, np.arange(store.samples))
        _found[store] = np.concatenate([_search(hashes, each) for each in division.rows])
    return _found[store]


def are_of_same_rows(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether two runs' notes are of the same data, however each divided it."""
    marks = (unpacked(each["marks"]) | _TRAINED for each in (one, other))
    return one["rows"] == other["rows"] and np.array_equal(*marks)


def packed(hashes: np.ndarray) -> str:
    return base64.b64encode(hashes.astype("<u8").tobytes()).decode()


def unpacked(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<u8")


def _stretches(noted: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """The numbers that the noted rows had, and their marks, with a line for each stretch."""
    marks = unpacked(noted["marks"]).reshape(len(noted["firsts"]), -1)
    return np.add.outer(noted["firsts"], np.arange(marks.shape[1])), marks


def _search(hashes: np.ndarray, noted: dict[str, Any]) -> np.ndarray:
    """The trained rows of one run's notes, among rows with these hashes."""
    rows, marks = _stretches(noted)
    wanted, is_trained = marks & ~_TRAINED, marks & _TRAINED > 0
    if noted["rows"] <= len(hashes) and (hashes[rows] == wanted).all():
        return rows[is_trained]
    is_trained &= ~np.isin(wanted, wanted[~is_trained])  # a copy of it was held out
    places = np.flatnonzero(np.isin(hashes, wanted))
    places = places[hashes[places].argsort()]
    lows, highs = (hashes[places].searchsorted(wanted, side) for side in ("left", "right"))
    is_once = highs - lows == 1
    if is_once.mean() >= 0.8 and len(np.unique(wanted)) >= 0.8 * wanted.size:  # chance gives at most 1/e
        return places[lows[is_once & is_trained]]
    found, length = [np.empty(0, np.int64)], min(_RUN, wanted.shape[1])
    for line, first in np.ndindex(len(wanted), wanted.shape[1] - length + 1):
        run = wanted[line, first : first + length]
        if len(np.unique(run)) >= min(_VARIED, length):
            starts = places[lows[line, first] : highs[line, first]]
            starts = starts[starts + length <= len(hashes)]
            for step in range(1, length):
                starts = starts[hashes[starts + step] == run[step]]
            if len(starts) == 1:
                found.append(starts[0] + np.flatnonzero(is_trained[line, first : first + length]))
    return np.concatenate(found)


def _hashes(store: PartStore, samples: np.ndarray) -> np.ndarray:
    """Of rows in rising order, as their files have them, so that no vocabulary or statistic matters."""
    hashes, done, words = np.zeros(len(samples), np.uint64), 0, dict[Any, Any]()
    for part, rows in fetched_ahead(store.runs(samples), functools.partial(_fetch, store), store.lookahead):
        here, done = hashes[done : done + len(rows)], done + len(rows)
        with Handles() as handles, contextlib.suppress(OSError):  # reading the batch will explain
            for column in _columns(store, part):
                here += _of_column(column, handles, rows, words)
                here ^= here >> np.uint64(29)
                here *= _MIX
    return hashes & ~_TRAINED


def _columns(store: PartStore, part: Part | None) -> list[Column]:
    return [column for name in sorted(store.fields) for column in part.columns[name]] if part else []


def _fetch(store: PartStore, run: tuple[Part | None, np.ndarray]) -> int:
    part, rows = run
    with Handles() as handles:
        return sum(fetch_rows([column], handles, _spans(rows), _middle(column)) for column in _columns(store, part))


def _spans(rows: np.ndarray) -> Spans:
    return [(int(run[0]), int(run[-1]) + 1) for run in np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)]


def _middle(column: Column) -> Box:
    """What is read of a wide row. It is empty for a row that is read whole."""
    if not column.read_box or math.prod(column.shape) <= _WIDE:
        return ()
    half = max(1, round(_WIDE ** (1 / len(column.shape)) / 2))
    return tuple(slice(max(0, side // 2 - half), min(side, side // 2 + half)) for side in column.shape)


def _of_column(column: Column, handles: Handles, rows: np.ndarray, words: dict[Any, Any]) -> np.ndarray:
    """`words` keeps the labels that have been loaded."""
    if column.read_box and (box := _middle(column)):
        values = np.stack([column.read_box(handles, row, box) for row in rows.tolist()])
    else:
        values = column.take(handles, rows, _spans(rows))
    if column.kind != "ragged":
        cells = _of_cells(values.reshape(-1), column, words).reshape(len(rows), -1)
        return cells @ _weights(np.arange(cells.shape[1]))
    lengths = np.fromiter(map(len, values), np.int64)
    ends, cells = lengths.cumsum(), _of_cells(np.concatenate(values).astype(column.dtype), column, words)
    sums = np.pad((cells * _weights(np.arange(len(cells)) - (ends - lengths).repeat(lengths))).cumsum(), (1, 0))
    return sums[ends] - sums[ends - lengths]


def _weights(places: np.ndarray) -> np.ndarray:
    mixed = (places.astype(np.uint64) + np.uint64(1)) * _MIX
    return (mixed ^ (mixed >> np.uint64(31))) * _MIX | np.uint64(1)


def _of_cells(cells: np.ndarray, column: Column, words: dict[Any, Any]) -> np.ndarray:
    if labels := column.labels:
        if labels not in words:
            words[labels] = labels.with_empty()
        used, places = np.unique(labels.places(cells), return_inverse=True)
        return _of_texts(words[labels].take(used).to_pylist())[places]
    if cells.dtype.kind not in "biufc":
        return _of_texts(cells.tolist())
    with np.errstate(all="ignore"):  # one file may store as float32 what another has as float64 or as integers
        return (cells.real.astype(np.float32) + np.float32(0)).view(np.uint32).astype(np.uint64)


def _of_texts(texts: list[Any]) -> np.ndarray:
    return np.fromiter((xxhash.xxh3_64_intdigest(str(each).encode(errors="replace")) for each in texts), np.uint64)
