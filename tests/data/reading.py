"""Reading data as the trainer would see it."""

from pathlib import Path

import h5py
import pyarrow as pa
import pyarrow.parquet
import torch

from trainkit.config.parse import parse
from trainkit.data.splits import Splits


def splits(train, fields=None, **options):
    train = train if isinstance(train, list) else str(train)
    return Splits(parse({"data": {"train": train, "fields": fields or {}, "shuffle": False, **options}}).data, 0)


def read(train, fields=None, split="train", **options):
    return concatenated(splits(train, fields, **options).get(split).batches(0, 0, 0, 1))


def concatenated(batches):
    batches = [piece.fields for batch in batches for piece in batch]
    return {
        name: torch.cat([each[name] for each in batches])
        if torch.is_tensor(first)
        else [item for each in batches for item in each[name]]
        for name, first in batches[0].items()
    }


def listed(train, fields=None, split="train", **options):
    found = read(train, fields, split, **options)
    return {name: each.tolist() if torch.is_tensor(each) else each for name, each in found.items()}


def steps(source, world=1, start=0, epoch=0):
    """Each step's samples over all ranks, as dicts of arrays."""
    ranks = [source.batches(epoch, start, rank, world) for rank in range(world)]
    return [
        [{name: each[row].numpy() for name, each in part.fields.items()} for part in parts for row in range(part.rows)]
        for parts in ([part for share in shares for part in share] for shares in zip(*ranks, strict=True))
    ]


def text(content, path="table.csv"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def parquet(path="table.parquet", **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pa.table(columns), path)
    return path


def write(path="data.h5", options=None, **datasets):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            file.create_dataset(name, data=values, **options or {})
    return path
