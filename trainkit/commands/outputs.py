"""The files that `predict` and `convert` write."""

import contextlib
import csv
import glob
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import h5py
import numpy as np

from trainkit.base.files import replacing
from trainkit.config.schema import Config
from trainkit.data.stores import Rows
from trainkit.errors import TrainkitError

# A spreadsheet would run these as formulas, or turn them into numbers, dates or truth values.
_NOT_TEXT = re.compile(
    r"[\s=+\-@']|[\d.$]|(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[ -]?\d+$", re.IGNORECASE
)


def check_output(config: Config) -> Path:
    output = Path(str(config.output))
    for name in ("train", "val", "test"):
        value = getattr(config.data, name)
        for pattern in [value] if isinstance(value, str) else value if isinstance(value, list) else []:
            inputs = [
                *glob.glob(pattern, recursive=True),
                *glob.glob(f"{glob.escape(pattern)}/**", recursive=True),
                pattern,
            ]
            if output.resolve() in map(Path.resolve, map(Path, inputs)):
                raise TrainkitError(
                    f"output={output} is part of data.{name}, and would be overwritten. Choose another name."
                )
    if output.is_dir():
        raise TrainkitError(f"output={output} is a folder. Give the name of a file.")
    return output


@contextlib.contextmanager
def appending(path: Path) -> Iterator[Callable[[Rows], None]]:
    """Yields a function that adds rows: to a CSV if the name says so, else to HDF5 datasets."""
    with replacing(path) as aside:
        if path.suffix.lower() == ".csv":
            with open(aside, "w", newline="", encoding="utf-8") as text:
                yield lambda rows: _add_csv(csv.writer(text), rows, header=not text.tell())
        else:
            with h5py.File(aside, "w") as file:
                yield lambda rows: _add_hdf5(file, rows)


def _add_csv(writer: "csv._writer", rows: Rows, header: bool) -> None:  # type: ignore[name-defined]
    tables = {name: values.reshape(len(values), -1) for name, values in rows.items()}
    if header:
        writer.writerow(
            name if t.shape[1] == 1 else f"{name}_{i}" for name, t in tables.items() for i in range(t.shape[1])
        )
    cells = [
        np.vectorize(_as_text, otypes=[object])(each) if each.dtype == object else each.astype(str)
        for each in tables.values()
    ]
    writer.writerows(np.concatenate(cells, axis=1, dtype=object).tolist())


def _as_text(text: str) -> str:
    return "'" + text if _NOT_TEXT.match(text) else text


def _add_hdf5(file: h5py.File, rows: Rows) -> None:
    for name, values in rows.items():
        if name not in file:
            dtype, shape = h5py.string_dtype() if values.dtype == object else values.dtype, values.shape[1:]
            chunk = max(1, (1 << 18) // max(1, values[:1].nbytes))
            file.create_dataset(name, (0, *shape), dtype, maxshape=(None, *shape), chunks=(chunk, *shape))
        file[name].resize(len(file[name]) + len(values), axis=0)
        file[name][-len(values) :] = values
