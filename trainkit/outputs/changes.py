"""`export.since`: for each table, a Parquet file of the rows that differ from those of an earlier export."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import torch
from torch import Tensor

from trainkit.assemble.vocabularies import by_size
from trainkit.base.files import json_bytes
from trainkit.checkpoint import folder, lineage
from trainkit.checkpoint.grown import Grown
from trainkit.checkpoint.manifest import ENCODING
from trainkit.checkpoint.reader import Checkpoint
from trainkit.checkpoint.tensorfile import Stream
from trainkit.data.encoding import Encoding
from trainkit.data.ids.vocabularies import Vocabulary
from trainkit.data.ids.words import TEXT
from trainkit.errors import TrainkitError

log = logging.getLogger(__name__)
_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}


@dataclass(frozen=True)
class _Side:
    """One table in one of the two checkpoints."""

    checkpoint: Checkpoint
    vocabulary: Vocabulary | None  # if its rows stand for ids
    averaged: np.ndarray  # a mask of the rows whose mean is exported as the unseen row, or else empty

    @classmethod
    def of(cls, checkpoint: Checkpoint, encoding: Encoding, name: str, field: str | None) -> "_Side":
        averaged = encoding.trained_rows(name) if name in encoding.untrained else np.zeros(0, bool)
        return cls(checkpoint, encoding.vocabularies[field] if field else None, averaged)


class Changes:
    def __init__(self, since: str, checkpoint: Checkpoint, encoding: Encoding) -> None:
        self._new, self._old = checkpoint, folder.open_path(since, "export.since")
        if not lineage.descends_from(self._new, self._old):
            raise TrainkitError(
                f"export.since={since} is no ancestor of {checkpoint.path}. Give an earlier checkpoint of this run, or "
                "a run that it was extended or resumed from. To start a server afresh, export without export.since."
            )
        self._encoding, self._old_encoding = encoding, Encoding.from_json(self._old.json(ENCODING), self._old.arrays)
        self.tables = _tables(checkpoint)
        self._fields = encoding.tensors or self._fields_by_size()
        for name in self.tables:
            self._require_comparable(since, name)

    def _fields_by_size(self) -> dict[str, str]:
        """Older checkpoints do not say which tables follow which vocabulary."""
        sizes = {field: len(coder) for field, coder in self._encoding.coders.items()}
        found = by_size({name: self._new.shapes[name] for name in self.tables}, sizes)
        return {name: field for name, field in found.items() if field in self._encoding.vocabularies}

    def _require_comparable(self, since: str, name: str) -> None:
        shape, old_shape, field = self._new.shapes[name], self._old.shapes.get(name, ()), self._fields.get(name)
        if old_shape[1:] != shape[1:] or (
            field and len(self._old_encoding.vocabularies.get(field, ())) != old_shape[0]
        ):
            raise TrainkitError(
                f"export.since={since} has no table like {name}, so there is nothing to apply its changes to. "
                "Export without export.since."
            )

    def need_vocabularies(self) -> bool:
        """Whether a server needs the row number of some ids, and not only their vectors."""
        in_tables = {self._fields.get(name) for name in self.tables}
        in_dense = {field for name, field in self._fields.items() if name not in self.tables}
        known, old = self._encoding.vocabularies, self._old_encoding.vocabularies
        covered = [known[field].words for field in in_tables - in_dense if field]
        return any(
            not any(map(each.words.equals, [*covered, *([old[field].words] if field in old else [])]))
            for field, each in known.items()
        )

    def write(self, output: Path, exported: Mapping[str, Stream]) -> None:
        """Write each table's changes into a folder, and changes.json, which lists them."""
        tables = {}
        for name in self.tables:
            field, module = self._fields.get(name), name.removesuffix(".weight")
            old = _Side.of(self._old, self._old_encoding, name, field)
            new = _Side.of(self._new, self._encoding, name, field)
            file = f"{module.replace('/', '%2F')}.parquet"
            counts = _write_table(output / file, name, exported[name], old, new)
            tables[name] = {"file": file, "vocabulary": field, "rows": self._new.shapes[name][0], **counts}
            log.info(f"{module}: {counts['written']:,} rows are new or changed, and {counts['removed']:,} are gone.")
        listed = {"since": _name(self._old), "until": _name(self._new), "tables": tables}
        (output / "changes.json").write_bytes(json_bytes(listed))


def _tables(checkpoint: Checkpoint) -> list[str]:
    return [name for name in checkpoint.shapes if checkpoint.manifest["ties"].get(name, name) in checkpoint.tables]


def _name(checkpoint: Checkpoint) -> str:
    """The same for a checkpoint wherever it lies, so a server can tell that it has missed no day."""
    return f"{checkpoint.state['lineage'][-1]}-{checkpoint.step}"


def _write_table(path: Path, name: str, rows: Stream, old: _Side, new: _Side) -> dict[str, int]:
    """`rows` are the table as it is exported. Returns how many were written, and how many removed."""
    dtype = torch.promote_types(rows.dtype, torch.float32)
    key = pa.field("id", TEXT) if new.vocabulary else pa.field("row", pa.int64())
    schema = pa.schema([key, ("vector", pa.list_(pa.float32() if dtype == torch.float32 else pa.float64()))])
    origins, gone = _compare_ids(name, old, new)
    written = 0
    with pyarrow.parquet.ParquetWriter(path, schema, use_dictionary=False) as file:
        for numbers, vectors in _changed(name, rows, origins, old, new, dtype):
            offsets = np.arange(len(vectors) + 1, dtype=np.int32) * rows.shape[1]
            column = pa.ListArray.from_arrays(offsets, vectors.numpy().reshape(-1))
            file.write_table(pa.table([_keys(numbers, new.vocabulary), column], schema=schema))
            written += len(numbers)
        if len(gone):
            file.write_table(
                pa.table([_keys(gone, old.vocabulary), pa.nulls(len(gone), schema[1].type)], schema=schema)
            )
    return {"written": written, "removed": len(gone)}


def _compare_ids(name: str, old: _Side, new: _Side) -> tuple[np.ndarray, np.ndarray]:
    """The old row of each new one or -1, and the old rows that are gone."""
    count, old_count = new.checkpoint.shapes[name][0], old.checkpoint.shapes[name][0]
    if not (old.vocabulary and new.vocabulary):
        return np.where(np.arange(count) < old_count, np.arange(count), -1), np.arange(count, old_count)
    origins = old.vocabulary.exact_rows_of(new.vocabulary.words)
    is_gone = np.ones(old_count, bool)
    is_gone[origins] = is_gone[-1] = False
    origins[origins == old.vocabulary.unseen] = -1
    return np.append(origins, old.vocabulary.unseen), np.flatnonzero(is_gone)


def _changed(
    name: str, rows: Stream, origins: np.ndarray, old: _Side, new: _Side, dtype: torch.dtype
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """The numbers and values of the rows whose bits differ, a slice at a time."""
    earlier = Grown(old.checkpoint.path)
    earlier.follow({name: origins})
    start, has_changed = 0, len(origins) != old.checkpoint.shapes[name][0]
    for values in (each.to(dtype) for each in rows.slices):
        stop = start + len(values)
        earlier.read_into(name, before := torch.zeros_like(values), start)
        differs = (values.view(_BITS[dtype]) != before.view(_BITS[dtype])).any(1).numpy() | (origins[start:stop] < 0)
        if stop == len(origins) and (old.averaged.any() or new.averaged.any()):  # a mean changes with any of its rows
            differs[-1] = has_changed or differs[:-1].any() or not np.array_equal(old.averaged, new.averaged)
        if differs.any():
            has_changed = True
            yield start + np.flatnonzero(differs), values[torch.from_numpy(differs)]
        start = stop


def _keys(rows: np.ndarray, vocabulary: Vocabulary | None) -> Any:
    """The unseen row has a null id."""
    return vocabulary.words.take(pa.array(rows, mask=rows == vocabulary.unseen)) if vocabulary else pa.array(rows)
