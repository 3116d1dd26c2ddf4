"""What is learnt from the training data and kept with the weights: vocabularies, statistics and types."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from trainkit.errors import TrainkitError, suggest

if TYPE_CHECKING:  # Arrow is imported only where there are categories or tables
    from trainkit.data.ids.vocabularies import Coder, Vocabulary

Arrays = dict[str, np.ndarray]
# How files are turned into values. Weights keep the version that they were trained with. In version 1, each line end
# inside a CSV's cell became \n.
READER_VERSION = 2
_INLINE = 4096  # bytes; a larger vocabulary gets a file of its own


@dataclass
class Encoding:
    coders: dict[str, Coder] = field(default_factory=dict)  # by field; those that share one have the same object
    statistics: dict[str, dict[str, Any]] = field(default_factory=dict)  # mean and std
    widths: dict[str, int] = field(default_factory=dict)  # numbers in a sample, for each numeric field
    floats: list[str] = field(default_factory=list)  # fields that stay floats even where a file has whole numbers
    reader_version: int = READER_VERSION

    @property
    def vocabularies(self) -> dict[str, Vocabulary]:
        """The vocabulary of each category field that is not hashed."""
        return {name: each for name, each in self.coders.items() if hasattr(each, "words")}  # type: ignore[misc]

    def vocab(self, name: str) -> int | dict[str, int]:
        sizes = {each: len(coder) for each, coder in self.coders.items()}
        if name and name not in sizes:
            raise TrainkitError(
                f"${{vocab:{name}}} needs data.fields.{name}.category=true. {suggest(name, sizes, 'category fields')}"
            )
        return sizes[name] if name else sizes

    def ids(self, name: str) -> Any:
        if name not in self.vocabularies:
            raise TrainkitError(
                f"${{ids:{name}}} names no vocabulary. {suggest(name, self.vocabularies, 'fields with one')}"
            )
        return self.vocabularies[name].words

    def width(self, name: str, unused: list[Any]) -> int:
        if name and name not in self.widths:
            raise TrainkitError(
                f"${{width:{name}}} names no numeric field. {suggest(name, self.widths, 'numeric fields')}"
            )
        return self.widths[name] if name else sum(width for each, width in self.widths.items() if each not in unused)

    def to_json(self, store: Callable[[object, Callable[[], Arrays]], Any]) -> dict[str, Any]:
        """`store` is given each large vocabulary, and a function for its arrays. What it returns stands in for it."""

        def entry(vocabulary: Vocabulary) -> Any:
            from trainkit.data.ids.words import to_arrays

            if vocabulary.words.nbytes < _INLINE:
                return vocabulary.words.to_pylist()
            return store(vocabulary, lambda: to_arrays(vocabulary.words))

        listed = {name: entry(each) for name, each in self.vocabularies.items()}
        saved: dict[str, Any] = {
            "vocabularies": listed,
            "statistics": self.statistics,
            "widths": self.widths,
            "floats": self.floats,
        }
        saved["reader_version"] = self.reader_version
        if hashes := {name: len(each) for name, each in self.coders.items() if name not in listed}:
            saved |= {"hashes": hashes, "order": list(self.coders)}
        return saved

    @classmethod
    def from_json(cls, saved: dict[str, Any], load: Callable[[str], Arrays]) -> Encoding:
        coders: dict[str, Coder] = {}
        stored: dict[str, Coder] = {}
        for name in saved.get("order", saved["vocabularies"]):
            from trainkit.data.ids.vocabularies import Hash, Vocabulary
            from trainkit.data.ids.words import from_arrays

            entry = saved["vocabularies"].get(name)
            if isinstance(entry, dict):
                file = entry["file"]
                coders[name] = stored[file] = stored.get(file) or Vocabulary(from_arrays(**load(file)))
            else:
                coders[name] = Hash(saved["hashes"][name]) if entry is None else Vocabulary(entry)
        return cls(coders, saved["statistics"], saved["widths"], saved["floats"], saved.get("reader_version", 1))
