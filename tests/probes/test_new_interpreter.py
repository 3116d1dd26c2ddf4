"""A probe that cannot be forked gets its model through a pipe."""

import io

import torch
from torch import nn

from trainkit.internals import storages
from trainkit.plan.inventory import take_inventory
from trainkit.plan.shape_only import forget_large_values, is_forgotten


def piped(value):
    """The value as it arrives, and the bytes that were sent."""
    pipe = io.BytesIO()
    storages.send(value, pipe, is_forgotten)
    sent = pipe.tell()
    pipe.seek(0)
    return storages.receive(pipe, lambda length: torch.zeros(length, dtype=torch.uint8).untyped_storage()), sent


def test_values_arrive():
    tensors = [torch.randn(3, 5).t(), torch.randn(4).bfloat16(), torch.arange(3).to(torch.uint32), torch.ones(0)]
    torch.testing.assert_close(piped(tensors)[0], tensors, rtol=0, atol=0)


def test_views_go_on_sharing_their_memory():
    whole = torch.zeros(4)
    (arrived, view), _ = piped((whole, whole[2:]))
    view += 1
    assert arrived.tolist() == [0, 0, 1, 1]


def test_a_plan_sends_no_large_weight():
    model = nn.Linear(1024, 1024)
    forget_large_values(take_inventory(model))
    arrived, sent = piped(model)
    assert sent < model.weight.nbytes / 100
    assert (arrived.weight.shape, arrived.bias.tolist()) == (model.weight.shape, model.bias.tolist())
