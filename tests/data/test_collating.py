"""What a collate function makes of a batch does not depend on how the batch is shared out."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from trainkit import TrainkitError
from trainkit.config.data_schema import DataConfig
from trainkit.data.splits import Splits

SEQUENCES = [torch.arange(1, length + 1) for length in (1, 2, 1, 5, 3)]


def parts_of(given, world=2, parts=2, **options):
    """The fields of the first batch's micro-batches, over all processes."""
    config = DataConfig(**{"batch_size": 5, "shuffle": False} | options)
    sources = [Splits(config, 0, given={"train": given}).get("train") for _ in range(world)]
    return [part.fields for rank in range(world) for part in next(sources[rank].batches(0, 0, rank, world, parts))]


def collated(collate, samples=SEQUENCES, **options):
    return parts_of(DataLoader(samples, 5, collate_fn=collate), **options)


def test_padding_is_that_of_the_whole_batch():
    found = collated(lambda samples: {"ids": pad_sequence(samples, True), "names": list(map(str, samples)), "pad": 0})
    assert torch.cat([each["ids"] for each in found]).equal(pad_sequence(SEQUENCES, True))
    assert [name for each in found for name in each["names"]] == list(map(str, SEQUENCES))
    assert [each["pad"] for each in found] == [0] * 4


def test_rows_on_the_second_axis_are_cut_there_even_in_a_square_batch():
    assert torch.cat(collated(pad_sequence), 1).equal(pad_sequence(SEQUENCES))


def test_samples_that_the_function_leaves_out_are_not_counted():
    found = collated(lambda samples: pad_sequence([each for each in samples if len(each) != 2], True), parts=1)
    assert [each.shape for each in found] == [(2, 5), (2, 5)]


@pytest.mark.parametrize("samples", [SEQUENCES, [torch.tensor([each]) for each in range(5)]])
def test_packed_sequences_get_offsets_of_their_own(samples):
    def packed(samples):
        return torch.cat(samples), torch.tensor([0, *map(len, samples[:-1])]).cumsum(0)

    found = [each for ids, offsets in collated(packed, samples) for each in ids.tensor_split(offsets[1:])]
    assert [each.tolist() for each in found] == [each.tolist() for each in samples]


def test_padding_beside_what_cannot_be_cut_is_refused():
    with pytest.raises(TrainkitError, match="padding would depend"):
        collated(lambda samples: (pad_sequence(samples, True), len(samples)))


def test_under_data_sharded_each_part_is_collated_by_itself():
    found = collated(lambda samples: pad_sequence(samples, True), parts=1, sharded=True)
    assert [each.shape for each in found] == [(3, 2), (2, 5)]


def test_a_batch_of_none_is_empty_in_every_process():
    assert collated(lambda samples: None if len(samples) == 5 else pad_sequence(samples, True)) == []


def test_a_process_reads_only_its_share_of_plain_samples():
    class Listing(list):
        def __getitem__(self, index):
            asked.append(index)
            return np.float32(index)

    asked, config = [], DataConfig(batch_size=4, shuffle=False)
    source = Splits(config, 0, given={"train": DataLoader(Listing(range(4)), 4)}).get("train")
    next(source.batches(0, 0, 1, 2))
    assert asked == [2, 3]


@pytest.mark.parametrize(("samples", "expected"), [(11, [3]), (14, [4, 2]), (13, [3, 2])])
def test_a_short_batch_keeps_the_size_of_micro_batches_but_leaves_no_row_alone(samples, expected):
    source = Splits(DataConfig(batch_size=8), 0, given={"train": range(samples)}).get("train")
    assert [part.rows for part in next(source.batches(0, 1, 0, 1, parts=2))] == expected


def test_lists_of_numbers_become_one_tensor():
    (batch,) = parts_of([{"ids": [1, 2, 3], "x": [[0.5], [1.5]], "text": "a"}] * 5, 1, 1)
    assert (batch["ids"].shape, batch["x"].shape, batch["x"].dtype) == ((5, 3), (5, 2, 1), torch.float32)


def test_lists_of_unequal_length_are_refused():
    with pytest.raises(TrainkitError, match=r"data\.collate"):
        parts_of([{"ids": [1]}, {"ids": [1, 2]}], 1, 1)
