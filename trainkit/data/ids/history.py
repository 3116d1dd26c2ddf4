"""Which ids get a row, and what is remembered of each from one extension to the next to decide that."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

import numpy as np

from trainkit.config.data_schema import FieldConfig

_WAITING_FOR_EACH_ROW = 10  # under max_size, the most ids whose counts are kept while they have no row


@dataclass(frozen=True, eq=False)
class History:
    """Six bytes for each id with a row, and fourteen for each that is still short of min_count."""

    absent: np.ndarray  # by row: the extensions in a row that have not seen its id
    counts: np.ndarray  # by row: how often its id has been seen
    waiting: np.ndarray  # the hashes of the ids without a row, in rising order
    waiting_absent: np.ndarray
    waiting_counts: np.ndarray

    @classmethod
    def of(cls, arrays: Mapping[str, np.ndarray | list[int]]) -> "History":
        """Numbers that are too large for their type stay at its limit."""
        types = "int16", "int32", "int64", "int16", "int32"
        given = (np.asarray(arrays[each.name], np.int64) for each in fields(cls))
        return cls(*(each.clip(max=np.iinfo(kind).max).astype(kind) for each, kind in zip(given, types, strict=True)))

    @classmethod
    def of_counts(cls, counts: np.ndarray) -> "History":
        """For ids of which nothing else is known. They count as seen by the last run."""
        nothing = {each.name: np.zeros(0, np.int64) for each in fields(cls)}
        return cls.of(nothing | {"absent": np.zeros(len(counts), np.int64), "counts": counts})

    def arrays(self) -> dict[str, np.ndarray]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def counted_before(self, hashes: np.ndarray) -> np.ndarray:
        if not len(self.waiting):
            return np.zeros(len(hashes), np.int64)
        places = self.waiting.searchsorted(hashes).clip(max=len(self.waiting) - 1)
        return np.where(self.waiting[places] == hashes, self.waiting_counts[places], 0).astype(np.int64)


@dataclass(frozen=True)
class Turnover:
    """What one run's data does to a vocabulary."""

    origins: np.ndarray  # for each row of an id, the row that it had, or -1 for a new id
    admitted: np.ndarray  # the places among the newcomers of those new ids, in the order of their rows
    history: History


def turn_over(
    history: History, seen: np.ndarray, newcomers: np.ndarray, hashes: np.ndarray | None, config: FieldConfig
) -> Turnover:
    """`seen` counts this run's uses of each row, and `newcomers` those of the ids that have none.

    `hashes` are the newcomers', if their counts add up over the runs.
    """
    absent, counts = np.where(seen > 0, 0, history.absent + np.int32(1)), history.counts + seen
    totals = newcomers if hashes is None else newcomers + history.counted_before(hashes)
    kept = np.flatnonzero(absent < (config.evict_after or np.inf))
    admitted = np.flatnonzero(totals >= (config.min_count or 1))
    if config.max_size and len(kept) + len(admitted) > config.max_size:
        weakest_first = kept[np.lexsort((counts[kept], seen[kept], -absent[kept]))]
        strongest_first = admitted[np.lexsort((-totals[admitted], -newcomers[admitted]))]
        leaving, entering = _displaced(seen[weakest_first], newcomers[strongest_first], config.max_size)
        kept, admitted = np.sort(weakest_first[leaving:]), np.sort(strongest_first[:entering])

    origins = _packed(kept, len(kept) + len(admitted))
    is_new = origins < 0
    rows_absent, rows_counts = np.zeros(len(origins), np.int32), np.zeros(len(origins), np.int64)
    rows_absent[~is_new], rows_counts[~is_new] = absent[origins[~is_new]], counts[origins[~is_new]]
    rows_counts[is_new] = totals[admitted]
    waiting = _waiting(history, hashes, totals, admitted, config)
    return Turnover(origins, admitted, History.of({"absent": rows_absent, "counts": rows_counts, **waiting}))


def _displaced(old: np.ndarray, new: np.ndarray, room: int) -> tuple[int, int]:
    """How many old ids leave and how many new ones enter, given their counts in this run, rising and falling.

    A new id takes a free row, or else that of an old one which it outnumbers.
    """
    excess, free = max(0, len(old) - room), max(0, room - len(old))
    duels = min(len(old) - excess, len(new) - free)
    won = int((new[free : free + duels] > old[excess : excess + duels]).sum())
    return excess + won, free + won


def _packed(kept: np.ndarray, rows: int) -> np.ndarray:
    """An id keeps its row if that still exists. Those beyond the end move into the first gaps."""
    origins = np.full(rows, -1, np.int32)
    staying, moving = np.split(kept, [kept.searchsorted(rows)])
    origins[staying] = staying
    origins[np.flatnonzero(origins < 0)[: len(moving)]] = moving
    return origins


def _waiting(
    history: History, hashes: np.ndarray | None, totals: np.ndarray, admitted: np.ndarray, config: FieldConfig
) -> dict[str, np.ndarray]:
    """The newcomers that got no row, and those of earlier runs that are still worth remembering."""
    if hashes is None:
        return dict.fromkeys(("waiting", "waiting_absent", "waiting_counts"), np.zeros(0, np.int64))
    earlier = ~np.isin(history.waiting, hashes) & (history.waiting_absent < (config.evict_after or np.inf) - 1)
    left_out = np.delete(np.arange(len(hashes)), admitted)
    keys = np.concatenate([history.waiting[earlier], hashes[left_out]])
    absent = np.concatenate([history.waiting_absent[earlier] + np.int32(1), np.zeros(len(left_out), np.int32)])
    counts = np.concatenate([history.waiting_counts[earlier], totals[left_out]])
    chosen = np.arange(len(keys))
    if config.max_size:
        chosen = np.lexsort((-counts, absent))[: _WAITING_FOR_EACH_ROW * config.max_size]
    chosen = chosen[keys[chosen].argsort()]
    return {"waiting": keys[chosen], "waiting_absent": absent[chosen], "waiting_counts": counts[chosen]}
