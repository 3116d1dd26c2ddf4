"""Losses of many forms, in micro-batches and in processes, against the whole batch in a plain loop."""

import functools

import pytest
import torch
import torch.nn.functional as F
from models import seeded
from support import DDP, SGD, close, logged, on_cpu, plain_loop, refusal, weights
from torch import nn
from torch.utils.checkpoint import checkpoint

import trainkit


def sequences(count=27):
    """The first batch has no padding. Later rows have ever less to count, and the last batch has nothing in most."""
    generator = torch.Generator().manual_seed(3)
    x, y = torch.randn(count, 5, 4, generator=generator), torch.randint(3, (count, 5), generator=generator)
    lengths = [5] * 8 + [1, 2, 1, 1, 5, 4, 5, 3] + [0, 0, 0, 0, 2, 0, 5, 1] + [0, 0, 4]
    return torch.utils.data.TensorDataset(
        x, y.masked_fill(torch.arange(5) >= torch.tensor(lengths[:count])[:, None], -100)
    )


def entropy(scores, y, **options):
    return F.cross_entropy(scores.flatten(0, 1), y.flatten(), **options)


def masked(scores, y):
    return scores.square().sum(2) * (y >= 0)


def in_place(scores, y):
    loss = torch.zeros(1)
    loss += entropy(scores, y)
    loss *= 0.5
    return loss


class Halves(torch.autograd.Function):
    @staticmethod
    def forward(ctx, loss):
        return loss.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


ONE_COUNT = {
    "ignored labels": lambda model, s, y: entropy(s, y),
    "class weights": lambda model, s, y: entropy(s, y, weight=torch.tensor([1.0, 2, 5]), label_smoothing=0.1),
    "picked, then a mean": lambda model, s, y: s[y >= 0].square().mean(),
    "picked, then a stock loss": lambda model, s, y: F.smooth_l1_loss(s[y >= 0], torch.ones_like(s[y >= 0])) / 2,
    "a sum over a count": lambda model, s, y: masked(s, y).sum() / (y >= 0).sum(),
    "a clamped count": lambda model, s, y: masked(s, y).sum() / (y >= 0).sum().clamp(min=1),
    "a count with an epsilon": lambda model, s, y: masked(s, y).sum() / ((y >= 0).sum() + 1e-8),
    "Python's max": lambda model, s, y: masked(s, y).sum() / max(int((y >= 0).sum()), 1),
    "one over a count": lambda model, s, y: masked(s, y).sum() * (2 / (y >= 0).sum().clamp(min=1)),
    "without NaN": lambda model, s, y: s.square().masked_fill(y[..., None] < 0, torch.nan).nanmean(),
    "two divisors": lambda model, s, y: masked(s, y).sum() / 2 / len(y),
    "a mean over a share": lambda model, s, y: masked(s, y).mean() / (y >= 0).float().mean(),
    "means, then a sum": lambda model, s, y: s.square().mean(0).sum() / 10,
    "stacked": lambda model, s, y: torch.stack([entropy(s, y), s[y >= 0].abs().mean()]).mean(),
    "in place": lambda model, s, y: in_place(s, y),
    "a penalty": lambda model, s, y: entropy(s, y) + 0.1 * sum(each.square().sum() for each in model.parameters()),
    "a learnt factor": lambda model, s, y: entropy(s, y) * (-model.bias[0]).exp() + model.bias[0],
    "a guard": lambda model, s, y: entropy(s, y) if (y >= 0).any() else s.sum() * 0,
    "a custom backward": lambda model, s, y: Halves.apply(entropy(s, y)),
    "recomputed": lambda model, s, y: checkpoint(lambda s: masked(s, y).sum() / (y >= 0).sum(), s, use_reentrant=False),
}
SUMS = {"a sum": lambda model, s, y: (entropy(s, y, reduction="sum") + s.square().sum()) * 0.01}
TWO_COUNTS = {"two counts": lambda model, s, y: entropy(s, y) + s.square().mean()}
NO_MEAN = {
    "a root": lambda model, s, y: entropy(s, y).sqrt(),
    "a largest": lambda model, s, y: s.max(),
    "a product": lambda model, s, y: s.mean() * s.square().mean(),
    "a factor that is a count": lambda model, s, y: s.square().sum() * (1 / len(y)),
    "a loop over rows": lambda model, s, y: sum(row.square().mean() for row in s) / len(s),
}
ONLY_SCORED = {
    "Dice": lambda model, s, y: 1 - (2 * masked(s, y).sum() + 1) / (s.square().sum() + (y >= 0).sum() + 1),
    "a relative error": lambda model, s, y: masked(s, y).sum().sqrt() / s.square().sum().sqrt(),
    "a smallest": lambda model, s, y: -2 * s.min(),
    "a factor that is a count of tokens": lambda model, s, y: masked(s, y).sum() * (1 / max(int((y >= 0).sum()), 1e-9)),
    "items that are divided": lambda model, s, y: (s.square() / len(y)).sum(),
    "a count for each column": lambda model, s, y: (masked(s, y).sum(0) / (y >= 0).sum(0).clamp(min=1)).mean(),
}
LOSSES = ONE_COUNT | SUMS | TWO_COUNTS | NO_MEAN | ONLY_SCORED


def step(model, batch, name):
    scores, y = model(batch[0]), batch[1]
    return {"loss": LOSSES[name](model, scores, y), "right": (scores.argmax(2) == y)[y >= 0].float().mean()}


def words_for(name):
    return *SGD, f'task.step={{_target_:test_shares.step,name:"{name}"}}', "trainer.log_every=1"


@functools.cache
def plainly(name):
    model = seeded(nn.Linear, 4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    losses = plain_loop(model, sequences(), [optimizer], lambda *given: step(*given, name)["loss"], 8)
    return on_cpu(model), losses


def trained(name, *words):
    model = seeded(nn.Linear, 4, 3)
    run = trainkit.run(*words_for(name), *words, model=model, train=sequences())
    return on_cpu(model), run


def check(name, found, run):
    close((found, logged(run, "train/loss")), plainly(name))


@pytest.mark.parametrize("name", ONE_COUNT | SUMS)
def test_micro_batches(name):
    check(name, *trained(name, "trainer.micro_batches=3"))


@pytest.mark.parametrize("name", ["ignored labels", "a penalty", "a guard", "a sum", "two counts"])
def test_processes(name, two_ranks):
    check(name, *two_ranks(lambda: trained(name, *DDP)))


@pytest.mark.parametrize("name", ["a sum over a count", "a penalty"])
def test_micro_batches_in_processes_on_cards(name, two_ranks):
    check(name, *two_ranks(lambda: trained(name, *DDP, "trainer.micro_batches=2", "simulate.devices=2")))


def test_two_counts_stop_micro_batches_at_the_first_step_where_they_differ():
    message = refusal(*words_for("two counts"), "trainer.micro_batches=2", model=nn.Linear(4, 3), train=sequences())
    assert "loss of step 2 cannot be split exactly, since its terms (cross_entropy at test_shares.py" in message


@pytest.mark.parametrize("name", NO_MEAN)
def test_a_loss_that_is_no_mean_is_refused(name):
    assert "task.weight" in refusal(
        *words_for(name), "trainer.micro_batches=2", model=nn.Linear(4, 3), train=sequences()
    )


@pytest.mark.parametrize("word", ["task.weight=rows", "parallel.allow_coupled=true"])
def test_rows_can_be_asked_for(word):
    check("a factor that is a count", *trained("a factor that is a count", "trainer.micro_batches=3", word))


def test_logged_values_are_weighted_by_their_own_counts():
    runs = (trained("two divisors", f"trainer.micro_batches={parts}")[1] for parts in (1, 3))
    close(*(logged(run, "train/right") for run in runs))


def test_a_batch_without_labels_changes_nothing():
    model, data = seeded(nn.Linear, 4, 3), torch.utils.data.Subset(sequences(), range(16, 20))
    trainkit.run(*words_for("ignored labels"), "optimizer=torch.optim.AdamW", model=model, train=data)
    close(on_cpu(model), on_cpu(seeded(nn.Linear, 4, 3)), 0)


def warming_up(model, batch, step):
    output = model(batch[0])
    return (output - batch[1]).square().mean() + min(1, step / 5) * (output.square().sum() * (1 / len(output)))


def test_a_sum_that_was_silent_in_the_first_test_stops_a_split_run():
    data = torch.utils.data.TensorDataset(torch.randn(24, 4), torch.randn(24, 1))
    with pytest.raises(trainkit.TrainkitError, match="may be a sum or a mean"):
        words = "task.step=test_shares.warming_up", "data.batch_size=8", "trainer.micro_batches=2"
        trainkit.run(*words, model=nn.Linear(4, 1), train=data)


def weighted_l1(output, target):
    return nn.functional.l1_loss(output, target, weight=target.abs())


@pytest.mark.parametrize("layout", ["placement=sim:0", "trainer.micro_batches=2"])
def test_l1_loss_keeps_its_weights(layout):
    data = torch.utils.data.TensorDataset(torch.randn(16, 4), torch.randn(16, 1))
    model, plain = seeded(nn.Linear, 4, 1), seeded(nn.Linear, 4, 1)
    trainkit.run(*SGD, "task.loss=test_shares.weighted_l1", layout, model=model, train=data)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    plain_loop(plain, data, [optimizer], lambda model, batch: weighted_l1(model(batch[0]), batch[1]), 8)
    close(on_cpu(model), on_cpu(plain))


def with_a_floor(output, target):
    return ((output - target).square() * (target > 0)).sum() / (target > 0).sum().clamp(min=1)


def test_a_batch_that_counts_nothing_under_a_floor_still_takes_its_step():
    """Its loss is 0 in a plain loop, where momentum then goes on moving the weights."""
    data = torch.utils.data.TensorDataset(torch.ones(8, 4), torch.tensor([1.0] * 4 + [-1.0] * 4)[:, None])
    model, plain = seeded(nn.Linear, 4, 1), seeded(nn.Linear, 4, 1)
    words = "optimizer={_target_:torch.optim.SGD,lr:0.1,momentum:0.9}", "data.batch_size=4", "data.shuffle=false"
    trainkit.run(*words, "task.loss=test_shares.with_a_floor", "trainer.micro_batches=2", model=model, train=data)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1, 0.9)
    plain_loop(plain, data, [optimizer], lambda model, batch: with_a_floor(model(batch[0]), batch[1]), 4)
    close(on_cpu(model), on_cpu(plain))


@pytest.mark.parametrize("name", [*list(ONE_COUNT)[:-2], *TWO_COUNTS, *NO_MEAN, *ONLY_SCORED])
def test_a_score_is_that_of_one_batch_of_all_samples(name):
    model = seeded(nn.Linear, 4, 3)
    run = trainkit.run(*words_for(name), "command=evaluate", "data.batch_size=4", model=model, val=sequences())
    expected = {f"val/{key}": each.item() for key, each in step(model, sequences().tensors, name).items()}
    assert run["metrics"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("words", [["data.batch_size=27"], ["data.batch_size=9"], [*DDP, "trainer.micro_batches=2"]])
def test_a_sum_is_scored_for_each_row(words, two_ranks):
    def score():
        given = {"model": seeded(nn.Linear, 4, 3), "val": sequences()}
        return trainkit.run(*words_for("a sum"), "command=evaluate", *words, **given)["metrics"]["val/loss"]

    total = step(seeded(nn.Linear, 4, 3), sequences().tensors, "a sum")["loss"].item()
    assert (two_ranks(score) if len(words) > 1 else score()) == pytest.approx(total / 27, rel=1e-5)


class Carries(nn.Linear):
    """As a recurrent model does, whose state has the batch's size."""

    carried = 0

    def forward(self, x):
        self.carried = self.carried / 2 + x
        return super().forward(self.carried)


@pytest.mark.parametrize("size", [1, 9])
def test_the_test_of_a_sum_leaves_a_model_as_it_was(size):
    model, plain = seeded(Carries, 4, 3), seeded(Carries, 4, 3)
    trainkit.run(*words_for("a sum"), "command=evaluate", f"data.batch_size={size}", model=model, val=sequences())
    for rows in sequences().tensors[0].split(size):
        plain(rows)
    close(model.carried, plain.carried, 0)


def test_a_score_does_not_depend_on_the_split(two_ranks):
    def score(*words):
        words = *words_for("two counts"), "command=evaluate", *words
        return trainkit.run(*words, model=seeded(nn.Linear, 4, 3), val=sequences())["metrics"]

    assert two_ranks(lambda: score(*DDP, "trainer.micro_batches=2")) == pytest.approx(score("data.batch_size=27"))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(9, 4), nn.Linear(4, 3)

    def forward(self, x, y):
        return entropy(self.head(self.words((x[..., 0].abs() * 3).long().clamp(max=8))), y)


@pytest.mark.parametrize("layout", ["host", "card", "processes"])
def test_tables_are_weighted_alike(layout, two_ranks):
    def train(*words):
        model, tables = seeded(Tagger), "tables={modules:[words],optimizer:sgd,lr:0.1}"
        return trainkit.run(*SGD, tables, "trainer.micro_batches=2", *words, model=model, train=sequences())

    run = two_ranks(lambda: train(*DDP)) if layout == "processes" else train(*["placement=sim:0"] * (layout == "card"))
    plain = seeded(Tagger)
    plain_loop(plain, sequences(), [torch.optim.SGD(plain.parameters(), 0.1)], lambda model, batch: model(*batch), 8)
    close(weights(run), on_cpu(plain))


@pytest.mark.slow
def test_compiled_modules_below_the_loss():
    def score(*words):
        run = trainkit.run(*SGD, "placement=sim:0", *words, model=seeded(Tagger), train=sequences(), val=sequences())
        return run["metrics"]["val/loss"]

    assert score("trainer.compile=[head]", "trainer.micro_batches=2") == pytest.approx(score(), rel=1e-5)


class InNumPy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores):
        ctx.shape = scores.shape
        return torch.tensor(scores.detach().numpy().mean())

    @staticmethod
    def backward(ctx, gradient):
        return gradient.expand(ctx.shape) / ctx.shape.numel()


def unseen_step(model, batch):
    return InNumPy.apply(model(batch[0]))


def test_a_loss_that_is_computed_out_of_sight_stops_a_split_run():
    words = *SGD, "task.step=test_shares.unseen_step", "trainer.micro_batches=2"
    assert "the result of InNumPyBackward" in refusal(*words, model=nn.Linear(4, 3), train=sequences())
