"""The files that `predict` writes: CSV or Parquet if the name says so, and otherwise HDF5.

A result may differ in length from sample to sample, which shows only as the batches come.
"""

import contextlib
import csv
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from trainkit.base.files import replacing
from trainkit.data.stores.columns import Rows, count_of, objects
from trainkit.errors import TrainkitError, one_line
from trainkit.outputs.hdf5 import storable, writing

Kept = dict[str, Any]  # input columns, as Arrow arrays
Append = Callable[[Kept, Rows], None]

_COPIED = 1 << 12  # rows at once
_ROW_GROUP = 16 << 20  # bytes
_JOINED = 64  # batches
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
        with replacing(path) as aside:
            with contextlib.closing(_Csv(aside)) as table:
                yield _in_equal_shapes(table.add)
            table.pad()
    elif is_table(path):
        with replacing(path) as aside, contextlib.closing(_Parquet(aside)) as parquet:
            yield _in_equal_shapes(parquet.add)
    elif names is None:
        with writing(path) as file:
            yield _in_equal_shapes(lambda kept, rows: _add_hdf5(file, kept, rows))
    else:
        with writing(path) as file:
            yield lambda kept, rows: _add_named(file, kept, rows, names)


def _in_equal_shapes(append: Append) -> Append:
    """Pass on rows of unequal shapes one at a time, and refuse results that differ in more than their length."""
    seen: dict[str, tuple[int, ...]] = {}

    def add(kept: Kept, rows: Rows) -> None:
        uneven = [name for name, each in rows.items() if each.dtype == object and isinstance(each[0], np.ndarray)]
        for row in range(count_of(rows)) if uneven else ():
            own = {name: each[row][None] if name in uneven else each[row : row + 1] for name, each in rows.items()}
            add({name: cells[row : row + 1] for name, cells in kept.items()}, own)
        if uneven:
            return
        for name, values in rows.items():
            if len(first := seen.setdefault(name, values.shape[1:])) != values.ndim - 1:
                raise TrainkitError(
                    f"The model's {name} has the shapes {first} and {values.shape[1:]} for a sample. "
                    "Give all the same number of axes; a squeeze() may have dropped one."
                )
        append(kept, rows)

    return add


class _Csv:
    def __init__(self, path: Path) -> None:
        self._path, self._text = path, open(path, "w", newline="", encoding="utf-8")  # noqa: SIM115
        self._writer, self._kept = csv.writer(self._text), list[str]()
        self._inner: dict[str, tuple[int, ...]] = {}  # each result's shape after its length
        self._runs: list[tuple[int, list[int]]] = []  # a number of rows, and the cells that each result has in them

    def add(self, kept: Kept, rows: Rows) -> None:
        for name, values in rows.items():
            if self._inner.setdefault(name, values.shape[2:]) != values.shape[2:]:
                raise TrainkitError(f"The model's {name} varies along several axes. Write Parquet or HDF5, not a CSV.")
        count, widths = count_of(rows), [math.prod(values.shape[1:]) for values in rows.values()]
        if not self._runs:
            self._kept = list(kept)
            self._writer.writerow(self._header(widths))
        is_same = self._runs and self._runs[-1][1] == widths
        self._runs.append((count + (self._runs.pop()[0] if is_same else 0), widths))
        cells = [objects([_no_formula(cell) for cell in _written(each)])[:, None] for each in kept.values()]
        for values, width in zip(rows.values(), widths, strict=True):
            each = values.reshape(count, width)
            is_text = each.dtype.kind in "OU"
            cells.append(np.vectorize(_as_text, otypes=[object])(each) if is_text else each.astype(str))
        self._writer.writerows(np.concatenate(cells, axis=1, dtype=object).tolist())

    def _header(self, widths: list[int]) -> list[str]:
        pairs = zip(self._inner, widths, strict=True)
        names = (name if width == 1 else f"{name}_{index}" for name, width in pairs for index in range(width))
        return [_no_formula(str(name)) for name in (*self._kept, *names)]

    def close(self) -> None:
        self._text.close()

    def pad(self) -> None:
        """If the results differed in length, write the file again with empty cells after the shorter ones."""
        if len(self._runs) < 2:
            return
        widest = np.max([widths for _, widths in self._runs], 0).tolist()
        with (
            replacing(self._path) as aside,
            open(self._path, newline="", encoding="utf-8") as old,
            open(aside, "w", newline="", encoding="utf-8") as new,
        ):
            lines, writer = itertools.islice(csv.reader(old), 1, None), csv.writer(new)
            writer.writerow(self._header(widest))
            for count, widths in self._runs:
                ends = len(self._kept) + np.cumsum(widths)
                for cells in itertools.islice(lines, count):
                    for end, width, most in reversed(list(zip(ends, widths, widest, strict=True))):
                        cells[end:end] = [""] * (most - width)
                    writer.writerow(cells)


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
            for axis in reversed(range(1, values.ndim)):
                starts = np.arange(math.prod(values.shape[:axis]) + 1) * values.shape[axis]
                columns[name] = pa.ListArray.from_arrays(pa.array(starts, pa.int32()), columns[name])
        self._waiting.append(pa.table(columns))
        self._bytes += self._waiting[-1].nbytes
        with _of_one_type():
            if self._bytes > _ROW_GROUP:
                self._flush()
            elif len(self._waiting) == _JOINED:  # each small table that stays alive pins a freed activation's memory
                self._waiting = [self._take_waiting().combine_chunks()]

    def _take_waiting(self) -> Any:
        import pyarrow as pa

        waiting, self._waiting = self._waiting, []
        return pa.concat_tables(waiting, promote_options="permissive")

    def _flush(self) -> None:
        import pyarrow.parquet

        table, self._bytes = self._take_waiting(), 0
        self._writer = writer = self._writer or pyarrow.parquet.ParquetWriter(self._path, table.schema)
        writer.write_table(table.cast(writer.schema))

    def close(self) -> None:
        if self._waiting:
            with _of_one_type():
                self._flush()
        if self._writer:
            self._writer.close()


@contextlib.contextmanager
def _of_one_type() -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        raise TrainkitError(
            f"predict.keep: a column changes its type within data.test ({one_line(error)}). Write a CSV instead."
        ) from None


def _add_hdf5(file: h5py.File, kept: Kept, rows: Rows) -> None:
    for name, array in kept.items():
        values = array.to_numpy(zero_copy_only=False)
        is_number = values.dtype.kind in "biuf" and not array.null_count
        if isinstance(file.get(name or "."), h5py.Dataset) and is_number == (file[name].dtype == object):
            raise TrainkitError(f"predict.keep: {name} has numbers and gaps, which HDF5 cannot hold. Write Parquet.")
        _extend(file, name, values if is_number else _written(array))
    for name, values in rows.items():
        dataset = file.get(name)
        if isinstance(dataset, h5py.Dataset) and (_is_ragged(dataset) or dataset.shape[1:] != values.shape[1:]):
            _extend_ragged(file, name, values)
        else:
            _extend(file, name, values)


def _add_named(file: h5py.File, kept: Kept, rows: Rows, names: list[str]) -> None:
    _add_hdf5(file, kept, {})
    for name, values in rows.items():
        group = file[name] if name in file else file.create_group(name, track_order=True)
        for each in values:
            group.create_dataset(
                names[len(group)],
                data=storable(name, each),
                dtype=h5py.string_dtype() if each.dtype == object else None,
            )


def _is_ragged(dataset: h5py.Dataset) -> bool:
    return h5py.check_vlen_dtype(dataset.dtype) is not None and not h5py.check_string_dtype(dataset.dtype)


def _extend_ragged(file: h5py.File, name: str, values: np.ndarray) -> None:
    """Add rows of their own length. One of several axes is flattened, and its shape goes to `<name>_shapes`."""
    if values.dtype == object:
        raise TrainkitError(f"The model's {name} has lists of text of several lengths. Write Parquet or a CSV.")
    if not _is_ragged(earlier := file[name]):
        del file[name]  # it can be read for as long as it is open
        file.create_dataset(name, (0,), h5py.vlen_dtype(earlier.dtype), maxshape=(None,), chunks=(_COPIED,))
        for start in range(0, len(earlier), _COPIED):
            _extend_ragged(file, name, earlier[start : start + _COPIED])
    dataset = file[name]
    rows = objects([each.astype(h5py.check_vlen_dtype(dataset.dtype)).reshape(-1) for each in values])
    dataset.resize(len(dataset) + len(rows), axis=0)
    dataset.write_direct(rows.view(dataset.dtype), dest_sel=np.s_[len(dataset) - len(rows) :])
    if values.ndim > 2:
        _extend(file, f"{name}_shapes", np.tile(values.shape[1:], (len(values), 1)))


def _extend(file: h5py.File, name: str, values: np.ndarray) -> None:
    if {"", "."} & set(name.split("/")) or any(isinstance(file.get(each), h5py.Dataset) for each in _groups(name)):
        raise _unnameable(name)
    if name not in file:
        dtype, shape = h5py.string_dtype() if values.dtype == object else values.dtype, values.shape[1:]
        chunk = max(1, (1 << 18) // max(1, values[:1].nbytes))
        file.create_dataset(
            name, (0, *shape), dtype, maxshape=(None,) * values.ndim, chunks=(chunk, *np.maximum(shape, 1))
        )
    if not isinstance(file[name], h5py.Dataset):
        raise _unnameable(name)
    file[name].resize(len(file[name]) + len(values), axis=0)
    file[name][-len(values) :] = storable(name, values)


def _groups(name: str) -> list[str]:
    """The groups that HDF5 makes for a name with slashes, such as km for km/h."""
    return [name[:index] for index, letter in enumerate(name) if letter == "/"]


def _unnameable(name: str) -> TrainkitError:
    return TrainkitError(f"output: HDF5 cannot give a dataset the name {name!r} here. Write Parquet or a CSV.")
