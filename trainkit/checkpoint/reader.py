"""One checkpoint, opened for reading."""

import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit.base.shards import Division
from trainkit.checkpoint import codec, manifest, upgrade
from trainkit.checkpoint.blocks import Damaged, Reader
from trainkit.checkpoint.manifest import MANIFEST, STATE, TENSORS, WEIGHTS, Rows
from trainkit.checkpoint.tensorfile import Stream, TensorFile, rows_at_once


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.manifest = upgrade.manifest(manifest.read(self.path / MANIFEST))
        self.step = self.manifest["step"]
        self.tables = self.manifest["tables"]
        self._checked: set[tuple[str, str]] = set()  # each table, with a file of changes whose ids are in order
        for name in self.manifest["files"]:
            if name.startswith("../") and not (self.path / name).parent.exists():
                raise Damaged(
                    Path(os.path.normpath(self.path / name)),
                    f"is missing. {self.path.name} keeps some of its files beside it in its run folder, so copy that "
                    "folder whole, or use command=export",
                )
            self._reader(name)

    def _reader(self, name: str) -> Reader:
        return Reader(Path(os.path.normpath(self.path / name)), self.manifest["files"][name])

    def file(self, name: str) -> TensorFile:
        return TensorFile(self._reader(name))

    def json(self, name: str) -> Any:
        return json.loads(self._reader(name).read())

    @functools.cached_property
    def state(self) -> dict[str, Any]:
        """Everything but the weights and tables, with tensors still as `codec` references."""
        return upgrade.state(self.json(STATE), self.step)

    def config(self) -> dict[str, Any]:
        """The run's resolved settings, as plain values."""
        return self.decode(self.state["config"])

    def decode(self, value: Any, division: Division | None = None) -> Any:
        """With a `division`, a tensor of that weight's shape is read only in this process's rows."""
        return codec.decode(value, functools.partial(self._read_state, division))

    def _read_state(self, division: Division | None, name: str) -> Tensor:
        """A sharded run keeps row-aligned state with its weight's shards, and not in state.safetensors."""
        if weight_and_part := self.state.get("state_rows", {}).get(name):
            weight, part = weight_and_part
            rows = division.rows if division else range(self.shapes[weight][0])
            dtype = self.file(self.tables[weight]["whole"][0]["file"]).dtype(f"{weight}/{part}")
            self.read_table(
                weight, part, out := torch.zeros(len(rows), *self.shapes[weight][1:], dtype=dtype), rows.start
            )
            return out
        if division and type(self) is Checkpoint and self._tensors.shape(name) == division.shape:
            return self._tensors.rows(name, division.rows.start, division.rows.stop)
        whole = self._state_tensor(name)  # which a subclass may have given other rows
        return division.own(whole).clone() if division and whole.shape == division.shape else whole

    def _state_tensor(self, name: str) -> Tensor:
        return self._tensors.read(name)

    @functools.cached_property
    def _tensors(self) -> TensorFile:
        return self.file(TENSORS)

    def verify(self, rank: int = 0, world: int = 1) -> None:
        """Read a share of all blocks. Loading checks those that it reads, so this is only for choosing."""
        for name in self.manifest["files"]:
            reader = self._reader(name)
            for index in range(rank, len(reader.sums), world):
                reader.block(index)
        for name, table in self.tables.items():
            for changes in table["changed"][rank::world]:
                self._check_ids(name, changes)

    @functools.cached_property
    def _weights(self) -> dict[str, TensorFile]:
        """The file that holds each weight."""
        files = map(self.file, filter(None, (self.manifest.get("frozen"), WEIGHTS)))
        return {name: file for file in files for name in file.header}

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        file = self.file(name)
        return {each: file.read(each).numpy() for each in file.header}

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor in the bare model's state dict."""
        stored = {name: file.shape(name) for name, file in self._weights.items()}
        stored |= {name: tuple(table["shape"]) for name, table in self.tables.items()}
        return stored | {alias: stored[name] for alias, name in self.manifest["ties"].items()}

    def extra_state(self) -> dict[str, Any]:
        """Entries of the state dict that are not dense tensors."""
        return self.decode(self.state["extra"])

    def read_into(self, name: str, out: Tensor, first_row: int = 0) -> None:
        name = self.manifest["ties"].get(name, name)
        if name in self.tables:
            self.read_table(name, "weight", out, first_row)
        else:
            self._weights[name].read_into(name, out, first_row)

    def stream(self, name: str) -> Stream:
        name, shape = self.manifest["ties"].get(name, name), self.shapes[name]
        if name not in self.tables:
            return Stream(self._weights[name].dtype(name), shape, map(self._weights[name].read, [name]))
        dtype = self.file(self.tables[name]["whole"][0]["file"]).dtype(f"{name}/weight")

        def slices() -> Iterator[Tensor]:
            step = 4 * rows_at_once(shape, dtype)
            for start in range(0, shape[0], step):
                rows = torch.empty(min(step, shape[0] - start), *shape[1:], dtype=dtype)
                self.read_table(name, "weight", rows, start)
                yield rows

        return Stream(dtype, shape, slices())

    def read_table(self, name: str, part: str, out: Tensor, first_row: int) -> None:
        """Some rows of a table's weight or state: those of the whole save, then the ones changed since."""
        out, last_row = out.detach(), first_row + len(out)
        for shard in self.tables[name]["whole"]:
            start, stop = max(first_row, shard["rows"][0]), min(last_row, shard["rows"][1])
            if start < stop:
                self.file(shard["file"]).read_into(
                    f"{name}/{part}", out[start - first_row : stop - first_row], start - shard["rows"][0]
                )
        for file, start, ids in self.changed_rows(name, range(first_row, last_row)):
            out[ids - first_row] = file.rows(f"{name}/{part}", start, start + len(ids)).to(out)

    def changed_rows(self, name: str, rows: range) -> Iterator[tuple[TensorFile, int, Tensor]]:
        """Runs of changed rows within a range: their file, their place in it, and their ids."""
        for changes in self.tables[name]["changed"]:
            if changes["rows"][0] >= rows.stop or changes["rows"][1] <= rows.start:
                continue
            self._check_ids(name, changes)
            file = self.file(changes["file"])
            for start, ids in self._ids(name, changes):
                low, high = np.searchsorted(ids.numpy(), [rows.start, rows.stop]).tolist()
                if low < high:
                    yield file, start + low, ids[low:high]
                if high < len(ids):
                    break

    def _ids(self, name: str, changes: Rows) -> Iterator[tuple[int, Tensor]]:
        file = self.file(changes["file"])
        count, step = file.shape(f"{name}/ids")[0], rows_at_once(self.shapes[name], torch.float32)
        for start in range(0, count, step):
            yield start, file.rows(f"{name}/ids", start, min(start + step, count)) + changes.get("shift", 0)

    def _check_ids(self, name: str, changes: Rows) -> None:
        if (name, changes["file"]) in self._checked:
            return
        lowest, stop = changes["rows"]
        for _, ids in self._ids(name, changes):
            if ids[0] < lowest or ids[-1] >= stop or (ids.diff() <= 0).any():
                fault = f"is damaged: the ids of {name} are not in order, or not among the file's rows"
                raise Damaged(self.path / changes["file"], fault)
            lowest = int(ids[-1]) + 1
        self._checked.add((name, changes["file"]))
