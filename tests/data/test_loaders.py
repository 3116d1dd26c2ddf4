"""A DataLoader as data, against a plain loop over the same loader."""

import h5py
import models
import pytest
import torch
import torch.nn.functional as F
from support import DDP, close, logged, refusal, weights
from torch.utils import data
from torch.utils.data import DataLoader

import trainkit

WORDS = "optimizer={_target_:torch.optim.SGD,lr:0.1}", "task.loss=torch.nn.MSELoss", "trainer.epochs=3"


class Buckets(data.Sampler):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 3

    def __iter__(self):
        return iter(([0, 5, 7], [self.epoch], list(range(8, 17))))


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(models.vectors())


class ManyAtOnce(data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        raise AssertionError

    def __getitems__(self, indices):
        return models.vectors()[indices]


def doubled(samples):
    return [each * 2 for each in data.default_collate(samples)]


def generator():
    return torch.Generator().manual_seed(5)


LOADERS = {
    "drop_last": lambda: DataLoader(models.vectors(), 6, drop_last=True),
    "collate": lambda: DataLoader(models.vectors(), 6, collate_fn=doubled, num_workers=1),
    "generator": lambda: DataLoader(models.vectors(), 5, shuffle=True, generator=generator()),
    "weighted": lambda: DataLoader(
        models.vectors(), 6, sampler=data.WeightedRandomSampler(range(20), 15, generator=generator())
    ),
    "batch_sampler": lambda: DataLoader(models.vectors(), batch_sampler=Buckets()),
    "stream": lambda: DataLoader(Stream(), 6, drop_last=True),
    "getitems": lambda: DataLoader(ManyAtOnce(), 6, collate_fn=list),
}


def plain(loader):
    model = models.seeded(models.mlp)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for epoch in range(3):
        if isinstance(loader.batch_sampler, Buckets):
            loader.batch_sampler.set_epoch(epoch)
        for x, y in loader:
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("kind", LOADERS)
def test_its_batches_are_kept_across_a_resume_on_two_processes(kind, two_ranks):
    words, make = (*WORDS, "model=models.mlp", "hydra.run.dir=run", "checkpoint.load=auto"), LOADERS[kind]
    trainkit.run(*words, "trainer.max_steps=5", train=make())
    close(weights(two_ranks(lambda: trainkit.run(*words, *DDP, train=make()))), plain(make()))


def test_a_plain_shuffle_shows_each_sample_once_in_a_new_order():
    seen = []

    def collate(samples):
        seen.extend(float(x[0]) for x, _ in samples)
        return data.default_collate(samples)

    loader = DataLoader(models.vectors(), 6, shuffle=True, collate_fn=collate)
    assert "set data.batch_size=6" in refusal(*WORDS, "data.batch_size=3", model=models.mlp(), train=loader)
    assert trainkit.run(*WORDS, "data.batch_size=6", model=models.mlp(), train=loader)["steps"] == 12
    assert seen[:20] != seen[20:40] and sorted(seen[:20]) == sorted(models.vectors()[:][0][:, 0].tolist())


def test_a_share_of_a_loader_is_held_out_whole():
    loader = DataLoader(models.vectors(), 6, drop_last=True)
    run = trainkit.run(*WORDS, "data.val={last:0.25}", model=(model := models.mlp()), train=loader)
    x, y = models.vectors()[15:]
    assert run["steps"] == 6 and logged(run, "val/loss")[-1] == pytest.approx(F.mse_loss(model(x), y).item())


@pytest.mark.parametrize(
    ("options", "words", "expected"),
    [
        ({"batch_size": None}, ["trainer.micro_batches=2"], "batch_size=None"),
        ({"sampler": data.DistributedSampler(models.vectors(), 2, 0)}, [], "DistributedSampler"),
        ({"batch_sampler": [[0, 1], [2]]}, ["data.val=0.5"], "own sampler"),
    ],
)
def test_what_cannot_be_shared_is_refused(options, words, expected):
    assert expected in refusal(*WORDS, *words, model=models.mlp(), train=DataLoader(models.vectors(), **options))


def predicting(**options):
    loader = DataLoader(models.vectors(5), **options)
    return ("command=predict", "task.loss=torch.nn.MSELoss", "output=out.h5"), {"test": loader}


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 2, "shuffle": True, "generator": torch.Generator().manual_seed(0)},
        {"batch_size": 2, "sampler": [0, 1, 1, 3, 4]},
        {"batch_sampler": [[0, 1], [2]]},
    ],
)
def test_predictions_that_would_not_match_the_rows_are_refused(options):
    words, given = predicting(**options)
    assert "would not match the rows" in refusal(*words, model=models.mlp(), **given)


def test_a_sampler_may_cut_the_rows_to_predict_as_it_likes():
    (words, given), model = predicting(batch_sampler=[[0], [1, 2, 3], [4]]), models.mlp()
    trainkit.run(*words, model=model, **given)
    with h5py.File("out.h5") as file:
        (predicted,) = (torch.from_numpy(each[:]) for each in file.values())
    torch.testing.assert_close(predicted, model(models.vectors(5)[:][0]))
