"""`trainkit.run` inside a caller's process, such as a notebook."""

import random

import models
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import refusal

import trainkit

MSE = "task.loss=torch.nn.MSELoss"


def draws():
    return random.random(), np.random.rand(), torch.rand(()).item()


@pytest.mark.parametrize("fails", [False, True])
def test_the_callers_generators_are_left_alone(fails):
    given = {"model": models.mlp(), "train": models.vectors()}
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    if fails:
        refusal(MSE, "trainer.freeze=[nothing]", **given)
    else:
        trainkit.run(MSE, **given)
    found = draws()
    for restore, state in zip((random.setstate, np.random.set_state, torch.set_rng_state), states, strict=True):
        restore(state)
    assert found == draws()


def test_what_a_run_freezes_and_its_modes_end_with_it():
    class Freezes(trainkit.Callback):
        def on_step(self, run):
            run.model[0].requires_grad_(False)

    model = models.mlp().eval()
    model[-1].bias.requires_grad_(False)
    trainkit.run(MSE, model=model, train=models.vectors(), callbacks=[Freezes()])
    assert [name for name, each in model.named_parameters() if not each.requires_grad] == [f"{len(model) - 1}.bias"]
    assert not model.training


def test_a_test_set_is_scored():
    model, (x, y) = models.mlp(), models.vectors()[:]
    run = trainkit.run(MSE, "command=evaluate", model=model, test=models.vectors())
    assert run["metrics"]["test/loss"] == pytest.approx(F.mse_loss(model(x), y).item())


class Counts(trainkit.Callback):
    def __init__(self, by=1):
        self.total, self.by = 0, by

    def on_step(self, run):
        self.total += self.by

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def test_given_callbacks_of_one_class_each_get_their_state_back():
    for epochs in (1, 3):
        words, given = (f"trainer.epochs={epochs}", "hydra.run.dir=run", "checkpoint.load=auto"), [Counts(), Counts(10)]
        trainkit.run(MSE, *words, model=models.mlp(), train=models.vectors(), callbacks=given)
    assert [each.total for each in given] == [3, 30]


def test_state_that_a_start_hook_makes_is_refused_before_a_step():
    class Opens(Counts):
        def on_start(self, run):
            self.total = object()

    assert "cannot hold" in refusal(MSE, model=models.mlp(), train=models.vectors(), callbacks=[Opens()])
