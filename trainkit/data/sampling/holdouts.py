"""Dividing data.train into training, validation and test samples. What has been trained on is never held out later."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainkit.config.data import Holdout
from trainkit.data import versions
from trainkit.data.encoding import Division
from trainkit.data.sampling import landmarks
from trainkit.data.sampling.order import choose
from trainkit.data.sources.files import FileSource
from trainkit.data.sources.source import Source
from trainkit.errors import TrainkitError, listing

log = logging.getLogger(__name__)

_PURPOSES = {"test": 2, "val": 3}  # of the random streams
_STEPS = {"test": 0x6A09E667F3BCC909, "val": 0x9E3779B97F4A7C15}  # √2 - 1 and the golden ratio, as parts of 2⁶⁴
_ROUNDS = 8  # after so many, the turns shift by one, or ids in steps of five would share one of five folds
_NOTED_GROUPS = 512
_NAMED_GROUPS = 8  # in the log
_LAST_NUMBER = r"(?s)^(?P<before>.*?)(?P<number>[0-9]{0,18})(?P<after>[^0-9]*)$"


@dataclass(frozen=True)
class Draw:
    """How data.train is divided. A split that is no part of it has None."""

    seed: int
    fraction: float
    val: Holdout | None
    test: Holdout | None

    @classmethod
    def of(cls, data: Mapping[str, Any], seed: int) -> "Draw":
        val, test = (Holdout.of(data[name], f"data.{name}") for name in ("val", "test"))
        return cls(0, data["fraction"], val, test).with_seed(seed)

    def with_seed(self, seed: int) -> "Draw":
        """Under cross-validation no seed applies, so that trials with different ones score the same samples."""
        has_folds = any(holdout.folds for holdout in self.holdouts.values())
        return Draw(0 if has_folds else seed, self.fraction, self.val, self.test)

    @property
    def holdouts(self) -> dict[str, Holdout]:
        """In the order in which they are taken."""
        return {name: holdout for name, holdout in (("test", self.test), ("val", self.val)) if holdout}

    def part_for(self, split: str, holdout: Holdout | None) -> str | None:
        """Which of its `holdouts` a split asks for. data.test may ask for the one that was validated on."""
        return next((name for name in (split, "val") if holdout and self.holdouts.get(name) == holdout), None)

    def describe(self) -> str:
        return " ".join(f"data.{name}={getattr(self, name) or 'null'}" for name in ("fraction", "val", "test"))


class Divider:
    """Takes one split out of data.train, and notes in `division` what a later run must know to keep to it."""

    def __init__(self, name: str, draw: Draw, division: Division, extending: bool) -> None:
        self._name, self._key, self._holdout = name, f"data.{name}", draw.holdouts[name]
        self._draw, self._division, self._extending = draw, division, extending
        self._recall()

    def _recall(self) -> None:
        if self._division.seed is not None:
            self._draw = self._draw.with_seed(self._division.seed)
        earlier = self._division.holdouts.get(self._name, {})
        self._is_known = earlier.get("holdout") == str(self._holdout)
        if self._extending and not self._is_known and "moved" in earlier and self._holdout.by is not None:
            raise TrainkitError(
                f"checkpoint.extend: {self._key} was {earlier['holdout']} and is {self._holdout}, which would hold out "
                "groups that have been trained on. Restore it, or give the split a file of its own."
            )
        self._record: dict[str, Any] = earlier if self._is_known else {"holdout": str(self._holdout)}

    def held_out(self, source: Source, whole: int) -> np.ndarray:
        """A mask of the samples to hold out. Its share is of `whole`, the count before any other split was taken."""
        holdout, samples = self._holdout, source.require_picking(self._key)
        share = holdout.share * whole / samples
        self._follow_the_weights(source)
        if holdout.by is not None:
            mask = self._named_groups(source, share)
        elif holdout.last:
            mask = np.arange(samples) >= samples - max(1, round(samples * share))
        elif source.reading.config.window.length:
            mask = self._consecutive_fold(samples)
        elif (related := source.related()) is not None:
            mask = self._related_samples(source, related)
        else:
            mask = self._single_samples(samples, share)
        if mask.all():
            raise TrainkitError(f"{self._key}={holdout} leaves none of {whole} samples to train on. Lower it.")
        if not mask.any():
            raise TrainkitError(f"{self._key}={holdout} has more folds than the {samples} samples. Use fewer.")
        if mask[self._trained(source)].any():
            raise self._leak(f"samples of {_origin(source)}")
        self._division.seed, self._division.holdouts[self._name] = self._draw.seed, self._record
        return mask

    def _follow_the_weights(self, source: Source) -> None:
        """A new run on data that its first weights were trained on divides it as their run did."""
        division = self._division
        if not division.inherited or self._draw.fraction < 1:
            return
        inherited, division.inherited = division.inherited, {}
        has_groups = str(self._holdout.by) in division.groups
        if len(self._trained(source)) or (has_groups and self._are_trained(*source.named_groups(f"{self._key}.by"))):
            log.info("checkpoint.weights were trained on this data, so it is split as it was then, whatever the seed.")
            division.seed, division.holdouts = inherited["seed"], inherited["holdouts"]
            self._recall()

    def _trained(self, source: Source) -> np.ndarray:
        """Some of its samples that the weights have been trained on, if there are any."""
        if not isinstance(source, FileSource) or not self._division.rows:
            return np.empty(0, np.int64)
        rows = landmarks.trained_rows(source.store, self._division, self._is_known and not self._extending)
        return np.flatnonzero(np.isin(source.in_store(), rows))

    def _are_trained(self, names: Any, numbers: np.ndarray) -> bool:
        """Whether the weights have been trained on any of these groups."""
        noted = landmarks.unpacked(self._division.groups.get(str(self._holdout.by), ""))
        return bool(len(noted)) and bool(np.isin(_hashes_of(names, numbers), noted).any())

    def _leak(self, what: str) -> TrainkitError:
        fix = "Use the split that their run had"
        if self._is_known and self._holdout.by is None:
            fix = "This split goes by the rows' places, so keep the old rows as they were and add new ones last"
        return TrainkitError(
            f"{self._key}={self._holdout} would hold out {what} that the weights have been trained on. {fix}, or give "
            f"{self._key} a file of its own."
        )

    def _consecutive_fold(self, samples: int) -> np.ndarray:
        holdout = self._holdout
        if not holdout.folds:
            raise TrainkitError(
                f"{self._key}={holdout} holds out rows at random, and the windows around them would be trained "
                f"on. Use {self._key}={{last:{holdout}}}, or {{fraction:{holdout},by:file}}."
            )
        if self._extending and self._is_known:
            raise TrainkitError(
                f"checkpoint.extend: each fold of {self._key}={holdout} is a stretch of the rows, which would move "
                "onto rows that have been trained on. Use {last: 0.1}, or give the split a file of its own."
            )
        return np.arange(samples) * holdout.folds // samples == holdout.fold

    def _single_samples(self, samples: int, share: float) -> np.ndarray:
        """The samples that each extension adds at the end are drawn from by themselves, so the others stay put."""
        draws, rest = [], samples
        for count, held in self._record.get("draws", []):
            if count > rest:
                break
            draws.append([count, held])
            rest -= count
        if rest:
            draws.append([rest, max(1, round(rest * share))])
        self._record["draws"] = draws
        return np.concatenate([self._drawn(count, held) for count, held in draws])

    def _drawn(self, count: int, held: int) -> np.ndarray:
        holdout, purpose = self._holdout, _PURPOSES[self._name]
        if holdout.folds:
            return np.random.default_rng([0, 0, 0, 0, purpose]).permutation(count) % holdout.folds == holdout.fold
        return choose(count, held / count, self._draw.seed, purpose)

    def _named_groups(self, source: Source, share: float) -> np.ndarray:
        holdout, setting, sides = self._holdout, f"{self._key}.by", None
        names, numbers = source.named_groups(setting)
        if (count := len(np.unique(numbers))) < (holdout.folds or 2):
            found = "one value" if count == 1 else f"{count} values"
            effect = "some folds would be empty" if holdout.folds else "no group can be held out"
            raise TrainkitError(
                f"{setting}={holdout.by} has only {found} in {_origin(source)}, so {effect}. "
                "Name a column that tells groups apart, or give data with more of them."
            )
        if self._division.draws_by_size and not holdout.folds and not self._is_known:
            held = versions.groups_drawn_by_size(source.groups(setting), share, self._draw.seed, _PURPOSES[self._name])
            sides = np.where(held, 0, 1)
        mask, by, val = self._whole_groups(names, numbers, sides), str(holdout.by), self._draw.val
        self._announce(_names_of(names, numbers[mask]), count)
        if self._extending and by != "file" and self._are_trained(names, numbers[mask]):  # each day has a part-0.csv
            raise self._leak(f"groups of {_origin(source)}")
        if self._name == "val" or not val or val.by != holdout.by:  # no more of these groups will be held out
            noted = landmarks.unpacked(self._division.groups.get(by, ""))
            trained = np.union1d(noted, _hashes_of(names, numbers[~mask]))
            self._division.groups[by] = landmarks.packed(trained[:_NOTED_GROUPS])
        return mask

    def _announce(self, held: Any, groups: int) -> None:
        names = listing(held[:_NAMED_GROUPS].to_pylist()) + (", ..." if len(held) > _NAMED_GROUPS else "")
        log.info(f"{self._key} holds out {len(held):,} of {groups:,} groups by {self._holdout.by}: {names}")

    def _related_samples(self, source: Source, related: np.ndarray) -> np.ndarray:
        from trainkit.data.ids import words

        names, numbers = words.distinct(related)
        if len(names) < (self._holdout.folds or 2):
            raise TrainkitError(
                f"{self._key}={self._holdout}: all samples of {_origin(source)} repeat "
                f"{'one' if len(names) == 1 else len(names)}, so any that were held out would be trained on too. "
                f"Give more varied data, or set {self._key}=null."
            )
        return self._whole_groups(names, numbers)

    def _whole_groups(self, names: Any, numbers: np.ndarray, given: np.ndarray | None = None) -> np.ndarray:
        """A group's side follows from its name alone, but for those that the record says were moved.

        `numbers` are the samples' places among the `names`, and `given` their sides, if those are settled already.
        """
        from trainkit.data.ids import words

        holdout = self._holdout
        used, firsts, numbers = np.unique(numbers, return_index=True, return_inverse=True)
        names = names.take(used)
        natural, ids = self._sides(names), words.hashes(names)
        if "moved" in self._record:
            sides = _with_moves(natural, ids, self._record["moved"])
        else:
            sides = _with_none_empty(natural, ids, holdout.folds or 2) if given is None else given[firsts]
            moved = np.flatnonzero(sides != natural)
            self._record["moved"] = dict(zip(map(str, ids[moved].tolist()), sides[moved].tolist(), strict=True))
        is_held = sides == holdout.fold
        if is_held.all() or not is_held.any():
            raise TrainkitError(
                f"{self._key}={holdout}: the {len(used)} groups of data.train are all on one side, and a group keeps "
                "its side once weights have been trained. Give more data, or give the split a file of its own."
            )
        return is_held[numbers]

    def _sides(self, names: Any) -> np.ndarray:
        """Each group's fold, from its name and the seed alone. Without folds, 0 is held out and 1 is trained on.

        Names that differ only in their last number, as p1, p2 and p3 do, are spread evenly, so even a few of them are
        divided as was asked: they take turns among the folds, or lie an irrational step apart on a circle.
        """
        folds = self._holdout.folds
        hashes, numbers = _stems_and_numbers(names, f"{self._draw.seed} {self._name}")
        if folds and self._name == "val":  # turns for both splits would coincide
            turns = hashes % folds + numbers + numbers // (_ROUNDS * folds)
            return (turns % folds).astype(np.int64)
        places = ((hashes + numbers * np.uint64(_STEPS[self._name])) >> np.uint64(11)) / 2.0**53
        if folds:
            return (places * folds).astype(np.int64)
        taken = self._draw.test.share if self._draw.test and self._name == "val" else 0
        return (places * (1 - taken) >= self._holdout.share).astype(np.int64)


def _origin(source: Source) -> str:
    return listing(source.reading.paths or ["data.train"], 3)


def _names_of(names: Any, numbers: np.ndarray) -> Any:
    return names.take(np.flatnonzero(np.bincount(numbers)))


def _hashes_of(names: Any, numbers: np.ndarray) -> np.ndarray:
    from trainkit.data.ids import words

    return words.hashes(_names_of(names, numbers))


def _stems_and_numbers(names: Any, salt: str) -> tuple[np.ndarray, np.ndarray]:
    """For each name, a hash of all but its last number, and that number."""
    import pyarrow as pa
    import pyarrow.compute as pc

    from trainkit.data.ids import words

    before, number, after = pc.extract_regex(names, _LAST_NUMBER).flatten()
    stems = pc.binary_join_element_wise(before, after, pa.scalar(f"\0{salt}\0", words.TEXT))
    return words.hashes(stems), pc.utf8_lpad(number, 1, "0").cast(pa.uint64()).to_numpy()


def _with_moves(sides: np.ndarray, ids: np.ndarray, moved: Mapping[str, int]) -> np.ndarray:
    sides = sides.copy()
    found = np.flatnonzero(np.isin(ids, np.fromiter(map(int, moved), np.uint64)))
    sides[found] = [moved[str(each)] for each in ids[found].tolist()]
    return sides


def _with_none_empty(sides: np.ndarray, ids: np.ndarray, count: int) -> np.ndarray:
    """Among very few groups a side may get none. It then takes one from the largest."""
    sides = sides.copy()
    for empty in np.setdiff1d(np.arange(count), sides):
        members = np.flatnonzero(sides == np.bincount(sides).argmax())
        sides[members[ids[members].argmin()]] = empty
    return sides
