"""Deciding what each file of a checkpoint will hold. Nothing is written here."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from trainkit.base.shards import Shard
from trainkit.base.world import World
from trainkit.checkpoint import codec, tensorfile
from trainkit.checkpoint.increments import Increments
from trainkit.checkpoint.manifest import ENCODING, FORMAT, STATE, TENSORS, WEIGHTS, Manifest, name_of
from trainkit.checkpoint.reader import Checkpoint
from trainkit.checkpoint.shared import Shared
from trainkit.checkpoint.store import Staged, Store


class Encoding(Protocol):
    def to_json(self, store: Any) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Contents:
    """All that a checkpoint holds. Each process gives its own shards, and the first one's copy of the rest counts."""

    step: int
    weights: Mapping[str, Any]  # the model's state dict, with its parameters themselves
    shards: Sequence[Shard]
    state: Mapping[str, Any]
    encoding: Encoding


class Stager:
    """Stages a run's checkpoints one after another, leaving out what the store already has."""

    def __init__(self, store: Store, world: World) -> None:
        self._world, self._increments, self._shared = world, Increments(store, world), Shared(store)

    def carry_on(self, checkpoint: Checkpoint, shards: Sequence[Shard]) -> None:
        """After the store's own checkpoint was loaded into `shards`, let the next saves point to its files."""
        self._increments.carry_on(checkpoint, shards)

    def stage(self, contents: Contents) -> Staged:
        """Every process calls this. The files' contents are read from the tensors only as they are written."""
        name = name_of(contents.step)
        ties, weights, extra = _split(contents.weights, {id(shard.values): shard.name for shard in contents.shards})
        tables, shard_files = self._increments.stage(name, contents.shards)
        files = {file: tensorfile.buffers(each) for file, each in shard_files.items()}
        manifest: Manifest = {"format": FORMAT, "step": contents.step, "ties": ties, "tables": tables, "files": {}}
        needed = [each["file"] for table in tables.values() for each in table["whole"]]

        def stage_the_rest() -> None:
            frozen, rest = self._shared.split(weights)
            if frozen:
                manifest["frozen"] = frozen
            tensors: dict[str, Tensor] = {}
            state = {key: codec.encode(each, key, tensors) for key, each in {**contents.state, "extra": extra}.items()}
            encoding = contents.encoding.to_json(lambda owner, arrays: {"file": self._shared.vocabulary(owner, arrays)})
            files.update({WEIGHTS: tensorfile.buffers(rest), TENSORS: tensorfile.buffers(tensors)})
            files.update({STATE: _json(state), ENCODING: _json(encoding)})
            for file, unwritten in self._shared.take_used().items():
                needed.append(file)
                if unwritten:
                    files[file] = tensorfile.buffers(unwritten)

        self._world.first(stage_the_rest)
        return Staged(name, files, manifest, needed)


def _json(value: Any) -> tensorfile.Buffers:
    text = json.dumps(value).encode()
    return tensorfile.Buffers(len(text), [text])


def _split(
    weights: Mapping[str, Any], sharded: dict[int, str]
) -> tuple[dict[str, str], dict[str, Tensor], dict[str, Any]]:
    """Divide a state dict into further names of tied tensors, dense tensors to store, and all other entries."""
    ties, dense, extra, names = {}, {}, {}, dict(sharded)
    for name, value in weights.items():
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            extra[name] = value
        elif names.setdefault(id(value), name) != name:
            ties[name] = names[id(value)]
        elif id(value) not in sharded:
            dense[name] = value
    return ties, dense, extra
