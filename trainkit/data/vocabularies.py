"""What is learnt from the training data and kept with the weights: vocabularies, statistics and types."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainkit.errors import TrainkitError, suggest


class Vocabulary:
    """Row `i` is `words[i]`. The row after the last is for values that training never saw."""

    def __init__(self, words: Iterable[str] = (), growing: bool = False) -> None:
        self.rows = {word: row for row, word in enumerate(words)}
        self.growing = growing
        self._by_code: tuple[Any, np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self.rows) + 1

    def sorted(self) -> "Vocabulary":
        """Numbers in their order, then other words in theirs."""
        return Vocabulary(
            sorted(self.rows, key=lambda word: (0, int(word), word) if word.isdecimal() else (1, 0, word))
        )

    def encode(self, values: np.ndarray, labels: Sequence[str] | dict[int, str] | None) -> np.ndarray:
        if (
            isinstance(labels, list)
            and not self.growing
            and values.size
            and 0 <= values.min() <= values.max() < len(labels)
        ):
            cached = self._by_code
            if cached is None or cached[0] is not labels:
                cached = self._by_code = labels, self._rows_of(labels)
            return cached[1][values]
        distinct, places = np.unique(values, return_inverse=True)
        return self._rows_of([_word(value, labels) for value in distinct.tolist()])[places].reshape(values.shape)

    def _rows_of(self, words: Sequence[str]) -> np.ndarray:
        if self.growing:
            return np.array([self.rows.setdefault(word, len(self.rows)) for word in words], np.int64)
        return np.array([self.rows.get(word, len(self.rows)) for word in words], np.int64)


def _word(value: Any, labels: Sequence[str] | dict[int, str] | None) -> str:
    if isinstance(labels, dict):
        return labels.get(value, str(value))
    if labels is not None:
        return labels[value] if 0 <= value < len(labels) else ""
    if isinstance(value, float):
        return "" if value != value else str(int(value) if value.is_integer() else value)
    return str(value).lower() if isinstance(value, bool) else str(value)


@dataclass
class Encoding:
    vocabularies: dict[str, Vocabulary] = field(default_factory=dict)
    statistics: dict[str, dict[str, Any]] = field(default_factory=dict)  # mean and std
    widths: dict[str, int] = field(default_factory=dict)  # numbers in a row, for each numeric field
    floats: list[str] = field(default_factory=list)  # fields that stay floats even where a file has whole numbers

    def vocab(self, name: str) -> int | dict[str, int]:
        sizes = {each: len(vocabulary) for each, vocabulary in self.vocabularies.items()}
        if name and name not in sizes:
            raise TrainkitError(
                f"${{vocab:{name}}} needs data.fields.{name}.category=true. {suggest(name, sizes, 'category fields')}"
            )
        return sizes[name] if name else sizes

    def width(self, name: str, target: object) -> int:
        if name and name not in self.widths:
            raise TrainkitError(
                f"${{width:{name}}} names no numeric field. {suggest(name, self.widths, 'numeric fields')}"
            )
        return self.widths[name] if name else sum(width for each, width in self.widths.items() if each != target)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"vocabularies": {name: list(each.rows) for name, each in self.vocabularies.items()}}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Encoding":
        vocabularies = {name: Vocabulary(words) for name, words in saved["vocabularies"].items()}
        return cls(vocabularies, saved["statistics"], saved["widths"], saved["floats"])
