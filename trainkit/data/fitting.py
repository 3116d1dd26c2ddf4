"""Learning an encoding from the training data. What came from a checkpoint stays as it is, unless it is extended."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from trainkit.config.data import Fields
from trainkit.config.data_schema import FieldConfig
from trainkit.data.encoding import Encoding
from trainkit.data.sources.arrays import ArraySource
from trainkit.data.stores.fields import Field
from trainkit.data.stores.parts import PartStore
from trainkit.errors import TrainkitError

log = logging.getLogger(__name__)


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
        if config.hash:
            from trainkit.data.ids.vocabularies import Hash

            encoding.coders[name] = Hash(config.hash)
        elif config.vocabulary and config.owner(name) == name:
            _take_file(name, config.vocabulary, encoding, extending)
    _share(fields, encoding)


def _take_file(name: str, path: str, encoding: Encoding, extending: bool) -> None:
    from trainkit.data.ids.vocabularies import from_file

    key, old = f"data.fields.{name}.vocabulary", encoding.vocabularies.get(name)
    try:
        listed = from_file(path, key)
    except TrainkitError:
        if old and not extending:  # the weights have their own ids, as where a trained model is served
            return
        raise
    if old and extending and not listed.words[: old.unseen].equals(old.words):
        raise TrainkitError(
            f"{key}: {path} does not start with the {old.unseen:,} ids that the weights were trained with, so they "
            "would get other rows. Add new ids at its end."
        )
    if not old or extending:
        encoding.coders[name] = listed
    elif not listed.words.equals(old.words):
        log.warning(f"{key}: {path} has changed, and the weights' own ids are used. To add ids, use checkpoint.extend.")


def _share(fields: Fields, encoding: Encoding) -> None:
    for name, config in fields.items():
        if isinstance(config.category, str) and config.category in encoding.coders:
            encoding.coders[name] = encoding.coders[config.category]


def fit(source: ArraySource, store: PartStore, extending: bool) -> None:
    """Add to the encoding of the source's `store` what it lacks."""
    encoding, fields, numeric = store.encoding, store.fields, _numeric(store.fields)
    encoding.floats = [name for name, field in numeric.items() if field.dtype.kind == "f"]
    by_owner = defaultdict(list)
    for name, field in fields.items():
        if field.is_category:
            by_owner[field.config.owner(name)].append(name)
    for owner, names in by_owner.items():
        config = fields[owner].config if owner in fields else FieldConfig()
        if not (config.hash or config.vocabulary) and (extending or owner not in encoding.coders):
            _count_ids(source, store, names, owner, config)
    _share({name: field.config for name, field in fields.items()}, encoding)
    scaled = [name for name, field in numeric.items() if field.config.standardize and name not in encoding.statistics]
    if scaled:
        _measure(source, scaled, encoding)


def note_widths(fields: Mapping[str, Field], encoding: Encoding) -> None:
    encoding.widths |= {name: math.prod(field.shape) for name, field in _numeric(fields).items()}


def _numeric(fields: Mapping[str, Field]) -> dict[str, Field]:
    return {name: field for name, field in fields.items() if field.kind != "text" and not field.is_category}


def _count_ids(source: ArraySource, store: PartStore, names: list[str], owner: str, config: FieldConfig) -> None:
    from trainkit.data.ids.vocabularies import Tally

    tally, old = Tally(), store.encoding.vocabularies.get(owner)
    for name in names:
        for samples in source.runs_of([name]):
            for _, values, labels in store.stored(source.in_store(samples), name):
                tally.add(values, labels)
    store.encoding.coders[owner] = vocabulary = tally.vocabulary(config, old)
    if old:
        log.info(f"data.fields.{owner}: {len(vocabulary) - len(old):,} new ids follow the {old.unseen:,} old ones.")


def _measure(source: ArraySource, names: list[str], encoding: Encoding) -> None:
    moments = {name: _Moments() for name in names}
    for rows in source.scan(names):
        for name, values in rows.items():
            if values.dtype == object and len(values):
                values = np.concatenate([each.reshape(-1) for each in values])
            if len(values):
                moments[name].add(values if values.ndim == 2 else values.reshape(-1, 1))
    encoding.statistics |= {name: each.result() for name, each in moments.items()}


class _Moments:
    """Mean and deviation by column, summed around the first row so that large offsets cost no precision."""

    def __init__(self) -> None:
        self.count = 0
        self.origin = self.sum = self.squares = np.zeros(1)

    def add(self, values: np.ndarray) -> None:
        if not self.count:
            self.origin = values[0].astype(np.float64)
        shifted = values - self.origin
        self.count = self.count + len(values)
        self.sum = self.sum + shifted.sum(0)
        self.squares = self.squares + (shifted**2).sum(0)

    def result(self) -> dict[str, list[float]]:
        mean = self.sum / max(self.count, 1)
        deviation = np.sqrt(np.maximum(self.squares / max(self.count, 1) - mean**2, 0))
        return {"mean": (self.origin + mean).tolist(), "std": np.where(deviation > 0, deviation, 1).tolist()}
