"""Rows that affect each other only later in a run, and code that looks so but keeps them apart."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models import seeded
from support import DDP, SGD, close, on_cpu, plain_loop, refusal
from torch import nn

import trainkit

HALVES = "trainer.micro_batches=2"


def rare():
    """The first batch has no positive row."""
    y = torch.zeros(24, 3)
    y[[9, 10, 21], [0, 1, 2]] = 1
    return torch.utils.data.TensorDataset(torch.randn(24, 4, generator=torch.Generator().manual_seed(1)), y)


def errors(s, y):
    return (s - y).square()


def normalised_in_place(s, y, step):
    weights = 1 + 9 * y
    weights /= weights.mean()
    return (errors(s, y) * weights).mean()


def contrastive(s):
    return F.cross_entropy(s @ s.T, torch.arange(len(s)))


def blurred(s, y, step):
    kernel = torch.linspace(1, 2, 3)
    return (errors(s, y) * (kernel / kernel.sum())).mean()


COUPLED = {
    "normalised weights": lambda s, y, step: (errors(s, y) * ((1 + 9 * y) / (1 + 9 * y).mean())).mean(),
    "in place": normalised_in_place,
    "through Python": lambda s, y, step: (errors(s, y) * (1 + y) / (1 + y).mean().item()).mean(),
    "a balance": lambda s, y, step: F.binary_cross_entropy_with_logits(s, y, pos_weight=(1 - y).sum() / (y.sum() + 1)),
    "for each column": lambda s, y, step: (errors(s, y) * (1 + y / (1 + y.sum(0)))).mean(),
    "in a branch": lambda s, y, step: (errors(s, y) * (y / y.mean() if y.any() else 1)).mean(),
    "warmed up from 0": lambda s, y, step: errors(s, y).mean() + step / 10 * contrastive(s),
    "switched on later": lambda s, y, step: errors(s, y).mean() + (contrastive(s) if step else 0),
    "a factor from the rows": lambda s, y, step: errors(s, y).mean() * (1 + int(y.sum())),
}
APART = {
    "a loop over rows": lambda s, y, step: errors(torch.stack([row / row.abs().sum() for row in s]), y).mean(),
    "time first": lambda s, y, step: errors(s - s.T.mean(0)[:, None], y).mean(),
    "heads": lambda s, y, step: errors(torch.stack([s, 2 * s, s.sin(), s.cos()]).mean(0), y).mean(),
    "a constant kernel": blurred,
    "a shift": lambda s, y, step: errors((s - s.max().detach()).softmax(1), y).mean(),
    "a length": lambda s, y, step: errors(
        s[:, : (y >= 0).sum(1).max()] + torch.arange((y >= 0).sum(1).max()), y
    ).mean(),
    "only logged": lambda s, y, step: [errors(s, y).mean(), (s - s.mean()) / s.std(), s @ s.T][0],
}


def loss_of(model, batch, step, name):
    return (COUPLED | APART)[name](model(batch[0]), batch[1], step)


def words_for(name):
    return *SGD, f'task.step={{_target_:test_mixing.loss_of,name:"{name}"}}'


@pytest.mark.parametrize("name", COUPLED)
def test_micro_batches_stop(name):
    assert "parallel.allow_coupled" in refusal(*words_for(name), HALVES, model=nn.Linear(4, 3), train=rare())


def test_processes_stop_at_the_step_and_name_the_line(two_ranks):
    with pytest.raises(trainkit.TrainkitError, match=r"step 2 .* mean at test_mixing.py:\d+ spans several rows"):
        two_ranks(lambda: trainkit.run(*words_for("in a branch"), *DDP, model=nn.Linear(4, 3), train=rare()))


@pytest.mark.parametrize("name", APART)
def test_rows_that_stay_apart(name):
    model, plain = seeded(nn.Linear, 4, 3), seeded(nn.Linear, 4, 3)
    trainkit.run(*words_for(name), HALVES, model=model, train=rare())
    plain_loop(plain, rare(), [torch.optim.SGD(plain.parameters(), 0.1)], lambda *given: loss_of(*given, 0, name), 8)
    close(on_cpu(model), on_cpu(plain))


class Rescales(nn.Linear):
    def forward(self, x):
        return super().forward(x / (1 + (x > 50).float().mean()))


def test_a_model_under_a_stock_loss_is_followed_before_training():
    message = refusal(*SGD, "task.loss=torch.nn.MSELoss", HALVES, model=Rescales(4, 3), train=rare())
    assert "spans several rows" in message


class DrawsInNumPy(nn.Linear):
    def __init__(self, centres):
        super().__init__(4, 3)
        self.centres, self.generator = centres, np.random.default_rng(0)

    def forward(self, x):
        noise = torch.from_numpy(self.generator.normal(size=tuple(x.shape))).float()
        return super().forward(x + noise - (x.mean(0) if self.centres else 0))


def test_draws_outside_torch_are_followed():
    words = *SGD, "task.loss=torch.nn.MSELoss", HALVES
    model, plain = seeded(DrawsInNumPy, False), seeded(DrawsInNumPy, False)
    trainkit.run(*words, model=model, train=rare())
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    plain_loop(plain, rare(), [optimizer], lambda model, batch: F.mse_loss(model(batch[0]), batch[1]), 8)
    close(on_cpu(model), on_cpu(plain))
    assert "allow_coupled" in refusal(*words, model=DrawsInNumPy(True), train=rare())


def mixed_labels(model, batch):
    scores, share = model(batch[0]), np.random.beta(1, 1)
    return share * F.mse_loss(scores, batch[1]) + (1 - share) * F.mse_loss(scores, 1 - batch[1])


def test_a_random_factor_may_differ_between_the_parts():
    run = trainkit.run(*SGD, "task.step=test_mixing.mixed_labels", HALVES, model=nn.Linear(4, 3), train=rare())
    assert run["steps"] == 3
