"""Finding the unbroken runs of rows that windows slide over."""

import datetime
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trainkit.config.data_schema import WindowConfig
from trainkit.data.stores.columns import Part
from trainkit.data.stores.parts import PartStore
from trainkit.errors import TrainkitError

_SAME_STEP = 1.3  # the most by which one time step is longer than another; months differ by less
_WINDOW, _STEP = "data.window", "time step"  # where the encoding's facts have it


class Series(NamedTuple):
    """Runs of positions. A position is a row's number, unless the rows of several series take turns in the files."""

    firsts: np.ndarray
    lengths: np.ndarray
    order: np.ndarray | None  # the row at each position

    def rows(self, positions: np.ndarray) -> np.ndarray:
        return positions if self.order is None else self.order[positions]


def find_series(store: PartStore, chosen: np.ndarray | None, bounds: Sequence[str], config: WindowConfig) -> Series:
    """The runs among the `chosen` rows. `bounds` are the settings whose column must not change within a window."""
    breaks = store.gaps() if config.across_files else np.union1d(store.gaps(), store.file_starts())
    is_regular = store.encoding.rules.keeps_series and not config.irregular
    if is_regular:
        breaks = np.union1d(breaks, _breaks_within_files(store))
    order, changes = None, [np.empty(0, np.int64)]
    for setting in sorted(bounds, key=lambda setting: setting != "data.window.by"):
        groups = store.groups(np.arange(store.samples), setting)
        if setting == "data.window.by":
            order = _gathered(groups, breaks)
        changes.append(np.flatnonzero(np.diff(groups if order is None else groups[order])) + 1)
    breaks = np.union1d(breaks, np.concatenate(changes))
    if config.across_files:
        breaks = np.union1d(breaks, _gaps_in_time(store, order, breaks, is_regular))
    if chosen is None:
        edges = np.union1d(breaks, [0, store.samples])
        return Series(edges[:-1], np.diff(edges), order)
    chosen = chosen if order is None else np.sort(order.argsort()[chosen])
    edges = np.union1d(chosen.searchsorted(breaks), [0, *(np.flatnonzero(np.diff(chosen) > 1) + 1), len(chosen)])
    return Series(chosen[edges[:-1]], np.diff(edges), order)


def is_same_step(steps: Any, usual: float) -> Any:
    return (steps / usual > 1 / _SAME_STEP) & (steps / usual < _SAME_STEP)


def _breaks_within_files(store: PartStore) -> np.ndarray:
    """The rows that, by their file's own times, do not follow the one before by the usual step."""
    breaks: list[int] = []
    for start, part in zip(store.file_starts(), _first_parts(store), strict=True):
        if part.period and part.period.step:
            _require_step(store, part.period.step, part.file)
            breaks += [start + row for row in part.period.breaks]
    return np.array(breaks, np.int64)


def _require_step(store: PartStore, step: float, file: str) -> None:
    """The first training file settles the time step, which is then saved with the weights."""
    known, witnesses = store.encoding.facts.setdefault(_WINDOW, {}), store.encoding.witnesses
    if _STEP not in known:
        known[_STEP], witnesses[_WINDOW, _STEP] = str(step), file
    if not is_same_step(step, usual := float(known[_STEP])):
        other = witnesses.get((_WINDOW, _STEP), "the data that the weights were trained on")
        raise TrainkitError(
            f"data.window: the time step is {_duration(step)} in {file}, but {_duration(usual)} in {other}, so their "
            "windows would mean different things. Resample it, or if that is harmless, set data.window.irregular=true."
        )


def _duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=seconds)).removesuffix(", 0:00:00") if seconds < 1e12 else f"{seconds:g} s"


def _gathered(groups: np.ndarray, breaks: np.ndarray) -> np.ndarray | None:
    """An order that brings each group's rows together between the breaks, or None if they are together already."""
    stretches = breaks.searchsorted(np.arange(len(groups)), "right")
    _, firsts, numbers = np.unique(stretches * (groups.max() + 1) + groups, return_index=True, return_inverse=True)
    keys = firsts[numbers]
    return None if (np.diff(keys) >= 0).all() else keys.argsort(kind="stable")


def _gaps_in_time(store: PartStore, order: np.ndarray | None, breaks: np.ndarray, is_regular: bool) -> np.ndarray:
    """The positions at which a series goes on in a file that, by its own times, does not follow at once."""
    starts = store.file_starts()
    if order is None:
        joints = np.setdiff1d(starts[1:], breaks)
        pairs = np.stack([joints - 1, joints], 1)
    else:
        joints = np.setdiff1d(np.flatnonzero(np.diff(starts.searchsorted(order, "right"))) + 1, breaks)
        pairs = np.stack([order[joints - 1], order[joints]], 1)
    files, places = np.unique(starts.searchsorted(pairs, "right") - 1, axis=0, return_inverse=True)
    parts = _first_parts(store)
    pauses = np.zeros(len(files))
    for index, (before, after) in enumerate((parts[one], parts[other]) for one, other in files):
        if before.period and after.period:
            pauses[index] = after.period.first - before.period.last
            if pauses[index] <= 0:
                raise _out_of_order("data.window.across_files", before, after)
    if not is_regular or not pauses.any():
        return joints[:0]
    if not any(part.period and part.period.step for part in parts):  # each file has one time
        shortest = np.where(pauses > 0, pauses, np.inf).argmin()
        _require_step(store, float(pauses[shortest]), parts[files[shortest, 1]].file)
    is_gap = (pauses > 0) & ~is_same_step(pauses, float(store.encoding.facts[_WINDOW][_STEP]))
    return joints[is_gap[places.reshape(-1)]]


def require_time_order(store: PartStore, setting: str) -> None:
    """Raise if a file comes after one that, by their own times, it is wholly before."""
    for before, after in itertools.pairwise(_first_parts(store) if store.starts is not None else []):
        if before.period and after.period and after.period.last < before.period.first:
            raise _out_of_order(setting, before, after)


def _first_parts(store: PartStore) -> list[Part]:
    return [part for part, _ in store.runs(store.file_starts()) if part]


def _out_of_order(setting: str, before: Part, after: Part) -> TrainkitError:
    return TrainkitError(
        f"{setting} needs files in the order of time, but {after.file} starts before the end of {before.file}, which "
        "it follows. List the files in their order, or name them by date, as in 2020-01."
    )
