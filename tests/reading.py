"""Reading data as the trainer would see it."""

import torch

from trainkit.config.parse import parse
from trainkit.data.splits import Splits


def splits(train, fields=None, **options):
    train = train if isinstance(train, list) else str(train)
    return Splits(parse({"data": {"train": train, "fields": fields or {}, "shuffle": False, **options}}).data, 0)


def read(train, fields=None, split="train", **options):
    batches = [
        piece.fields for batch in splits(train, fields, **options).get(split).batches(0, 0, 0, 1) for piece in batch
    ]
    return {
        name: torch.cat([each[name] for each in batches])
        if torch.is_tensor(first)
        else [item for each in batches for item in each[name]]
        for name, first in batches[0].items()
    }
