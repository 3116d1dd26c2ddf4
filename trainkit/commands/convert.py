"""`command=convert`: data.train as contiguous datasets of one HDF5 file."""

import dataclasses
import json
import logging
import math
import re
from collections.abc import Collection
from typing import Any

import h5py
import numpy as np

from trainkit.assemble.context import Context
from trainkit.base.console import Progress
from trainkit.config.data_schema import FieldConfig, PatchConfig, WindowConfig
from trainkit.data.readers.hdf5.parts import FACTS, RENAMED, SOURCE_KEYS, VOCABULARIES
from trainkit.data.splits import Splits
from trainkit.data.stores.columns import count_of, objects
from trainkit.errors import TrainkitError
from trainkit.outputs import protection
from trainkit.outputs.hdf5 import storable, writing
from trainkit.report.summary import Summary
from trainkit.trainer.skipped import skipped

log = logging.getLogger(__name__)


def run(context: Context) -> Summary:
    """Write all of data.train, in order. Splits, standardising, sampling and id limits apply when it is read."""
    config, output = context.config.data, protection.output_of(context)
    fields = {name: _as_stored(field) for name, field in config.fields.items()}
    sampling: Any = {"balance": None, "augment": None, "window": WindowConfig(), "patch": PatchConfig()}
    plain = dataclasses.replace(config, fields=fields, val=None, test=None, shuffle=False, transform=None, **sampling)
    splits = Splits(plain, context.config.seed, None, context.given)
    source = splits.get("train")
    protection.checked(output, context, splits)
    if any(field.kind == "varying" for field in source.fields.values()):
        raise TrainkitError(
            "data.train has samples of several shapes, which one dataset cannot hold. Train on it as it is."
        )
    # Contiguous datasets need their length first. Skipped samples, or the user's code, leave it open.
    is_known = source.samples is not None and not splits.skipped.allowed and not source.runs_user_code
    total = source.samples if is_known else sum(map(count_of, source.scan()))
    done, datasets = 0, dict[str, str]()
    with writing(output) as file, Progress("converting", total) as progress:
        for rows in filter(count_of, source.scan()):
            datasets = datasets or _dataset_names(rows)
            for name, values in rows.items():
                _write(file, datasets.get(name, name), values, done, total or 0)
            done += count_of(rows)
            progress.advance(done)
            progress.note(f"converted {done:,} of {total:,} samples")
        file.attrs[SOURCE_KEYS] = json.dumps({name: field.keys(name) for name, field in config.fields.items()})
        file.attrs[FACTS] = json.dumps(splits.encoding.facts)
        file.attrs[RENAMED] = json.dumps({name: dataset for name, dataset in datasets.items() if dataset != name})
        for name, vocabulary in splits.encoding.vocabularies.items():
            _write_words(file, datasets.get(name, name), vocabulary.words)
    log.info(f"Wrote {output}: {done:,} samples. Train on it with data.train={output} data.layout=rows.")
    return {"samples": done, "output": str(output)} | skipped(splits, context.world)


def _as_stored(field: FieldConfig) -> FieldConfig:
    every_id: Any = dict.fromkeys(("min_count", "max_size", "vocabulary", "hash", "positive"))
    if field.standardize and not field.is_category:  # it needs all digits, and to know which cells are missing
        field = dataclasses.replace(field, dtype="float64", fill=None if field.fill is None else math.nan)
    return dataclasses.replace(field, category=field.is_category, standardize=False, steps=None, **every_id)


def _dataset_names(fields: Collection[str]) -> dict[str, str]:
    """A dataset is named after its field. HDF5 takes km/h for a path, so that becomes km_h."""
    datasets, taken = {}, {*fields, VOCABULARIES}
    for field in fields:
        name = re.sub(r"[/\0]|^\.?$", "_", field)
        while name == VOCABULARIES or (name != field and name in taken):
            name += "_"
        datasets[field] = name
        taken.add(name)
    return datasets


def _write_words(file: h5py.File, name: str, words: Any) -> None:
    dataset = file.create_dataset(f"{VOCABULARIES}/{name}", len(words), h5py.string_dtype())
    for start in range(0, len(words), 2**16):
        dataset[start : start + 2**16] = storable(name, objects(words[start : start + 2**16].to_pylist()))


def _write(file: h5py.File, name: str, values: np.ndarray, start: int, total: int) -> None:
    is_ragged = values.dtype == object and isinstance(values[0], np.ndarray)
    if name not in file:
        dtype = h5py.string_dtype() if values.dtype == object else values.dtype
        file.create_dataset(name, (total, *values.shape[1:]), h5py.vlen_dtype(values[0].dtype) if is_ragged else dtype)
    dataset = file[name]
    if values.shape[1:] != dataset.shape[1:]:
        raise TrainkitError(
            f"data.train: {name} has shapes {dataset.shape[1:]} and {values.shape[1:]}. Give all samples one shape."
        )
    if is_ragged:  # assignment would take rows of equal length for a matrix
        dataset.write_direct(values.view(dataset.dtype), dest_sel=np.s_[start : start + len(values)])
    else:
        dataset[start : start + len(values)] = storable(name, values)
