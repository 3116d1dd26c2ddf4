"""Telling how many of a split's ids have no row of their own, and why that may be."""

import logging

import numpy as np
import pyarrow as pa

from trainkit.data.ids import words
from trainkit.data.ids.vocabularies import Vocabulary
from trainkit.data.sources.arrays import ArraySource
from trainkit.data.stores.fields import Field
from trainkit.data.stores.parts import PartStore

log = logging.getLogger(__name__)

_MOST_ROWS, _MOST_FILES, _MOST_BYTES = 1 << 18, 256, 64 << 20  # that are looked at
_RUNS = 16
_LARGE = 0.25
_WORTH_EXTENDING = 0.02


def report(source: ArraySource, store: PartStore, from_weights: bool) -> None:
    """Log each category's share of unseen ids. `from_weights` says that checkpoint.weights gave the vocabularies."""
    key, shares = source.reading.key, []
    for name, vocabulary in store.encoding.vocabularies.items():
        if not (field := store.fields.get(name)) or not field.is_category:
            continue
        samples, total, unseen, example = _some(source, field), 0, 0, ""
        for _, values, labels in store.stored(source.in_store(samples), name):
            missing = values[vocabulary.encode(values, labels) == vocabulary.unseen]
            if len(missing) and not unseen:
                example = words.distinct(missing[:1], labels)[0][0].as_py()
            total, unseen = total + len(values), unseen + len(missing)
        share = unseen / max(total, 1)
        shares.append(f"{name} {'about ' * (len(samples) < source.samples)}{_percent(share)}")
        config = store.fields.get(field.config.owner(name), field).config
        is_cut = bool(config.min_count or config.max_size or config.vocabulary)
        if share >= (_WORTH_EXTENDING if from_weights and not is_cut else _LARGE):
            log.warning(
                f"{key}: {_percent(share)} of the values of {name} are not in its vocabulary, such as "
                f"{example[:60]!r}, so they all get one row. {_likely_cause(example, vocabulary, is_cut, from_weights)}"
            )
    if shares:
        log.info(f"{key}: unseen values: {', '.join(shares)}")


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 or not share else f"{100 * share:.2g}%"


def _some(source: ArraySource, field: Field) -> np.ndarray:
    most = _MOST_FILES if source.store.starts is None else _MOST_ROWS
    most = max(_RUNS, min(most, _MOST_BYTES // max(1, field.row_bytes)))
    if source.samples <= most:
        return np.arange(source.samples)
    starts = np.linspace(0, source.samples - most // _RUNS, _RUNS, dtype=np.int64)
    return (starts[:, None] + np.arange(most // _RUNS)).reshape(-1)


def _likely_cause(example: str, vocabulary: Vocabulary, is_cut: bool, from_weights: bool) -> str:
    bare = example.strip(" '\"")
    spellings = [bare, bare.lower(), bare.upper(), bare.title(), bare.lstrip("0"), *map(bare.zfill, range(2, 21))]
    rows = vocabulary.rows_of(pa.array(spellings, words.TEXT))
    if len(known := rows[rows != vocabulary.unseen]):
        return f"The vocabulary has {vocabulary.words[known[0]].as_py()!r}, so the files may spell ids differently."
    if from_weights:
        return "To give new ids rows of their own, use checkpoint.extend in place of checkpoint.weights."
    if is_cut:
        return "The field's min_count, max_size or vocabulary may leave out too many."
    return "They may be new since the training data, or come from another column than there."
