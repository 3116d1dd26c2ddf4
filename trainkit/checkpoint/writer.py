"""Saving. Each process writes its own rows aside; when all are on the disk, one rename makes the checkpoint."""

import json
import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from trainkit.base.files import explaining, sync
from trainkit.base.world import World
from trainkit.checkpoint import blocks, codec, folder, manifest, reader, tensorfile
from trainkit.checkpoint.manifest import (
    ENCODING,
    FORMAT,
    MANIFEST,
    SHARED,
    STATE,
    TENSORS,
    WEIGHTS,
    Manifest,
    Shard,
    TableEntry,
)
from trainkit.checkpoint.shared import Shared
from trainkit.checkpoint.tensorfile import Stream
from trainkit.errors import TrainkitError
from trainkit.internals import pytorch

_MOST_CHANGED = 0.5  # beyond this share, saving whole pays: of one table's rows, or of all tables' numbers


class NotFinite(TrainkitError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"{name} is no longer finite, so training stopped and this step was not saved. Earlier checkpoints are "
            "unharmed. Lower the learning rate, or keep 16-bit weights in float32 and set trainer.precision."
        )

    def __reduce__(self) -> Any:
        return TrainkitError, self.args


class Rows(Protocol):
    """What saving needs of a table."""

    name: str
    rows: int
    own: range
    steps: int
    rule: str
    state: dict[str, Tensor]
    touched: Tensor

    @property
    def weight(self) -> Tensor: ...

    def touch(self, ids: Tensor) -> None: ...


class Encoding(Protocol):
    def to_json(self, store: Any) -> dict[str, Any]: ...


@dataclass(frozen=True)
class _Base:
    """A table's last whole save."""

    folder: str
    shards: list[Shard]
    files: dict[str, blocks.Record]
    version: int  # of the weight; only writes that are not the table's own updates raise it


class Writer:
    def __init__(self, path: Path, tables: Sequence[Rows], world: World) -> None:
        self.path, self.tables, self.world = path, tables, world
        self._bases: dict[str, _Base] = {}
        self._shared = Shared(path)

    def carry_on(self, checkpoint: reader.Checkpoint) -> None:
        """After resuming in the same folder, go on saving changes against the same whole saves."""
        self._shared.records |= checkpoint.manifest["files"]
        changed = [table for table in self.tables if checkpoint.tables[table.name]["changed"]]
        for table in changed or self.tables:
            shards = checkpoint.tables[table.name]["whole"]
            files = {Path(shard["file"]).name: checkpoint.manifest["files"][shard["file"]] for shard in shards}
            home = Path(shards[0]["file"]).parent.name or checkpoint.path.name
            shards = [shard | {"file": Path(shard["file"]).name} for shard in shards]
            self._bases[table.name] = _Base(home, shards, files, pytorch.version(table.weight))
            for _, _, ids in checkpoint.changed_rows(table.name, table.own):
                table.touch(ids - table.own.start)

    def save(self, step: int, weights: Mapping[str, Any], state: dict[str, Any], encoding: Encoding) -> Path:
        """Write a checkpoint. Every process calls this, and the first one's `weights`, `state` and `encoding` count."""
        final = self.path / folder.name_of(step)
        aside = final.with_name(f".{final.name}.partial")
        whole = self._to_save_whole()
        ties, unique, extra = _split_ties(weights, {id(table.weight): table.name for table in self.tables})

        further: Any = {}

        def write_own() -> dict[str, blocks.Record]:
            with explaining(final):
                aside.mkdir(parents=True, exist_ok=True)
                files = self._write_tables(aside, whole)
                if self.world.rank == 0:
                    frozen, rest = self._shared.split(unique)
                    further.update({"frozen": frozen} if frozen else {})
                    files |= self._write_rest(aside, rest, state | {"extra": extra}, encoding, frozen)
                return files

        try:
            files = {name: record for each in self.world.together(write_own) for name, record in each.items()}
            fresh = {
                table.name: self._whole_save(table, final.name, files) for table in self.tables if table.name in whole
            }
            contents = self._manifest(step, final.name, ties, self._bases | fresh, files)
            self.world.first(lambda: self._commit(aside, final, contents | further))
        except TrainkitError:
            shutil.rmtree(aside, ignore_errors=True)
            raise
        if len(whole) == len(self.tables):  # only a checkpoint that needs no other may be needed by others
            self._bases = fresh
            for table in self.tables:
                table.touched.zero_()
        return final

    def _to_save_whole(self) -> set[str]:
        counts = self.world.sum(*map(self._changed, self.tables)) if self.tables else []
        whole, written, total = set(), 0.0, 0
        for table, count in zip(self.tables, counts, strict=True):
            if count > _MOST_CHANGED * table.rows:
                whole.add(table.name)
            written += (table.rows if table.name in whole else count) * table.weight.shape[1]
            total += table.rows * table.weight.shape[1]
        return {table.name for table in self.tables} if written > _MOST_CHANGED * total else whole

    def _changed(self, table: Rows) -> int:
        base = self._bases.get(table.name)
        if base is None or base.version != pytorch.version(table.weight) or not (self.path / base.folder).is_dir():
            return table.rows
        return int(np.bitwise_count(table.touched.numpy()).sum())

    def _write_tables(self, aside: Path, whole: set[str]) -> dict[str, blocks.Record]:
        contents: dict[str, dict[str, Tensor | Stream]] = {}
        for table in self.tables:
            parts: dict[str, Any] = {"weight": table.weight.detach(), **table.state}
            if table.name not in whole:
                count = self._changed(table)
                parts = {part: _gathered(values, table, count) for part, values in parts.items()}
                parts["ids"] = Stream(
                    torch.int64, (count,), (ids + table.own.start for ids in _touched(table, 1 << 17))
                )
            if table.weight.requires_grad:
                parts["weight"] = _checked(parts["weight"], table.name)
            file = _file_name(table.name in whole, self.world.rank)
            contents.setdefault(file, {}).update({f"{table.name}/{part}": values for part, values in parts.items()})
        return {file: tensorfile.write(aside / file, tensors) for file, tensors in contents.items()}

    def _write_rest(
        self, aside: Path, weights: dict[str, Tensor], state: dict[str, Any], encoding: Encoding, frozen: str | None
    ) -> dict[str, blocks.Record]:
        tensors: dict[str, Tensor] = {}
        shared = [frozen] if frozen else []

        def store(vocabulary: object, arrays: Any) -> dict[str, str]:
            shared.append(self._shared.vocabulary(vocabulary, arrays))
            return {"file": shared[-1]}

        plain = {key: codec.encode(value, key, tensors) for key, value in state.items()}
        return {
            WEIGHTS: tensorfile.write(aside / WEIGHTS, weights),
            TENSORS: tensorfile.write(aside / TENSORS, tensors),
            STATE: blocks.write(aside / STATE, [json.dumps(plain).encode()]),
            ENCODING: blocks.write(aside / ENCODING, [json.dumps(encoding.to_json(store)).encode()]),
            **{file: self._shared.records[file] for file in shared},
        }

    def _shards(self, table: Rows, whole: bool) -> list[Shard]:
        owned = (self.world.share(table.rows, rank) for rank in range(self.world.size))
        return [{"file": _file_name(whole, rank), "rows": [own.start, own.stop]} for rank, own in enumerate(owned)]

    def _whole_save(self, table: Rows, home: str, files: dict[str, blocks.Record]) -> _Base:
        shards = self._shards(table, True)
        return _Base(
            home, shards, {shard["file"]: files[shard["file"]] for shard in shards}, pytorch.version(table.weight)
        )

    def _manifest(
        self, step: int, home: str, ties: dict[str, str], bases: dict[str, _Base], files: dict[str, blocks.Record]
    ) -> Manifest:
        tables: dict[str, TableEntry] = {}
        files = dict(files)
        for table in self.tables:
            base = bases[table.name]
            prefix = "" if base.folder == home else f"../{base.folder}/"
            files |= {prefix + name: record for name, record in base.files.items()}
            tables[table.name] = {
                "shape": [table.rows, table.weight.shape[1]],
                "optimizer": table.rule,
                "steps": table.steps,
                "state": list(table.state),
                "whole": [shard | {"file": prefix + shard["file"]} for shard in base.shards],
                "changed": self._shards(table, False) if prefix else [],
            }
        is_sharing = any(Path(name).parent.name == SHARED for name in files)
        return {"format": FORMAT if is_sharing else 1, "step": step, "ties": ties, "tables": tables, "files": files}

    def _commit(self, aside: Path, final: Path, contents: Manifest) -> None:
        if absent := [name for name in contents["files"] if not (aside / name).exists()]:
            raise TrainkitError(
                f"{aside / absent[0]} cannot be seen from the first machine. "
                "Put the run folder (hydra.run.dir) on a file system that all machines share."
            )
        with explaining(final):
            blocks.write(aside / MANIFEST, [manifest.as_bytes(contents)])
            sync(aside)
            aside.rename(final)
            sync(self.path)


def _file_name(whole: bool, rank: int) -> str:
    return f"{'tables' if whole else 'changes'}-{rank}.safetensors"


def _touched(table: Rows, rows: int) -> Iterator[Tensor]:
    """The ids of changed rows, in order, at most `rows` at a time."""
    bitmap, step = table.touched.numpy(), 1 << 17
    for start in range(0, len(bitmap), step):
        bits = np.unpackbits(bitmap[start : start + step], bitorder="little").view(bool)
        yield from torch.from_numpy(np.flatnonzero(bits) + 8 * start).split(rows)


def _gathered(values: Tensor, table: Rows, count: int) -> Stream:
    runs = _touched(table, tensorfile.rows_at_once(values.shape, values.dtype))
    return Stream(
        values.dtype, (count, *values.shape[1:]), (values.index_select(0, ids.to(values.device)) for ids in runs)
    )


def _checked(values: Tensor | Stream, name: str) -> Stream:
    def finite(rows: Tensor) -> Tensor:
        if not math.isfinite(rows.sum()) and not rows.isfinite().all():
            raise NotFinite(name)
        return rows

    stream = values if isinstance(values, Stream) else Stream.of(values)
    return Stream(stream.dtype, stream.shape, map(finite, stream.slices))


def _split_ties(
    weights: Mapping[str, Any], known: dict[int, str]
) -> tuple[dict[str, str], dict[str, Tensor], dict[str, Any]]:
    """Divide a state dict into further names of tied tensors, tensors to store, and all other entries."""
    ties = {}
    unique = {}
    extra = {}
    tables = set(known.values())
    for name, value in weights.items():
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            extra[name] = value
        elif known.setdefault(id(value), name) != name:
            ties[name] = known[id(value)]
        elif name not in tables:
            unique[name] = value
    return ties, unique, extra
