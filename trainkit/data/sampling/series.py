"""Finding the unbroken runs of rows that windows slide over."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainkit.config.data_schema import WindowConfig
from trainkit.data.stores.columns import Part
from trainkit.data.stores.parts import PartStore
from trainkit.errors import TrainkitError

_LONGEST_STEP = 1.5  # times the usual one, between consecutive files; months differ by less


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
    order, changes = None, [np.empty(0, np.int64)]
    for setting in sorted(bounds, key=lambda setting: setting != "data.window.by"):
        groups = store.groups(np.arange(store.samples), setting)
        if setting == "data.window.by":
            order = _gathered(groups, breaks)
        changes.append(np.flatnonzero(np.diff(groups if order is None else groups[order])) + 1)
    breaks = np.union1d(breaks, np.concatenate(changes))
    if config.across_files:
        breaks = np.union1d(breaks, _gaps_in_time(store, order, breaks))
    if chosen is None:
        edges = np.union1d(breaks, [0, store.samples])
        return Series(edges[:-1], np.diff(edges), order)
    chosen = chosen if order is None else np.sort(order.argsort()[chosen])
    edges = np.union1d(chosen.searchsorted(breaks), [0, *(np.flatnonzero(np.diff(chosen) > 1) + 1), len(chosen)])
    return Series(chosen[edges[:-1]], np.diff(edges), order)


def _gathered(groups: np.ndarray, breaks: np.ndarray) -> np.ndarray | None:
    """An order that brings each group's rows together between the breaks, or None if they are together already."""
    stretches = breaks.searchsorted(np.arange(len(groups)), "right")
    _, firsts, numbers = np.unique(stretches * (groups.max() + 1) + groups, return_index=True, return_inverse=True)
    keys = firsts[numbers]
    return None if (np.diff(keys) >= 0).all() else keys.argsort(kind="stable")


def _gaps_in_time(store: PartStore, order: np.ndarray | None, breaks: np.ndarray) -> np.ndarray:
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
    pauses, steps = np.zeros(len(files)), np.zeros(len(files))
    for index, (before, after) in enumerate((parts[one], parts[other]) for one, other in files):
        if before.period and after.period:
            pauses[index] = after.period.first - before.period.last
            steps[index] = max(before.period.step, after.period.step)
            if pauses[index] <= 0:
                raise _out_of_order("data.window.across_files", before, after)
    shortest = pauses[pauses > 0].min(initial=np.inf)  # the step of files with one row each
    return joints[(pauses > _LONGEST_STEP * np.where(steps > 0, steps, shortest))[places.reshape(-1)]]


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
