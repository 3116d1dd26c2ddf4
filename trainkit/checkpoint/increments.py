"""Saving shards whole, or as the rows that have changed since their last whole save."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit.base.shards import Shard
from trainkit.base.world import World
from trainkit.checkpoint.manifest import Rows, TableEntry, outside
from trainkit.checkpoint.reader import Checkpoint
from trainkit.checkpoint.store import Store
from trainkit.checkpoint.tensorfile import Stream, rows_at_once
from trainkit.errors import TrainkitError

_MOST_CHANGED = 0.5  # beyond this share, saving whole pays: of one tensor's rows, or of all shards' numbers


def not_finite(name: str) -> TrainkitError:
    return TrainkitError(
        f"{name} is no longer finite, so training stopped and this step was not saved. Earlier checkpoints are "
        "unharmed. Lower the learning rate, or keep 16-bit weights in float32 and set trainer.precision."
    )


@dataclass(frozen=True)
class _Base:
    """A tensor's last whole save."""

    files: list[Rows]  # as a later checkpoint names them
    state: list[str]
    digests: np.ndarray  # of this process's rows


class Increments:
    def __init__(self, store: Store, world: World) -> None:
        self._store, self._world = store, world
        self._bases: dict[str, _Base] = {}

    def carry_on(self, checkpoint: Checkpoint, shards: Sequence[Shard]) -> None:
        """Take over the whole saves that a checkpoint points to, or its own if it points to none."""
        stored = {name: checkpoint.stream(name).dtype for name in checkpoint.tables}
        saved = [shard for shard in shards if stored.get(shard.name) == shard.values.dtype]  # or all rows changed
        for shard in [each for each in saved if checkpoint.tables[each.name]["changed"]] or saved:
            entry, digests = checkpoint.tables[shard.name], _digests(shard)
            for _, _, ids in checkpoint.changed_rows(shard.name, shard.rows):
                digests[ids.numpy() - shard.offset] ^= 1  # these differ from the whole save already
            self._bases[shard.name] = _Base(_from_later(checkpoint.path.name, entry["whole"]), entry["state"], digests)

    def stage(self, home: str, shards: Sequence[Shard]) -> tuple[dict[str, TableEntry], dict[str, dict[str, Stream]]]:
        """The manifest's entries for the checkpoint called `home`, and the tensors of this process's files."""
        if not shards:
            return {}, {}
        digests = {shard.name: _digests(shard) for shard in shards}
        changed = {shard.name: self._changed(shard, digests[shard.name]) for shard in shards}
        by_rank = self._world.gather({each.name: (each.rows, int(changed[each.name].sum())) for each in shards})
        whole = _to_save_whole(shards, {name: sum(rank[name][1] for rank in by_rank) for name in changed})
        entries: dict[str, Any] = {}
        files: dict[str, dict[str, Stream]] = {}
        for shard in shards:
            is_whole = shard.name in whole
            written: list[Rows] = [
                {"file": _file_name(is_whole, rank), "rows": [own[shard.name][0].start, own[shard.name][0].stop]}
                for rank, own in enumerate(by_rank)
            ]
            entries[shard.name] = {
                "shape": list(shard.shape),
                **shard.facts,
                "state": list(shard.state),
                "whole": written if is_whole else self._bases[shard.name].files,
                "changed": [] if is_whole else written,
            }
            streams = _streams(shard, None if is_whole else changed[shard.name])
            files.setdefault(_file_name(is_whole, self._world.rank), {}).update(streams)
        if len(whole) == len(shards):  # only a checkpoint that needs no other may be needed by others
            self._bases = {
                name: _Base(_from_later(home, entry["whole"]), entry["state"], digests[name])
                for name, entry in entries.items()
            }
        return entries, files

    def _changed(self, shard: Shard, digests: np.ndarray) -> np.ndarray:
        """For each row, whether the store lacks its present values."""
        base = self._bases.get(shard.name)
        if base and base.state == list(shard.state) and all(self._store.has(each["file"]) for each in base.files):
            return digests != base.digests
        return np.ones(len(digests), bool)


def _digests(shard: Shard) -> np.ndarray:
    from trainkit.checkpoint.digests import row_digests  # which imports Numba

    return row_digests(shard)


def _from_later(home: str, files: list[Rows]) -> list[Rows]:
    return [{"file": outside(home, each["file"]), "rows": each["rows"]} for each in files]


def _file_name(is_whole: bool, rank: int) -> str:
    return f"{'tables' if is_whole else 'changes'}-{rank}.safetensors"


def _to_save_whole(shards: Sequence[Shard], changed: dict[str, int]) -> set[str]:
    whole = {each.name for each in shards if changed[each.name] > _MOST_CHANGED * each.shape[0] or not each.shape[0]}
    rows = {each.name: each.shape[0] if each.name in whole else changed[each.name] for each in shards}
    written = sum(rows[each.name] * math.prod(each.shape[1:]) for each in shards)
    return set(rows) if written > _MOST_CHANGED * sum(math.prod(each.shape) for each in shards) else whole


def _streams(shard: Shard, chosen: np.ndarray | None) -> dict[str, Stream]:
    """A shard's tensors as its file names them: all rows, or those under a mask together with their ids."""
    if chosen is None:
        streams = {part: Stream.of(values) for part, values in shard.parts.items()}
    else:
        streams = {part: _selected(values, chosen) for part, values in shard.parts.items()}
        ids = (run + shard.offset for run in _ids(chosen, 1 << 17))
        streams["ids"] = Stream(torch.int64, (int(chosen.sum()),), ids)
    if shard.values.requires_grad:
        streams["weight"] = _checked(streams["weight"], shard.name)
    return {f"{shard.name}/{part}": stream for part, stream in streams.items()}


def _ids(chosen: np.ndarray, most: int) -> Iterator[Tensor]:
    """The places where a mask is set, in order, at most `most` at a time."""
    for start in range(0, len(chosen), 1 << 20):
        yield from torch.from_numpy(np.flatnonzero(chosen[start : start + (1 << 20)]) + start).split(most)


def _selected(values: Tensor, chosen: np.ndarray) -> Stream:
    runs = _ids(chosen, rows_at_once(values.shape, values.dtype))
    slices = (values.index_select(0, ids.to(values.device)) for ids in runs)
    return Stream(values.dtype, (int(chosen.sum()), *values.shape[1:]), slices)


def _checked(stream: Stream, name: str) -> Stream:
    def finite(rows: Tensor) -> Tensor:
        if not math.isfinite(rows.sum()) and not rows.isfinite().all():
            raise not_finite(name)
        return rows

    return Stream(stream.dtype, stream.shape, map(finite, stream.slices))
