"""Learning an encoding from the training data. What came from a checkpoint stays as it is, unless it is extended."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from trainkit.config.data import Fields
from trainkit.config.data_schema import FieldConfig
from trainkit.data.encoding import Encoding
from trainkit.data.sampling import landmarks
from trainkit.data.sources.arrays import ArraySource
from trainkit.data.stores.fields import Field
from trainkit.data.stores.parts import PartStore
from trainkit.data.stores.scaling import Moments
from trainkit.errors import TrainkitError

if TYPE_CHECKING:
    from trainkit.data.ids.vocabularies import Tally, Vocabulary

log = logging.getLogger(__name__)

_MOST_LABELS = 1000  # more are ids, whose order means nothing
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_ANSWERS = {"false", "no", "off", "f", "n", "neg", "negative", "true", "yes", "on", "t", "y", "pos", "positive"}


def take_from_config(fields: Fields, encoding: Encoding, extending: bool) -> None:
    """Add the hashes and the vocabulary files to the encoding. They need no data."""
    known, vocabularies = dict(encoding.coders), encoding.vocabularies
    for name, config in fields.items():
        had = len(known[name]) if name in known and name not in vocabularies else None
        if name in known and config.is_category and had != config.hash:
            raise TrainkitError(
                f"data.fields.{name}.hash is {config.hash or 'null'}, but the weights were trained with "
                f"{had or 'null'}, so ids would get other rows. Restore it."
            )
        if config.standardize == "sample" and name in encoding.statistics:
            raise TrainkitError(
                f"data.fields.{name}.standardize is sample, but the weights were trained with true. Restore it."
            )
        if config.hash and name in encoding.binary and encoding.rules.refuses:
            raise TrainkitError(f"data.fields.{name} is the target of a binary loss. Set category: true, not hash.")
        if config.hash:
            from trainkit.data.ids.vocabularies import Hash

            encoding.coders[name] = Hash(config.hash)
        elif config.vocabulary and config.owner(name) == name:
            _take_file(name, config, encoding, extending)
        if config.positive is not None and name in encoding.vocabularies:
            _require_two_labels(name, config, encoding, is_trained=name in known)
    _share(fields, encoding)


def _take_file(name: str, config: FieldConfig, encoding: Encoding, extending: bool) -> None:
    from trainkit.data.ids.vocabularies import from_file

    key, old = f"data.fields.{name}.vocabulary", encoding.vocabularies.get(name)
    path = config.vocabulary or ""
    try:
        listed = from_file(path, key, encoding.rules.merges_spellings)
    except TrainkitError:
        if old and not extending:  # the weights have their own ids, as where a trained model is served
            return
        raise
    if old and config.positive is not None and listed.words.equals(old.words[::-1]):
        return
    if old and extending and not listed.words[: old.unseen].equals(old.words):
        raise TrainkitError(
            f"{key}: {path} does not start with the {old.unseen:,} ids that the weights were trained with, so they "
            "would get other rows. Add new ids at its end."
        )
    if old and extending:
        rows = np.arange(listed.unseen)
        encoding.note_origins(name, np.where(rows < old.unseen, rows, -1), old.unseen)
    if not old or extending:
        encoding.coders[name] = listed
    elif not listed.words.equals(old.words):
        log.warning(f"{key}: {path} has changed, and the weights' own ids are used. To add ids, use checkpoint.extend.")


def _require_two_labels(name: str, config: FieldConfig, encoding: Encoding, is_trained: bool) -> None:
    from trainkit.data.ids.labels import two_labels

    encoding.coders[name] = two_labels(name, config, encoding.vocabularies[name], is_trained)


def _share(fields: Fields, encoding: Encoding) -> None:
    for name, config in fields.items():
        if isinstance(config.category, str) and config.category in encoding.coders:
            encoding.coders[name] = encoding.coders[config.category]


def fit(source: ArraySource, store: PartStore, extending: bool) -> None:
    """Add to the encoding of the source's `store` what it lacks."""
    encoding, fields, numeric = store.encoding, store.fields, _numeric(store.fields)
    if encoding.rules.refuses:
        _require_room_for_lengths(store)
    encoding.floats = [name for name, field in numeric.items() if field.dtype.kind == "f"]
    by_owner, trained = defaultdict(list), set(encoding.coders)
    for name, field in fields.items():
        if field.is_category:
            by_owner[field.config.owner(name)].append(name)
    for owner, names in by_owner.items():
        config = fields[owner].config if owner in fields else FieldConfig()
        if not (config.hash or config.vocabulary) and (extending or owner not in encoding.coders):
            _make_vocabulary(_tally(source, store, names), encoding, owner, config)
        elif config.vocabulary and (extending or owner not in encoding.histories):
            listed, earlier = encoding.vocabularies[owner], encoding.histories.get(owner)
            encoding.histories[owner] = _tally(source, store, names).history(listed, earlier)
    data = store.config
    may_recode = data.transform or data.augment or data.collate  # as to one-hot targets, of any number of labels
    for name, field in fields.items():
        is_binary = name in encoding.binary and encoding.rules.refuses and not may_recode
        if name in encoding.vocabularies and (is_binary or field.config.positive is not None):
            _require_two_labels(name, field.config, encoding, name in trained)
    _share({name: field.config for name, field in fields.items()}, encoding)
    for name, field in numeric.items():
        is_single = field.kind == "number" and math.prod(field.shape) == 1 and not data.window.length
        if field.config.standardize == "sample" and is_single:
            raise TrainkitError(
                f"data.fields.{name} is one number in a sample, which has no deviation. Set standardize=true."
            )
    scaled = [name for name, field in numeric.items() if field.config.standardize is True]
    if scaled := [name for name in scaled if name not in encoding.statistics]:
        encoding.statistics |= _measure(ArraySource(store.unscaled(scaled), source.reading, source.chosen), scaled)
    landmarks.note(store, source.chosen, encoding.division)


def _require_room_for_lengths(store: PartStore) -> None:
    data, fields = store.config, store.fields
    for name, field in fields.items():
        is_cut = data.patch.size and (name in data.patch.fields or not data.patch.fields)
        is_padded = field.kind == "ragged" or (field.kind == "varying" and not is_cut)
        if is_padded and not data.collate and f"{name}_lengths" in fields:
            raise TrainkitError(
                f"{name} is padded, so a batch has its lengths as {name}_lengths, but that is also a field of "
                f"data.train. Leave that out of data.fields, or give it another name, as in own: {name}_lengths."
            )


def note_widths(fields: Mapping[str, Field], encoding: Encoding) -> None:
    encoding.widths |= {name: math.prod(field.shape) for name, field in _numeric(fields).items()}


def _numeric(fields: Mapping[str, Field]) -> dict[str, Field]:
    return {name: field for name, field in fields.items() if field.kind != "text" and not field.is_category}


def _tally(source: ArraySource, store: PartStore, names: list[str]) -> "Tally":
    from trainkit.data.ids.vocabularies import Tally

    tally = Tally(store.encoding.rules.merges_spellings)
    for name in names:
        for samples in source.runs_of([name]):
            for _, values, labels in store.stored(source.in_store(samples), name):
                tally.add(values, labels)
    return tally


def _make_vocabulary(tally: "Tally", encoding: Encoding, owner: str, config: FieldConfig) -> None:
    old = encoding.vocabularies.get(owner)
    encoding.coders[owner], turnover = tally.vocabulary(config, old, encoding.histories.get(owner))
    if not old and encoding.rules.refuses and (owner in encoding.binary or not config.is_limited):
        encoding.coders[owner] = _in_order_of_meaning(encoding.vocabularies[owner])
    if old or config.is_limited:
        encoding.histories[owner] = turnover.history
    if old:
        encoding.note_origins(owner, turnover.origins, old.unseen)
        added = len(turnover.admitted)
        kept = len(turnover.origins) - added
        log.info(f"data.fields.{owner}: {added:,} ids added, {kept:,} kept and {old.unseen - kept:,} dropped.")


def _in_order_of_meaning(vocabulary: "Vocabulary") -> "Vocabulary":
    """Labels that are all numbers go by their value, and no comes before Yes. The last of two is the positive one."""
    from trainkit.data.ids.vocabularies import Vocabulary

    labels = vocabulary.words.to_pylist() if vocabulary.unseen <= _MOST_LABELS else []
    ordered = labels
    if all(map(_NUMBER.fullmatch, labels)):
        ordered = sorted(labels, key=float)
    elif _ANSWERS.issuperset(map(str.lower, labels)):
        ordered = sorted(labels, key=str.lower)
    return vocabulary if ordered == labels else Vocabulary(ordered)


def _measure(source: ArraySource, names: list[str]) -> dict[str, dict[str, list[float]]]:
    """Each field's mean and deviation. Lists that all have one length are vectors, with those for each column."""
    overall, by_column = defaultdict[str, Moments](Moments), defaultdict[str, Moments](Moments)
    lengths: dict[str, set[int]] = defaultdict(set)
    for rows in source.scan(names):
        for name, values in rows.items():
            field = source.fields[name]
            if field.kind == "varying":
                for array in values:
                    overall[name].add(array.reshape(1, field.blocks(), -1))
            elif field.kind == "number" and len(values):
                overall[name].add(values.reshape(len(values), field.blocks(), -1))
            elif len(values) and len(flat := np.concatenate(values)):
                lengths[name] |= set(filter(None, map(len, values)))
                overall[name].add(flat.reshape(-1, 1, 1))
                if len(lengths[name]) == 1:
                    by_column[name].add(flat.reshape(-1, *lengths[name], 1))
    return {name: (by_column if len(lengths[name]) == 1 else overall)[name].scale().to_json() for name in names}
