"""Errors from inside torch say where they are."""

import pytest
import torch
from models import vectors
from support import SGD, refusal
from torch import nn


class PadsOnHost(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, returns_host):
        ctx.returns_host = returns_host
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.cpu() if ctx.returns_host else grad + torch.zeros(grad.shape), None


class Layer(nn.Linear):
    def __init__(self, returns_host):
        super().__init__(4, 1)
        self.returns_host = returns_host

    def forward(self, x):
        return PadsOnHost.apply(super().forward(x), self.returns_host)


@pytest.mark.parametrize(
    ("returns_host", "place"),
    [(False, f"The backward pass, in backward at {__file__}:18,"), (True, "The backward pass of PadsOnHost")],
    ids=["raised inside", "found by autograd"],
)
def test_a_device_error_in_a_custom_backward_pass(cards, returns_host, place):
    words = *SGD, "task.loss=torch.nn.MSELoss", f"placement={cards[0]}"
    assert place in refusal(*words, model=Layer(returns_host), train=vectors())


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, one, other):
        ctx.save_for_backward(one, other)
        return one * other

    @staticmethod
    def backward(ctx, grad):
        one, other = ctx.saved_tensors
        return grad * other, grad * one


class Multiplies(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 1), nn.Linear(4, 1)

    def forward(self, x):
        return Product.apply(self.left(x), self.right(x))


def test_a_custom_function_with_inputs_on_two_devices():
    words = *SGD, "task.loss=torch.nn.MSELoss", "placement=sim:0", "placement.right=sim:1"
    assert "Product was given tensors on sim:0 and sim:1" in refusal(*words, model=Multiplies(), train=vectors())
