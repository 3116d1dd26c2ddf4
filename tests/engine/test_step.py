"""The seams of the step: the order of passes, the check of gradients, and the accumulator of logged values."""

import pytest
import torch
from models import vectors
from support import SGD, like_plain, refusal
from torch import nn

from trainkit.assemble import training
from trainkit.base.world import World
from trainkit.engine.accumulator import Accumulator


def test_another_order_of_passes_trains_alike(monkeypatch):
    counts = []

    def forward_passes_first(micro_batches, forward, backward):
        counts.append(micro_batches)
        for index, loss in enumerate([forward(index) for index in range(micro_batches)]):
            backward(index, loss)

    monkeypatch.setattr(training, "pass_order", lambda *_: forward_passes_first)
    like_plain(lambda: nn.Linear(4, 1), vectors(18), "trainer.micro_batches=3")
    assert counts == [3, 3, 1]


@pytest.mark.parametrize("name", ["1.weight", "1.bias"], ids=["large", "small"])
def test_a_gradient_of_any_size_that_is_not_finite_is_named(name):
    model = nn.Sequential(nn.Linear(4, 400), nn.Linear(400, 400), nn.Linear(400, 1))
    model.get_parameter(name).register_hook(lambda grad: grad.index_fill(0, torch.tensor(399), torch.inf))
    message = refusal(*SGD, "task.loss=torch.nn.MSELoss", model=model, train=vectors())
    assert f"The gradient of {name} is not finite at step 1" in message


@pytest.mark.parametrize(
    ("reduction", "expected"),
    [("mean", 5001 / 3), ("sum", 3_126_250), ("max", 2500), ("min", 1), ("ratio", 1)],
)
def test_thousands_of_logged_values_are_reduced_as_one_list(reduction, expected):
    logged = Accumulator()
    for value in range(1, 2501):
        logged.add("x", torch.tensor(float(value)), value, reduction)
    assert logged.read(World()) == {"x": pytest.approx(expected, rel=1e-12)}
