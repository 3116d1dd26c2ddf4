"""Parameters that a callback unfreezes or adds, against a plain loop that does the same."""

import functools
import types

import pytest
import torch
import torch.nn.functional as F
from models import mlp, seeded, vectors
from support import DDP, SGD, close, logged, on_cpu, refusal
from torch import nn

import trainkit

WORDS = "optimizer={_target_:torch.optim.SGD,lr:0.1,momentum:0.9}", "data.batch_size=8", "data.shuffle=false"
WORDS += "task.loss=torch.nn.MSELoss", "trainer.freeze=[body]", "trainer.clip_norm=0.5"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 6), nn.Tanh())
        self.head = nn.Linear(6, 1)

    def forward(self, x):
        return self.head(self.body(x))


def fixed(inputs, outputs):
    layer = nn.Linear(inputs, outputs)
    for each in layer.parameters():
        each.data = torch.linspace(-0.5, 0.5, each.numel()).view_as(each)
    return layer


class Changes:
    def __init__(self, how):
        self.how = how

    def on_start(self, run):
        if run.step >= 2:
            self.build(run.model)

    def build(self, model):
        if self.how == "append":
            model.body.append(fixed(6, 6))
        elif self.how == "replace":
            model.head = fixed(6, 1)

    def on_step(self, run):
        if run.step == 2:
            self.build(run.model)
            run.model.body.requires_grad_(self.how != "replace")
            if self.how in ("group", "append"):
                run.optimizer.add_param_group({"params": list(run.model.body.parameters()), "lr": 0.03})


@functools.cache
def plainly(how):
    model = seeded(Net)
    model.body.requires_grad_(False)
    optimizer = torch.optim.SGD((model if how == "unfreeze" else model.head).parameters(), 0.1, 0.9)
    for step, (x, y) in enumerate(torch.utils.data.DataLoader(vectors(41), 8), 1):
        model.zero_grad()
        F.mse_loss(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        Changes(how).on_step(types.SimpleNamespace(step=step, model=model, optimizer=optimizer))
        if step == 2 and how == "replace":
            optimizer = torch.optim.SGD(model.head.parameters(), 0.1, 0.9)
    return on_cpu(model)


def train(how, *words):
    model = seeded(Net)
    callback = f"callbacks.changes={{_target_:test_unfreezing.Changes,how:{how}}}"
    trainkit.run(*WORDS, callback, *words, model=model, train=vectors(41))
    return on_cpu(model)


KINDS = pytest.mark.parametrize("how", ["unfreeze", "group", "append", "replace"])


@KINDS
@pytest.mark.parametrize("stop", [1, 2, 4])
def test_across_a_resume(how, stop):
    train(how, f"trainer.max_steps={stop}", "hydra.run.dir=first")
    close(train(how, "checkpoint.load=first"), plainly(how))


@KINDS
def test_on_a_card(how, cards):
    close(train(how, f"placement={cards[0]}"), plainly(how))


@KINDS
def test_in_two_processes_and_across_a_resume(how, two_ranks):
    two_ranks(lambda: train(how, *DDP, "trainer.max_steps=4", "hydra.run.dir=first"))
    close(two_ranks(lambda: train(how, *DDP, "checkpoint.load=first")), plainly(how))


def test_an_added_group_follows_the_schedule_and_is_averaged():
    words = "scheduler={warmup:8}", "trainer.ema={decay:0.5}", "data.val=0.2", "trainer.log_every=1"

    def run(*more):
        callback = "callbacks.changes={_target_:test_unfreezing.Changes,how:group}"
        return trainkit.run(*WORDS, callback, *words, *more, model=seeded(Net), train=vectors(50))

    whole, first = run(), run("trainer.max_steps=3")
    assert whole["metrics"]["train/lr/added-1"] == pytest.approx(0.03 * whole["steps"] / 8)
    assert run(f"checkpoint.load={first['folder']}")["metrics"]["val/loss"] == whole["metrics"]["val/loss"]


def test_a_resume_without_the_added_module_is_refused():
    train("append", "trainer.max_steps=3", "hydra.run.dir=first")
    assert "had added body.2" in refusal(*WORDS, "checkpoint.load=first", model=Net(), train=vectors(41))


def thawing_step(model, batch):
    return F.mse_loss(model.requires_grad_(True)(batch[0]), batch[1])


def test_unfreezing_within_a_step_is_refused():
    message = refusal(*WORDS, "task.step=test_unfreezing.thawing_step", model=Net(), train=vectors())
    assert "body.0.weight was unfrozen in the middle of a step" in message


@pytest.mark.parametrize("scheduler", ["StepLR,step_size:1,gamma:0.5", "OneCycleLR,max_lr:0.1,total_steps:7"])
def test_a_group_that_joins_a_second_optimizer_late_is_on_the_schedule(scheduler):
    class Thaws(trainkit.Callback):
        def on_step(self, run):
            run.model[1].requires_grad_(run.step >= 2)

    def rates(*words):
        second = "optimizers.second={modules:['1','2'],optimizer:{_target_:torch.optim.SGD,lr:0.05}}"
        words = *words, second, "param_groups.1.lr=0.02", f"scheduler={{_target_:torch.optim.lr_scheduler.{scheduler}}}"
        words = *SGD, "task.loss=torch.nn.MSELoss", "trainer.max_steps=6", "trainer.log_every=1", *words
        return logged(trainkit.run(*words, model=mlp(), train=vectors(), callbacks=[Thaws()]), "train/lr/second/1")

    assert rates("trainer.freeze=['1']")[-3:] == pytest.approx(rates()[-3:])
