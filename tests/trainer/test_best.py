"""Which way a monitored value should go, for values that a step returns."""

import models
import pytest
import torch.nn.functional as F
from support import refusal

import trainkit


def step(model, batch):
    output = model(batch[0])
    error, likeness = F.mse_loss(output, batch[1]), F.cosine_similarity(output, batch[1], 0).mean()
    return {"loss": error - likeness, "error": error, "likeness": likeness, "spread": output.std()}


def words(name):
    return "model=models.mlp", "task.step=test_best.step", "data.val=0.25", f"trainer.monitor=val/{name}"


@pytest.mark.parametrize(("name", "mode"), [("error", "min"), ("likeness", "max")])
def test_a_term_of_the_loss_goes_the_way_that_training_pushes_it(name, mode):
    assert trainkit.run(*words(name), train=models.vectors())["best"]["mode"] == mode


def test_any_other_value_needs_a_mode():
    assert "trainer.monitor_mode" in refusal(*words("spread"), train=models.vectors())
