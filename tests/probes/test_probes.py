"""What runs before training cannot be seen from the training process."""

import functools
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from models import mlp, seeded, vectors
from support import DDP, SGD, close, like_plain, on_cpu, plain_loop, plan_of, refusal, warnings_of, weights
from torch import nn

import trainkit

MSE = "task.loss=torch.nn.MSELoss"
HALVES = "trainer.micro_batches=2"
PROBED = {
    "plan": ("placement=sim:0",),
    "splitting": ("trainer.micro_batches=2",),
    "replicas": ("parallel.mode=dp", "simulate.devices=2"),
}
SEEN = []


@functools.cache
def large_constant():
    return torch.cos(torch.arange(1 << 20) / 1000.0)


class Marks(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = mlp()
        self.share_memory()

    def forward(self, x):
        SEEN.append(random.random())
        self.inner[0].bias.data += 0.01 * len(x)
        return self.inner(x) * 0 + large_constant()[:1].to(x.device)


class Counted(torch.utils.data.Dataset):
    def __init__(self):
        self.calls, self.file = 0, open("numbers", "rb", buffering=0)  # noqa: SIM115

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.calls += 1
        return torch.full((4,), self.file.read(1)[0] / 100), torch.ones(1)


class CountedSGD(torch.optim.SGD):
    steps = 0

    def step(self, closure=None):
        CountedSGD.steps += 1
        super().step()


@pytest.mark.parametrize("probe", PROBED)
def test_nothing_can_be_seen(probe):
    large_constant.cache_clear()
    SEEN.clear()
    CountedSGD.steps = 0
    Path("numbers").write_bytes(bytes(range(200)))
    model, data = seeded(Marks), Counted()
    trainkit.run(*SGD, MSE, "optimizer={_target_:test_probes.CountedSGD,lr:0}", *PROBED[probe], model=model, train=data)
    calls, draws = 2 if probe == "splitting" else 1, random.Random(0)
    assert [draws.random() for _ in range(calls)] == SEEN
    assert (data.calls, data.file.tell(), CountedSGD.steps, large_constant()[0]) == (8, 8, 1, 1)
    torch.testing.assert_close(model.inner[0].bias.cpu(), seeded(Marks).inner[0].bias + 0.08)


class Signs(nn.Linear):
    def forward(self, x):
        with open("calls", "a") as file:
            file.write("x")
        return super().forward(x)


def test_the_model_is_not_probed_where_nothing_depends_on_it():
    trainkit.run(*SGD, MSE, "simulate.devices=1", "placement=cpu", model=Signs(4, 1), train=vectors(24))
    trainkit.run(
        *SGD, MSE, "trainer.micro_batches=2", "parallel.allow_coupled=true", model=Signs(4, 1), train=vectors(8)
    )
    assert Path("calls").read_text() == "x" * 5


class Force(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = nn.Sequential(nn.Linear(4, 6), nn.Softplus(), nn.Linear(6, 1, bias=False))

    def forward(self, x):
        x = x.detach().requires_grad_()
        return -torch.autograd.grad(self.energy(x).sum(), x, create_graph=True)[0].sum(1, keepdim=True)


@pytest.mark.parametrize("probe", PROBED)
def test_a_model_that_differentiates_itself(probe, capsys):
    like_plain(Force, vectors(), *PROBED[probe])
    assert "Warning" not in capsys.readouterr().err


class Talks(nn.Linear):
    def forward(self, x):
        torch.distributed.all_reduce(torch.ones(1))
        return super().forward(x)


def test_a_model_that_needs_the_other_ranks(two_ranks):
    run = two_ranks(lambda: trainkit.run(*SGD, MSE, *DDP, model=Talks(4, 1), train=vectors(16)))
    assert run["steps"] == 2 and not warnings_of(run)


class OnCardsOnly(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        self.inner, self.fault, self.calls = mlp(), fault, 0
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        assert not x.is_cpu
        self.calls += 1
        self.seen += len(x) if self.fault != "counts calls" else 1
        return self.inner(x - x.mean(0) if self.fault == "centres" else x)


@pytest.mark.parametrize("more", [[], ["trainer.precision=bf16"], ["offload.inner=weights"]])
def test_a_model_that_needs_its_card_is_tested_there_and_left_as_it_was(more):
    def train(*words):
        model = seeded(OnCardsOnly)
        trainkit.run(*SGD, MSE, "placement=sim:0", HALVES, *more, *words, model=model, train=vectors())
        return on_cpu(model), model.calls

    close(train(), train("parallel.allow_coupled=true"), 0)


@pytest.mark.parametrize(("fault", "words"), [("centres", "couples its rows"), ("counts calls", "changes seen")])
def test_a_model_that_needs_its_card_is_refused_there(fault, words):
    assert words in refusal(*SGD, MSE, "placement=sim:0", HALVES, model=OnCardsOnly(fault), train=vectors())


class AsksItsRank(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.inner = nn.Embedding(9, 4), mlp()

    def forward(self, x):
        assert torch.distributed.get_rank() < 2
        return self.inner(self.words((x[:, 0].abs() * 3).long().clamp(max=8)))


def test_tables_and_shards_are_left_as_they_were(two_ranks):
    def train(*words):
        layout = "tables={modules:[words],optimizer:sgd,lr:0.1}", "parallel.shard=[inner]", *DDP
        return trainkit.run(*SGD, MSE, *layout, *words, model=seeded(AsksItsRank), train=vectors())

    close(weights(two_ranks(train)), weights(two_ranks(lambda: train("parallel.allow_coupled=true"))), 0)


@pytest.mark.slow
def test_a_model_from_an_earlier_run_is_probed_again(cards):
    model = mlp()
    for card in cards:
        run = trainkit.run(*SGD, MSE, f"placement={card}", model=model, train=vectors())
        assert plan_of(run)["memory"][card]["activations"] and not warnings_of(run)


@pytest.mark.slow
def test_a_process_whose_children_cannot_run_a_backward_pass():
    """As in a notebook that has trained on CUDA. Here the simulator starts without its precaution against that."""
    script = """
import os, torch, trainkit, trainkit.sim, models, support
backward, torch.Tensor.backward = torch.Tensor.backward, lambda _: None
trainkit.sim.start(1)
torch.Tensor.backward = backward
leaf = torch.ones((), requires_grad=True)
leaf.backward()
if not os.fork():
    try:
        leaf.backward()
    except RuntimeError:
        os._exit(7)
    os._exit(0)
assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
run = trainkit.run(*models.CLICKS, *models.TABLES, "placement.tower=sim:0")
assert support.plan_of(run)["memory"]["sim:0"]["gradients"] and not support.warnings_of(run)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=200)


class Centre(nn.Linear):
    def __init__(self, reads):
        super().__init__(4, 1)
        self.reads = reads
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        centred = x - self.mean if self.reads == ("training" if self.training else "evaluation") else x
        if self.training:
            self.mean.lerp_(x.mean(0), 0.1)
        return super().forward(centred)


@pytest.mark.parametrize("reads", ["training", "evaluation", "never"])
def test_a_buffer_that_notices_micro_batches(reads):
    assert "changes mean, which" in refusal(*SGD, MSE, HALVES, model=Centre(reads), train=vectors())


def test_a_buffer_that_notices_ranks(two_ranks):
    with pytest.raises(trainkit.TrainkitError, match="changes mean, which"):
        two_ranks(lambda: trainkit.run(*SGD, MSE, *DDP, model=Centre("training"), train=vectors()))


class Follows(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = nn.Linear(4, 1), nn.Linear(4, 1).requires_grad_(False)
        self.teacher.load_state_dict(self.student.state_dict())

    def forward(self, x):
        self.teacher.weight.data.lerp_(self.student.weight.data, 0.5)
        return self.student(x) + self.teacher(x)


class WarmsUp(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * (1 if self.calls > 2 else 0.5)


@pytest.mark.parametrize(("make", "name"), [(Follows, "teacher.weight"), (WarmsUp, "calls")])
def test_state_that_each_call_changes_is_refused_in_micro_batches(make, name):
    assert f"changes {name}, which" in refusal(*SGD, MSE, HALVES, model=make(), train=vectors())


@pytest.mark.parametrize("make", [Follows, WarmsUp])
def test_state_that_each_call_changes_is_right_in_processes_with_empty_shares(make, two_ranks):
    def batches():
        return torch.utils.data.DataLoader(vectors(), batch_sampler=[[0, 1, 2], [3], [4, 5, 6, 7], [8, 9]])

    def train(*words):
        model = seeded(make)
        trainkit.run(SGD[0], MSE, *words, model=model, train=batches())
        return model.state_dict()

    torch.testing.assert_close(two_ranks(lambda: train(*DDP)), train())


class Late(nn.Linear):
    """A callback sets its `step`."""

    def __init__(self, how):
        super().__init__(4, 1)
        self.how, self.step = how, 0
        self.register_buffer("shift", torch.zeros(4))
        self.register_buffer("bank", torch.zeros(50_000, 4))
        self.register_buffer("unset", torch.tensor([torch.nan]).double())

    def forward(self, x):
        if self.how == "schedule":
            self.shift = torch.full_like(self.shift, self.step / 10)
        output = super().forward(x + self.shift)
        if self.step >= 1 and self.how == "average":
            self.shift.data.lerp_(x.mean(0), 0.1)
        if self.step >= 1 and self.how == "large":
            self.bank += x.mean(0)
        return output


class Steps(trainkit.Callback):
    def on_step(self, run):
        run.model.step = run.step


def late(how, *words):
    model = seeded(lambda: Late(how))
    trainkit.run(*SGD, MSE, *words, model=model, train=vectors(17), callbacks=[Steps()])
    return on_cpu(model)


@pytest.mark.parametrize(("how", "name"), [("average", "shift"), ("large", "bank")])
def test_a_buffer_that_starts_to_follow_the_rows_later_stops_the_run(how, name, two_ranks):
    for words in ([HALVES], [HALVES, "simulate.devices=1", "placement=sim:0"], DDP):
        with pytest.raises(trainkit.TrainkitError, match=f"step 2 is split, .* changes {name}, which"):
            two_ranks(lambda: late(how, *words)) if words is DDP else late(how, *words)  # noqa: B023
    assert late(how, HALVES, "parallel.allow_coupled=true")[name].any()


def test_a_buffer_that_follows_a_schedule_may_be_split(two_ranks):
    plain = seeded(lambda: Late("schedule"))

    def loss(model, batch):
        value = nn.functional.mse_loss(model(batch[0]), batch[1])
        model.step += 1
        return value

    plain_loop(plain, vectors(17), [torch.optim.SGD(plain.parameters(), 0.1)], loss, 8)
    for found in (late("schedule", HALVES), two_ranks(lambda: late("schedule", *DDP, HALVES))):
        torch.testing.assert_close(found, plain.state_dict(), equal_nan=True)


class CentredLoss(nn.Module):
    def __init__(self, reads, least):
        super().__init__()
        self.reads, self.least = reads, least
        self.register_buffer("centre", torch.zeros(()))

    def forward(self, output, target):
        loss = (output - target + self.centre * self.reads).square().mean()
        if target.max() >= self.least:
            self.centre = 0.9 * self.centre + 0.1 * target.mean()
        return loss


@pytest.mark.parametrize(("reads", "after"), [(0, 0), (1, 0), (1, 10)])
def test_state_of_the_loss_is_held_to_the_same(reads, after, two_ranks):
    loss = f"task.loss={{_target_:test_probes.CentredLoss,reads:{reads},least:{after}}}"
    data = torch.utils.data.TensorDataset(vectors().tensors[0], torch.arange(20.0)[:, None])
    assert "changes task.loss.centre, which" in refusal(*SGD, loss, HALVES, model=mlp(), train=data)
    with pytest.raises(trainkit.TrainkitError, match=r"changes task.loss.centre, which"):
        two_ranks(lambda: trainkit.run(*SGD, loss, *DDP, model=mlp(), train=data))


def test_max_norm_is_right_in_micro_batches_and_refused_in_processes(two_ranks):
    def make():
        model = nn.Sequential(nn.Embedding(12, 4, max_norm=0.3), nn.Linear(4, 1))
        model[0].weight.data *= 0.02  # no row is too long yet
        return model

    data = torch.utils.data.TensorDataset(torch.arange(48) % 12, torch.arange(48.0)[:, None] % 12)
    like_plain(make, data, HALVES)
    with pytest.raises(trainkit.TrainkitError, match="0 has max_norm"):
        two_ranks(lambda: like_plain(make, data, *DDP))


class Keeps(nn.Linear):
    def forward(self, x):
        self.last, self.calls = super().forward(x), getattr(self, "calls", 0) + 1
        return self.last


def test_attributes_that_no_later_call_reads_may_differ():
    like_plain(lambda: Keeps(4, 1), vectors(), HALVES)


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x) - x.mean(0))


def test_noise_does_not_hide_rows_that_affect_each_other():
    assert "couples its rows" in refusal(*SGD, MSE, HALVES, model=Noisy(4, 1), train=vectors())


def jitter(batch):
    return batch[0] + torch.randn_like(batch[0]), batch[1]


def test_a_random_transform_is_not_taken_for_coupled_rows():
    run = trainkit.run(*SGD, MSE, HALVES, "data.transform=test_probes.jitter", model=mlp(), train=vectors())
    assert not warnings_of(run)
