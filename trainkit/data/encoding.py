"""What is learnt from the training data and kept with the weights: vocabularies, statistics, units and splits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from trainkit.data import versions
from trainkit.data.ids.history import History
from trainkit.errors import TrainkitError, suggest

if TYPE_CHECKING:  # Arrow is imported only where there are categories or tables
    from trainkit.data.ids.vocabularies import Coder, Vocabulary

Arrays = dict[str, np.ndarray]
_INLINE = 4096  # bytes; a larger vocabulary or history gets a file of its own
_PLAIN = "statistics", "widths", "floats", "reader_version", "run_version", "facts", "binary", "tensors", "untrained"


@dataclass
class Division:
    """How data.train was divided, so that no later run holds out what has been trained on."""

    seed: int | None = None
    file_order: Literal["name", "natural"] = "natural"
    holdouts: dict[str, dict[str, Any]] = field(default_factory=dict)  # by split: what its `Divider` noted
    series: dict[str, str | int] = field(default_factory=dict)  # by setting: the column that its groups came from
    draws_by_size: bool = False  # an earlier release drew the groups, and noted nothing
    rows: list[dict[str, Any]] = field(default_factory=list)  # by run: the `landmarks` of its data
    groups: dict[str, str] = field(default_factory=dict)  # by column: hashes of some groups that were trained on
    inherited: dict[str, Any] = field(default_factory=dict)  # the seed and holdouts of `checkpoint.weights`

    def for_a_new_run(self) -> Division:
        """It divides its data anew, by its own seed, unless that is data that the weights were trained on."""
        inherited = {} if self.seed is None else {"seed": self.seed, "holdouts": self.holdouts}
        return Division(rows=self.rows, groups=self.groups, inherited=inherited)


@dataclass
class Encoding:
    coders: dict[str, Coder] = field(default_factory=dict)  # by field; those that share one have the same object
    statistics: dict[str, dict[str, Any]] = field(default_factory=dict)  # mean and std
    widths: dict[str, int] = field(default_factory=dict)  # numbers in a sample, for each numeric field
    floats: list[str] = field(default_factory=list)  # fields that stay floats even where a file has whole numbers
    reader_version: int = versions.VERSION
    run_version: int = versions.VERSION
    facts: dict[str, dict[str, str]] = field(default_factory=dict)  # by column: its units, coordinates or genes
    binary: dict[str, str] = field(default_factory=dict)  # by a binary loss's target: "logits" or "probabilities"
    division: Division = field(default_factory=Division)
    histories: dict[str, History] = field(default_factory=dict)  # by each field with a vocabulary of its own
    tensors: dict[str, str] = field(default_factory=dict)  # the field of each tensor that has a row for each id
    untrained: list[str] = field(default_factory=list)  # those of them whose unseen row training has not reached
    origins: dict[str, np.ndarray] = field(default_factory=dict)  # see `note_origins`; not saved
    witnesses: dict[tuple[str, str], str] = field(default_factory=dict)  # where this run first saw a fact; not saved

    @property
    def rules(self) -> versions.Rules:
        return versions.rules_of(self.reader_version, self.run_version)

    def for_a_new_run(self) -> Encoding:
        """What a run takes over if it only starts from these weights."""
        return replace(self, run_version=versions.VERSION, division=self.division.for_a_new_run())

    @property
    def vocabularies(self) -> dict[str, Vocabulary]:
        """The vocabulary of each category field that is not hashed."""
        return {name: each for name, each in self.coders.items() if hasattr(each, "words")}  # type: ignore[misc]

    def note_origins(self, name: str, origins: np.ndarray, old_ids: int) -> None:
        """After extending a vocabulary: the row that each of its ids had, or -1. The unseen row is added here."""
        if not np.array_equal(origins, np.arange(old_ids)):
            self.origins[name] = np.append(origins, origins.dtype.type(old_ids))

    def trained_rows(self, tensor: str) -> np.ndarray:
        """A mask of the rows whose ids the training data has had. A vocabulary file may list many others."""
        field = self.tensors[tensor]
        history, ids = self.histories.get(field), self.vocabularies[field].unseen
        return np.append(history.counts > 0 if history and history.counts.any() else np.ones(ids, bool), False)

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
        """`store` is given each large vocabulary or history, with a function for its arrays, and returns its entry."""

        def entry(vocabulary: Vocabulary) -> Any:
            from trainkit.data.ids.words import to_arrays

            if vocabulary.words.nbytes < _INLINE:
                return vocabulary.words.to_pylist()
            return store(vocabulary, lambda: to_arrays(vocabulary.words))

        def history_entry(history: History) -> Any:
            if sum(each.nbytes for each in history.arrays().values()) < _INLINE:
                return {name: each.tolist() for name, each in history.arrays().items()}
            return store(history, history.arrays)

        listed = {name: entry(each) for name, each in self.vocabularies.items()}
        saved: dict[str, Any] = {
            "vocabularies": listed,
            **{key: getattr(self, key) for key in _PLAIN},
            "division": asdict(self.division),
        }
        if self.histories:
            saved["histories"] = {name: history_entry(each) for name, each in self.histories.items()}
        if hashes := {name: len(each) for name, each in self.coders.items() if name not in listed}:
            saved |= {"hashes": hashes, "order": list(self.coders)}
        return saved

    @classmethod
    def from_json(cls, saved: dict[str, Any], load: Callable[[str], Arrays]) -> Encoding:
        saved = versions.upgraded(saved)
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
        plain = {key: saved[key] for key in _PLAIN if key in saved}
        histories = {
            name: History.of(load(each["file"]) if "file" in each else each)
            for name, each in saved.get("histories", {}).items()
        }
        return cls(coders, histories=histories, division=Division(**saved.get("division", {})), **plain)
