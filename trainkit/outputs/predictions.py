"""The files that `predict` writes: CSV or Parquet if the name says so, and otherwise HDF5."""

import contextlib
import csv
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from trainkit.base.files import replacing
from trainkit.data.stores.columns import Rows, objects
from trainkit.errors import TrainkitError, one_line
from trainkit.outputs.hdf5 import storable, writing

Kept = dict[str, Any]  # input columns, as Arrow arrays
Append = Callable[[Kept, Rows], None]

_ROW_GROUP = 32 << 20  # bytes
_ROW_GROUP_BATCHES = 4096
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # the last four are the first in full width
_NUMBER = re.compile(r"\s*[+-](\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?\s*", re.IGNORECASE)
# A spreadsheet would run these as formulas, or turn them into numbers, dates or truth values.
_NOT_TEXT = re.compile(
    r"[\s=+\-@']|[\d.$]|(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[ -]?\d+$", re.IGNORECASE
)


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".parquet", ".pq")


@contextlib.contextmanager
def appending(path: Path, names: list[str] | None = None) -> Iterator[Append]:
    """With `names`, each row of results is an array of its own shape, stored under its name."""
    if path.suffix.lower() == ".csv":
        with replacing(path) as aside, open(aside, "w", newline="", encoding="utf-8") as text:
            yield lambda kept, rows: _add_csv(csv.writer(text), kept, rows, header=not text.tell())
    elif is_table(path):
        with replacing(path) as aside, contextlib.closing(_Parquet(aside)) as parquet:
            yield parquet.add
    else:
        with writing(path) as file:
            yield lambda kept, rows: _add_hdf5(file, kept, rows, names)


def _add_csv(writer: Any, kept: Kept, rows: Rows, header: bool) -> None:
    tables = {name: values.reshape(len(values), -1) for name, values in rows.items()}
    if header:
        names = (name if t.shape[1] == 1 else f"{name}_{i}" for name, t in tables.items() for i in range(t.shape[1]))
        writer.writerow(_no_formula(str(name)) for name in (*kept, *names))
    cells = [objects([_no_formula(cell) for cell in _written(each)])[:, None] for each in kept.values()]
    for each in tables.values():
        cells.append(np.vectorize(_as_text, otypes=[object])(each) if each.dtype.kind in "OU" else each.astype(str))
    writer.writerows(np.concatenate(cells, axis=1, dtype=object).tolist())


def _no_formula(text: str) -> str:
    return "'" + text if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _written(array: Any) -> np.ndarray:
    items = ["" if each is None else each for each in array.to_pylist()]
    return objects([json.dumps(each, default=str) if isinstance(each, list | dict) else str(each) for each in items])


def _as_text(text: str) -> str:
    return "'" + text if _NOT_TEXT.match(text) else _no_formula(text)


class _Parquet:
    def __init__(self, path: Path) -> None:
        self._path, self._writer, self._waiting, self._bytes = path, None, list[Any](), 0

    def add(self, kept: Kept, rows: Rows) -> None:
        import pyarrow as pa

        columns = dict(kept)
        for name, values in rows.items():
            columns[name] = pa.array(values.reshape(-1))
            for length in reversed(values.shape[1:]):
                columns[name] = pa.FixedSizeListArray.from_arrays(columns[name], length)
        # A copy in Arrow's memory: small tensors that stay alive would keep torch's freed ones from being used again.
        self._waiting.append(pa.table({name: pa.concat_arrays([each]) for name, each in columns.items()}))
        self._bytes += self._waiting[-1].nbytes
        if self._bytes > _ROW_GROUP or len(self._waiting) == _ROW_GROUP_BATCHES:
            self._flush()

    def _flush(self) -> None:
        import pyarrow as pa
        import pyarrow.parquet

        waiting, self._waiting, self._bytes = self._waiting, [], 0
        try:
            table = pa.concat_tables(waiting, promote_options="permissive")
            self._writer = writer = self._writer or pyarrow.parquet.ParquetWriter(self._path, table.schema)
            writer.write_table(table.cast(writer.schema))
        except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
            raise TrainkitError(
                f"predict.keep: a column changes its type within data.test ({one_line(error)}). Write a CSV instead."
            ) from None

    def close(self) -> None:
        if self._waiting:
            self._flush()
        if self._writer:
            self._writer.close()


def _add_hdf5(file: h5py.File, kept: Kept, rows: Rows, names: list[str] | None) -> None:
    for name, array in kept.items():
        values = array.to_numpy(zero_copy_only=False)
        is_number = values.dtype.kind in "biuf" and not array.null_count
        if isinstance(file.get(name or "."), h5py.Dataset) and is_number == (file[name].dtype == object):
            raise TrainkitError(f"predict.keep: {name} has numbers and gaps, which HDF5 cannot hold. Write Parquet.")
        _extend(file, name, values if is_number else _written(array))
    for name, values in rows.items():
        if names is None:
            _extend(file, name, values)
            continue
        group = file[name] if name in file else file.create_group(name, track_order=True)
        for each in values:
            group.create_dataset(
                names[len(group)],
                data=storable(name, each),
                dtype=h5py.string_dtype() if each.dtype == object else None,
            )


def _extend(file: h5py.File, name: str, values: np.ndarray) -> None:
    if {"", "."} & set(name.split("/")) or any(isinstance(file.get(each), h5py.Dataset) for each in _groups(name)):
        raise _unnameable(name)
    if name not in file:
        dtype, shape = h5py.string_dtype() if values.dtype == object else values.dtype, values.shape[1:]
        chunk = max(1, (1 << 18) // max(1, values[:1].nbytes))
        file.create_dataset(name, (0, *shape), dtype, maxshape=(None, *shape), chunks=(chunk, *shape))
    if not isinstance(file[name], h5py.Dataset):
        raise _unnameable(name)
    file[name].resize(len(file[name]) + len(values), axis=0)
    file[name][-len(values) :] = storable(name, values)


def _groups(name: str) -> list[str]:
    """The groups that HDF5 makes for a name with slashes, such as km for km/h."""
    return [name[:index] for index, letter in enumerate(name) if letter == "/"]


def _unnameable(name: str) -> TrainkitError:
    return TrainkitError(f"output: HDF5 cannot give a dataset the name {name!r} here. Write Parquet or a CSV.")
