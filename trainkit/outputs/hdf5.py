"""Writing an HDF5 file, whole or not at all."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from trainkit.base.files import replacing
from trainkit.errors import TrainkitError


class _Disk(io.FileIO):
    """Keeps a failure to itself, since HDF5 crashes when it closes a file after one."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        with self._noting_failure():
            while rest and not self.failure:
                rest = rest[super().write(rest) :]
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        with self._noting_failure():
            super().truncate(size)
        return size or 0

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = self.failure or error


class _File(h5py.File):
    """Raises the disk's failure as soon as a dataset is asked for, rather than go on to the end."""

    def __init__(self, disk: _Disk) -> None:
        super().__init__(disk, "w")
        self._disk = disk

    def __getitem__(self, name: Any) -> Any:
        if self._disk.failure:
            raise self._disk.failure
        return super().__getitem__(name)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[h5py.File]:
    with replacing(path) as aside, _Disk(aside, "w+") as disk:
        try:
            with _File(disk) as file:
                yield file
        finally:
            if disk.failure:
                raise disk.failure


def storable(name: str, values: np.ndarray) -> np.ndarray:
    """The values, unless they hold text that HDF5 cannot."""
    for text in values.flat if values.dtype == object else ():
        if isinstance(text, str) and "\0" in text:
            raise TrainkitError(
                f"output: {name} holds {text[:80]!r}, with a NUL character, which text in HDF5 cannot have. "
                "Remove it from the data."
            )
    return values
