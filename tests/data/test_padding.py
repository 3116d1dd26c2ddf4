"""A sample is padded as in the whole batch, however that is shared out."""

import json

import numpy as np
import pytest
import torch
from reading import parquet, splits, text, write

from trainkit import TrainkitError

LENGTHS = np.random.default_rng(0).integers(1, 30, 61).tolist()


def numbers():
    lines = (json.dumps({"i": index, "x": [1.5] * length}) + "\n" for index, length in enumerate(LENGTHS))
    return {"train": text("".join(lines), "table.jsonl")}


def ids():
    path = parquet(i=range(len(LENGTHS)), x=[["a"] * length for length in LENGTHS])
    return {"train": path, "fields": {"i": "i", "x": {"category": True}}}


def arrays(bad=()):
    for index, length in enumerate(LENGTHS[:13]):
        write(f"scans/{index:02}.h5", i=index, x=np.full((length, 31 - length), np.nan if index in bad else 1))
    return {"train": "scans", "layout": "files", "fields": {"i": "i", "x": {"pad": True}}}


def arrays_with_bad_ones():
    return arrays(bad=np.argsort(LENGTHS[:13])[-2:]) | {"on_error": "skip"}


def padded_samples(source, world, parts, start=0):
    batches = (batch for rank in range(world) for batch in source.batches(1, start, rank, world, parts))
    pieces = [part.fields for batch in batches for part in batch]
    return {int(index): x.tolist() for fields in pieces for index, x in zip(fields["i"], fields["x"], strict=True)}


@pytest.mark.parametrize(
    "order", [{}, {"shuffle": True}, {"shuffle": True, "shuffle_buffer": 20_000}, {"shuffle_buffer": 1}]
)
@pytest.mark.parametrize("data", [numbers, ids, arrays, arrays_with_bad_ones])
def test_shares_are_padded_like_the_whole_batch(data, order):
    source = splits(**data(), batch_size=6, **order).get("train")
    for start in (0, 1):
        assert padded_samples(source, 3, 2, start) == padded_samples(source, 1, 1, start)


def test_a_batch_is_padded_to_its_own_longest():
    found = padded_samples(splits(**numbers(), batch_size=6).get("train"), 4, 1)
    assert [len(found[index]) for index in range(61)] == [max(LENGTHS[index // 6 * 6 :][:6]) for index in range(61)]


def spelled(batch):
    """Pads each text's letters to the longest that it is given."""
    letters = [torch.tensor(list(each.encode())) for each in batch["text"]]
    return {"row": batch["row"], "letters": torch.nn.utils.rnn.pad_sequence(letters, batch_first=True)}


def collated(samples):
    return spelled(torch.utils.data.default_collate(samples))


@pytest.mark.parametrize("setting", [{"transform": "test_padding.spelled"}, {"collate": "test_padding.collated"}])
def test_what_the_users_functions_pad_does_not_depend_on_the_share(setting):
    path = text("row,text\n" + "".join(f"{row},{'a' * (1 + row * 5 % 11)}\n" for row in range(10)))
    source = splits(path, batch_size=4, shuffle=True, **setting).get("train")

    def rows(world, parts):
        batches = (batch for rank in range(world) for batch in source.batches(0, 0, rank, world, parts))
        return {
            int(row): each.tolist() for b in batches for p in b for row, each in zip(*p.fields.values(), strict=True)
        }

    assert rows(3, 1) == rows(1, 2) == rows(2, 2) == rows(1, 1)


def test_arrays_of_unequal_shape_are_padded_only_if_that_is_asked_for():
    for index, length in enumerate((2, 3, 2, 4)):
        write(f"scans/{index}.h5", x=np.ones(length))
    with pytest.raises(
        TrainkitError, match=r"scans/0.h5 has \(2,\), and scans/1.h5 has \(3,\).*data.fields.x.pad=true"
    ):
        splits("scans", layout="files").get("train")


def test_a_column_with_the_name_of_the_lengths_is_refused():
    with pytest.raises(TrainkitError, match="x_lengths, but that is also a field"):
        splits(parquet(x=[[1], [2, 3]], x_lengths=[7, 8])).get("train")
