"""Datasets, loaders and streams with a state of their own give a plain loop's batches, also across a resume."""

import itertools
import json
import multiprocessing
import os
import random

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader, get_worker_info

from trainkit import TrainkitError
from trainkit.base import randomness
from trainkit.base.nested import tensors
from trainkit.checkpoint import codec
from trainkit.config.data_schema import DataConfig
from trainkit.data.sampling.order import Cursor
from trainkit.data.sources.shuffle import Computed
from trainkit.data.splits import Splits
from trainkit.internals.numpy import save_global_generator

EPOCHS = 3
NOISE = np.random.default_rng(0)


def opened(given, **options):
    size = {} if isinstance(given, DataLoader) else {"batch_size": 4}
    return Splits(DataConfig(**size | {"shuffle": False} | options), 0, given={"train": given}).get("train")


def values(fields):
    return tensors(fields)[0].tolist()


def stored(state):
    held = {}
    return codec.decode(json.loads(json.dumps(codec.encode(state, "data", held))), held.__getitem__)


def read(source, epoch=0, start=0):
    """Each batch, with the position after it and the state that a checkpoint would hold there."""
    try:
        for number in range(epoch, EPOCHS):
            for done, batch in enumerate(source.batches(number, start, 0, 1), start + 1):
                yield values(batch[0].fields), (number, done), stored(source.state_dict())
            yield None, (number + 1, 0), stored(source.state_dict())
            start = 0
    finally:
        source.close()


def batches_of(steps):
    return [batch for batch, _, _ in steps if batch is not None]


def plain(loader):
    batches = []
    for epoch in range(EPOCHS):
        if hasattr(loader.dataset, "set_epoch"):
            loader.dataset.set_epoch(epoch)
        batches += map(values, loader)
    return batches


class Noisy(data.Dataset):
    def __init__(self, generator=None):
        self.generator = generator

    def __len__(self):
        return 10

    def __getitem__(self, index):
        if self.generator is None:
            self.generator = np.random.RandomState(3)
        return index + self.generator.random()


class GloballyNoisy(Noisy):
    def __getitem__(self, index):
        return index + random.random() + np.random.randn() + torch.rand(()).item()


class Counting(data.IterableDataset):
    """It shards itself by worker, unevenly, and goes back to its start once it has ended."""

    place = epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        info = get_worker_info()
        own = range(14) if info is None else (range(3), range(3, 14))[info.id]
        while self.place < len(own):
            self.place += 1
            yield 100 * self.epoch + own[self.place - 1]
        self.place = 0


class Seeking(Counting):
    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class SeekingOnce(Seeking):
    """It keeps its last place at the end, and a loaded one holds for one pass."""

    loaded = 0

    def load_state_dict(self, state):
        self.loaded = state["place"]

    def __iter__(self):
        first, self.loaded = self.loaded, 0
        for self.place in range(first + 1, 11):
            yield self.place


class Shuffling(data.IterableDataset):
    def __init__(self):
        self.generator = random.Random(1)

    def __iter__(self):
        return iter(self.generator.sample(range(10), 10))


class Negated(DataLoader):
    def __iter__(self):
        return (-batch for batch in super().__iter__())


class CountsEpochs(data.Sampler):
    epoch = 0

    def __len__(self):
        return 2

    def __iter__(self):
        self.epoch += 1
        return iter([[self.epoch, 0, 5], [9]])


def seed_dataset(_):
    get_worker_info().dataset.generator = random.Random(get_worker_info().seed)


def generator():
    return torch.Generator().manual_seed(5)


def with_closure():
    noise = generator()
    return lambda samples: torch.tensor(samples) + torch.rand(len(samples), generator=noise)


def with_global():
    NOISE.bit_generator.state = np.random.default_rng(0).bit_generator.state
    return lambda samples: torch.tensor(samples) + NOISE.random()


def in_workers(dataset, **options):
    return DataLoader(dataset, 4, num_workers=2, generator=generator(), **options)


LOADERS = {
    "attribute": lambda: DataLoader(Noisy(np.random.default_rng(0)), 4, shuffle=True, generator=generator()),
    "made on first use": lambda: DataLoader(Noisy(), 4),
    "closure": lambda: DataLoader(range(10), 4, collate_fn=with_closure()),
    "global variable": lambda: DataLoader(range(10), 4, collate_fn=with_global()),
    "counting sampler": lambda: DataLoader(range(10), batch_sampler=CountsEpochs()),
    "worker_init_fn": lambda: in_workers(Noisy(), worker_init_fn=seed_dataset, shuffle=True),
    "persistent": lambda: in_workers(Noisy(), worker_init_fn=seed_dataset, shuffle=True, persistent_workers=True),
    "workers' seeds": lambda: in_workers(GloballyNoisy()),
    "own __iter__": lambda: Negated(Noisy(random.Random(0)), 4, shuffle=True, generator=generator()),
    "no batch size": lambda: DataLoader(torch.arange(12).view(3, 4), None),
    "stream": lambda: DataLoader(Shuffling(), 4),
    "stream in workers": lambda: in_workers(Counting()),
    "stream with state": lambda: DataLoader(Seeking(), 4),
    "stream that ends on a full batch": lambda: DataLoader(Seeking(), 7),
    "stream with state for one pass": lambda: DataLoader(SeekingOnce(), 4),
    "stream with state in workers": lambda: in_workers(Seeking()),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_the_batches_are_torchs_wherever_it_is_resumed(kind):
    make = LOADERS[kind]
    expected, steps = plain(make()), list(read(opened(make())))
    assert batches_of(steps) == expected
    for index, (_, position, state) in list(enumerate(steps))[:-2][:: 1 + 2 * bool(make().num_workers)]:
        source = opened(make())
        source.load_state_dict(state)
        assert batches_of(steps[: index + 1]) + batches_of(read(source, *position)) == expected, position


@pytest.mark.parametrize("kind", ["attribute", "stream with state", "persistent"])
@pytest.mark.parametrize("used", [0, 2])
def test_a_batch_that_is_put_back_comes_again(kind, used):
    source, resumed = opened(LOADERS[kind]()), opened(LOADERS[kind]())
    batches = source.batches(0, 0, 0, 1)
    list(itertools.islice(batches, used + 1))
    source.put_back()
    batches.close()
    resumed.load_state_dict(stored(source.state_dict()))
    source.close()
    assert batches_of(read(resumed, 0, used)) == plain(LOADERS[kind]())[used:]


def test_a_stream_with_state_is_not_read_again():
    class Listing(Seeking):
        def __iter__(self):
            for value in super().__iter__():
                given.append(value)
                yield value

    given, source = [], opened(Listing())
    source.load_state_dict(next(read(opened(Seeking())))[2])
    list(source.batches(0, 1, 0, 1))
    assert given == list(range(4, 14))


def test_persistent_workers_tell_their_stream_the_epoch():
    found = batches_of(read(opened(DataLoader(Counting(), 4, num_workers=2, persistent_workers=True))))
    assert found == plain(DataLoader(Counting(), 4, num_workers=2))


def test_a_stream_that_does_not_ask_for_its_worker_gives_each_sample_once():
    batches = opened(Shuffling(), workers=2).batches(0, 0, 0, 1)
    assert sorted(value for (part,) in batches for value in values(part.fields)) == list(range(10))


def test_workers_that_repeat_each_other_are_refused():
    with pytest.raises(TrainkitError, match="each of its 2 workers gives the same samples"):
        list(read(opened(DataLoader(Shuffling(), 4, num_workers=2, worker_init_fn=random.seed))))


def test_a_streams_epoch_cannot_be_resumed_with_other_workers():
    source = opened(Counting(), workers=2)
    source.load_state_dict(next(read(opened(Counting())))[2])
    with pytest.raises(TrainkitError, match="read by 0 workers"):
        source.batches(0, 1, 0, 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Noisy(np.random.default_rng(0)),
        lambda: DataLoader(Noisy(), 4, num_workers=2, worker_init_fn=seed_dataset),
    ],
)
def test_no_worker_repeats_a_draw_of_another_worker_or_epoch(make):
    drawn = [round(value % 1, 9) for batch in batches_of(read(opened(make(), workers=2))) for value in batch]
    assert len(set(drawn)) == 10 * EPOCHS


class Processes(Noisy):
    def __getitem__(self, index):
        return os.getpid()


@pytest.mark.parametrize(("persistent", "expected"), [(True, 1), (False, EPOCHS)])
def test_workers_last_as_long_as_the_loader_says(persistent, expected):
    found = batches_of(read(opened(DataLoader(Processes(), 4, num_workers=1, persistent_workers=persistent))))
    assert len(set(itertools.chain(*found))) == expected
    assert not multiprocessing.active_children()


def test_workers_are_started_by_the_loaders_method():
    started = []

    class Context(type(multiprocessing.get_context("fork"))):
        def Process(self, **options):
            started.append(options["target"])
            return super().Process(**options)

    list(opened(DataLoader(range(4), 4, num_workers=2, multiprocessing_context=Context())).batches(0, 0, 0, 1))
    assert len(started) == 2


def test_a_length_and_a_batch_size_may_change_between_epochs():
    samples = list(range(4))
    source = opened(loader := DataLoader(samples, 2))
    list(source.batches(0, 0, 0, 1))
    samples += [4, 5]
    assert [values(part.fields) for (part,) in source.batches(1, 0, 0, 1)] == [[0, 1], [2, 3], [4, 5]]
    loader.batch_sampler.batch_size = 4
    assert [values(part.fields) for (part,) in source.batches(2, 0, 0, 1)] == [[0, 1, 2, 3], [4, 5]]


def test_an_epoch_is_not_resumed_with_another_length():
    source = opened(range(12))
    source.load_state_dict(next(read(opened(range(10))))[2])
    with pytest.raises(TrainkitError, match="had 10 samples"):
        next(source.batches(0, 1, 0, 1))


def test_a_probe_gets_the_same_samples_each_time():
    class Unseeded(Noisy):
        def __getitem__(self, index):
            return np.random.default_rng().random()

    source = opened(Unseeded())
    ((whole,),), (parts,) = source.peek(4), source.peek(4, 2)
    assert [value for part in parts for value in values(part.fields)] == values(whole.fields)


def test_a_probe_uses_a_worker_if_the_dataset_needs_one():
    class OnlyInWorkers(Noisy):
        def __getitem__(self, index):
            return index + get_worker_info().id

    ((batch,),) = opened(DataLoader(OnlyInWorkers(), 4, num_workers=2)).peek(2)
    assert values(batch.fields) == [0, 1]


@pytest.mark.parametrize("samples", [1, 2, 5, 64, 1000])
def test_a_computed_shuffle_has_each_sample_once_for_any_processes(samples):
    order = Computed(samples, 7)
    wholes = list(order.loads(Cursor(6)))
    shares = zip(*(order.loads(Cursor(6, 0, 1, rank, 4)) for rank in range(4)), strict=True)
    assert sorted(np.concatenate(wholes)) == list(range(samples))
    assert [np.concatenate(each).tolist() for each in shares] == [each.tolist() for each in wholes[1:]]


def test_billions_of_samples_are_shuffled_evenly_and_anew_in_each_epoch():
    source = opened(range(10**12), shuffle=True, batch_size=4000)
    first, second = (next(source.batches(epoch, 0, 0, 1))[0].fields for epoch in range(2))
    assert torch.bincount(first // 10**11).sub(400).abs().max() < 80
    assert not set(first.tolist()) & set(second.tolist())


@pytest.mark.parametrize("drawn", [0, 1])
def test_numpys_generator_is_restored_with_any_waiting_number(drawn):
    with randomness.preserved():
        np.random.seed(0)
        np.random.randn(drawn)
        restore = save_global_generator()
        np.random.seed(1)
        np.random.randn(3)
        restore()
        assert np.random.randn(4).tolist() == np.random.RandomState(0).randn(drawn + 4)[drawn:].tolist()
