"""From the ids of a category to rows of a table."""

import abc
import functools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainkit.config.data_schema import FieldConfig
from trainkit.data.files import one_file
from trainkit.data.ids import words as text
from trainkit.data.ids.history import History, Turnover, turn_over
from trainkit.data.ids.words import Labels, Words, mask
from trainkit.data.readers.tabular.text import TextFile, plain_newlines
from trainkit.errors import TrainkitError


class Coder(abc.ABC):
    padding: int  # the row that fills up a short list

    @abc.abstractmethod
    def __len__(self) -> int:
        """The rows that a table needs."""

    @abc.abstractmethod
    def rows_of(self, words: Words) -> np.ndarray: ...

    def encode(self, values: np.ndarray, labels: Labels | None) -> np.ndarray:
        if labels is None:
            words, places = text.distinct(values)
            return self.rows_of(words)[places]
        if self not in labels.rows:
            self.remember(labels, self.rows_of(labels.with_empty()))
        return labels.rows[self].take(labels.places(values))

    def remember(self, labels: Labels, rows: np.ndarray) -> None:
        labels.rows[self] = rows.astype(np.int32 if len(self) < 2**31 else np.int64)


class Hash(Coder):
    padding = 0

    def __init__(self, rows: int) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return self._rows

    def rows_of(self, words: Words) -> np.ndarray:
        return text.hashed(words, self._rows)


class Vocabulary(Coder):
    """Row `i` is `words[i]`. The row after the last is for values that training never saw."""

    def __init__(self, words: Words | list[str]) -> None:
        self.words: Words = pa.array(words, text.TEXT) if isinstance(words, list) else words
        self.unseen = self.padding = len(words)

    def __len__(self) -> int:
        return self.unseen + 1

    def rows_of(self, words: Words) -> np.ndarray:
        """Look ids up. One that is known only in its other spelling, 7.0 for 7 or the reverse, gets that row."""
        rows = self.exact_rows_of(words)
        if len(missing := np.flatnonzero(rows == self.unseen)):
            others = text.respelled(unseen := words.take(missing))
            differs = pc.not_equal(others, unseen)
            rows[missing[mask(differs)]] = self.exact_rows_of(others.filter(differs))
        return rows

    def padded(self, count: int) -> "Vocabulary":
        """With so many more ids, which are made up."""
        return Vocabulary(pa.concat_arrays([self.words, pa.array([f"\0{each}" for each in range(count)], text.TEXT)]))

    def exact_rows_of(self, words: Words) -> np.ndarray:
        if not self.unseen or not len(words):
            return np.full(len(words), self.unseen)
        hashes, rows = self._index
        wanted = text.hashes(words)
        order = wanted.argsort()  # searching in order stays in the processor's cache
        found = np.empty(len(words), np.int64)
        found[order] = rows.take(hashes.searchsorted(wanted[order]), mode="clip")
        return np.where(mask(pc.equal(self.words.take(found), words)), found, self.unseen)

    @functools.cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray]:
        """The words' hashes in order, and their rows: twelve bytes an id."""
        hashes = text.hashes(self.words)
        order = hashes.argsort()
        return hashes[order], order.astype(np.uint32)


def from_file(given: str, key: str, merges_spellings: bool) -> Vocabulary:
    """Read a vocabulary with one id a line, in row order."""
    path = one_file(given, key)
    blocks = map(plain_newlines, TextFile(path, fix=f"Save {key} as UTF-8.").blocks())
    lines = [pc.split_pattern(pa.array([block[:-1]], text.TEXT), "\n").flatten() for block in blocks]
    words = pc.utf8_trim_whitespace(pa.concat_arrays([pa.array([], text.TEXT), *lines]))
    filled = np.flatnonzero(pc.binary_length(words).to_numpy())
    if not len(filled):
        raise TrainkitError(f"{key}: {given} is empty. Write one id on each line.")
    words = words[: filled[-1] + 1]
    words = text.as_integers(words) if merges_spellings else words
    codes = words.dictionary_encode().indices.to_numpy()
    if len(repeats := np.flatnonzero(codes != np.arange(len(codes)))):
        raise TrainkitError(
            f"{key}: {given} has the id {words[repeats[0]].as_py()!r} on line {codes[repeats[0]] + 1} and again on "
            f"line {repeats[0] + 1}. Each line is a row, so remove one of them."
        )
    return Vocabulary(words)


class Tally:
    """Counts the ids of the training data, and makes their vocabulary."""

    def __init__(self, merges_spellings: bool) -> None:
        self._merges_spellings = merges_spellings
        self._dictionary, self._counts = text.Dictionary(), np.zeros(0, np.int64)
        self._labels: Labels | None = None  # ids that come as codes are counted as codes
        self._by_code, self._is_one_table = np.zeros(0, np.int64), True

    def add(self, values: np.ndarray, labels: Labels | None) -> None:
        if labels is None:
            words, places = text.distinct(values)
            self._add_words(words, np.bincount(places.reshape(-1), minlength=len(words)))
            return
        if labels is not self._labels:
            self._leave_labels()
            self._labels, self._by_code = labels, np.zeros(labels.count + 1, np.int64)
        np.add.at(self._by_code, labels.places(values).reshape(-1).astype(np.intp), 1)

    def _leave_labels(self) -> None:
        if self._labels:
            used = np.flatnonzero(self._by_code)
            self._add_words(self._labels.with_empty().take(used), self._by_code[used])

    def _add_words(self, words: Words, counts: np.ndarray) -> None:
        def count(codes: np.ndarray) -> None:
            if added := len(self._dictionary.words) - len(self._counts):
                self._counts = np.pad(self._counts, (0, added))
            np.add.at(self._counts, codes, counts)

        self._is_one_table = False
        self._dictionary.add(text.as_integers(words) if self._merges_spellings else words, count)

    def vocabulary(
        self, config: FieldConfig, old: Vocabulary | None, history: History | None
    ) -> tuple[Vocabulary, Turnover]:
        """What the counted ids make of the `old` vocabulary. New ids take their rows in sorted order."""
        labels = self._labels if self._is_one_table and self._labels and self._labels.is_sorted else None
        words, counts = (labels.load(), self._by_code[:-1]) if labels else self._sorted()
        old = old or Vocabulary([])
        rows = old.rows_of(words)
        seen = np.bincount(rows, counts, len(old)).astype(np.int64)[:-1]
        new = np.flatnonzero((rows == old.unseen) & (counts > 0))
        newcomers = _taken(words, new)
        hashes = text.hashes(newcomers).view(np.int64) if (config.min_count or 1) > 1 else None
        history = history or History.of_counts(np.ones(old.unseen, np.int32))
        turnover = turn_over(history, seen, counts[new], hashes, config)

        sources, is_new = turnover.origins.copy(), turnover.origins < 0
        sources[is_new] = old.unseen + np.arange(len(turnover.admitted))
        added = _taken(newcomers, turnover.admitted)
        vocabulary = Vocabulary(pa.concat_arrays([old.words, added]).take(sources) if old.unseen else added)
        if labels and not pc.any(pc.ends_with(words, ".0")).as_py():  # spares looking every word up
            destinations = np.full(len(old), vocabulary.unseen)
            destinations[turnover.origins[~is_new]] = np.flatnonzero(~is_new)
            rows = destinations[rows]
            rows[new[turnover.admitted]] = np.flatnonzero(is_new)
            vocabulary.remember(labels, rows)
        return vocabulary, turnover

    def history(self, listed: Vocabulary, earlier: History | None) -> History:
        """For the ids of a vocabulary file, to which ids may have been appended."""
        words, counts = self._sorted()
        seen = np.bincount(listed.rows_of(words), counts, len(listed)).astype(np.int64)[:-1]
        if earlier:
            seen[: len(earlier.counts)] += earlier.counts
        return History.of_counts(seen)

    def _sorted(self) -> tuple[Words, np.ndarray]:
        self._leave_labels()
        self._dictionary.flush()
        order = text.in_order(self._dictionary.words)
        return self._dictionary.words.take(order), self._counts[order]


def _taken(words: Words, rising: np.ndarray) -> Words:
    """Without a copy, if that is all of them."""
    return words if len(rising) == len(words) else words.take(rising)
