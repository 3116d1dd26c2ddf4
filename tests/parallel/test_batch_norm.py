"""Batch norm in several processes, against one."""

import pytest
import torch
from models import ids, seeded, vectors
from support import DDP, SGD, like_plain, refusal
from torch import nn

import trainkit

MSE = "task.loss=torch.nn.MSELoss"


class Activated(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x + 100).tanh()


def normed(norm=nn.BatchNorm1d, **options):
    """Each row has three values for a channel, so that a batch of one row is possible."""
    first = nn.Sequential(nn.Linear(4, 6), nn.Unflatten(1, (2, 3)), norm(2, **options))
    return nn.Sequential(first, nn.Flatten(), nn.Tanh(), nn.Linear(6, 1))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (normed, ()),
        (lambda: normed(momentum=None, affine=False), ("trainer.recompute=['0']",)),
        (lambda: normed(nn.SyncBatchNorm), ("simulate.devices=2",)),
        (lambda: normed(Activated), ()),
    ],
    ids=["stock", "recomputed", "torch's own, on cards", "a subclass"],
)
def test_uneven_and_empty_shares(make, words, ranks):
    ranks[3](lambda: like_plain(make, vectors(17), *DDP, "parallel.processes=3", *words, tolerance=5e-5) and None)


def test_without_running_statistics_a_score_is_the_whole_batchs(two_ranks):
    def score(*words):
        model = seeded(normed, track_running_stats=False)
        return trainkit.run(*SGD, MSE, "command=evaluate", *words, model=model, val=vectors(17))["metrics"]

    assert two_ranks(lambda: score(*DDP)) == pytest.approx(score())


def test_above_a_table(two_ranks):
    def make():
        return nn.Sequential(nn.Embedding(10, 4), normed())

    def train():
        model, table = seeded(make), "tables={modules:['0'],optimizer:sgd,lr:0.1}"
        trainkit.run(*SGD, MSE, *DDP, table, model=model, train=ids(17))
        return model[1].state_dict()

    torch.testing.assert_close(two_ranks(train), like_plain(make, ids(17))[1].state_dict())


class Chooses(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = normed(), normed()

    def forward(self, x):
        is_second = torch.distributed.is_initialized() and torch.distributed.get_rank() == 1
        return self.right(x) if is_second else self.left(x)


def test_processes_that_reach_different_batch_norms_are_stopped(two_ranks):
    with pytest.raises(trainkit.TrainkitError, match=r"rank 0 is at left\.0\.2, rank 1 is at right\.0\.2"):
        two_ranks(lambda: trainkit.run(*SGD, MSE, *DDP, model=Chooses(), train=vectors()))


def test_check_agrees(two_ranks):
    assert (
        two_ranks(lambda: trainkit.run(*SGD, MSE, *DDP, "command=check", model=normed(), train=vectors(17)))["steps"]
        == 3
    )


def flat():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 1))


@pytest.mark.parametrize("count", [19, 22])
def test_micro_batches_are_those_of_an_accumulating_loop(count):
    model, plain = seeded(flat), seeded(flat)
    trainkit.run(*SGD, MSE, "trainer.micro_batches=2", model=model, train=vectors(count))
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for x, y in torch.utils.data.DataLoader(vectors(count), 8):
        optimizer.zero_grad()
        for inputs, targets in zip(x.split(4), y.split(4), strict=True):
            ((plain(inputs) - targets).square().sum() / len(x)).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_a_pass_with_one_row_is_explained():
    words = *SGD, MSE, "data.batch_size=4", "trainer.micro_batches=2"
    assert "got a single row in step 2" in refusal(*words, model=flat(), train=vectors(7))
