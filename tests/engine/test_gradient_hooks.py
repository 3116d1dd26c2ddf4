"""Hooks on parameters' gradients, and writes to sharded weights, against a plain loop."""

import lightning
import pytest
import torch
import torch.nn.functional as F
from models import mlp, seeded, vectors
from support import DDP, SGD, close, like_plain, on_cpu, plain_loop
from torch import nn

import trainkit

MSE = "task.loss=torch.nn.MSELoss"
SHARD = *DDP, "parallel.shard=['0','1']"
CARD = "simulate.devices=1", "placement=sim:0"


def with_hooks(model):
    mask = (torch.arange(8) > 2)[:, None]
    model[0].weight.register_hook(lambda grad: grad * mask)
    for each in model.parameters():
        each.register_hook(lambda grad: grad.clamp(-0.05, 0.05) / (1 + grad.norm()))

    def halve(weight):
        weight.grad.mul_(0.5)

    model[1][0].bias.register_post_accumulate_grad_hook(halve)
    return model


def hooked():
    return with_hooks(mlp())


@pytest.mark.parametrize("words", [(), CARD, (*CARD, "offload.0=weights")], ids=["cpu", "card", "offload"])
def test_micro_batches(words):
    like_plain(hooked, vectors(), "trainer.micro_batches=3", *words)


@pytest.mark.parametrize("words", [DDP, (*SHARD, "trainer.micro_batches=2")], ids=["ddp", "shard"])
def test_processes_with_an_empty_share(words, two_ranks):
    two_ranks(lambda: like_plain(hooked, vectors(17), *words) and None)


class Renews(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.handles = []
        torch.autograd.graph.register_multi_grad_hook(list(self.parameters()), lambda grads: None)

    def forward(self, x):
        while self.handles:
            self.handles.pop().remove()
        self.handles.append(self.weight.register_hook(lambda grad: grad / 2))
        return super().forward(x)


def test_a_hook_that_each_forward_pass_renews():
    like_plain(Renews, vectors(), "trainer.micro_batches=2")


def plain(make, after=lambda model: None):
    model = seeded(make)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.register_step_post_hook(lambda *_: after(model))
    plain_loop(model, vectors(), [optimizer], lambda model, batch: F.mse_loss(model(batch[0]), batch[1]), 8)
    return on_cpu(model)


class Calls(trainkit.Callback):
    def __init__(self, at_start=lambda model: None, after_step=lambda model: None):
        self.at_start, self.after_step = at_start, after_step

    def on_start(self, run):
        self.at_start(run.model)

    def on_step(self, run):
        self.after_step(run.model)


def trained(make, *words, **calls):
    model = seeded(make)
    trainkit.run(*SGD, *words, model=model, train=vectors(), callbacks=[Calls(**calls)] * bool(calls))
    return on_cpu(model)


def test_hooks_that_a_callback_puts_on_sharded_weights(two_ranks):
    close(two_ranks(lambda: trained(mlp, MSE, *SHARD, at_start=with_hooks)), plain(hooked))


def test_manual_optimization(two_ranks):
    class Manual(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = hooked(), False

        def training_step(self, batch):
            self.optimizers().zero_grad()
            self.manual_backward(F.mse_loss(self.net(batch[0]), batch[1]))
            self.optimizers().step()

    found = two_ranks(lambda: trained(Manual, *DDP))
    close({name.removeprefix("net."): each for name, each in found.items()}, plain(hooked))


def shrink(model):
    model[0].weight.data *= 0.5
    model.append(nn.Tanh())


@pytest.mark.slow
def test_an_object_goes_to_other_processes_with_its_hooks_and_comes_back_transformed():
    found = trained(hooked, MSE, *DDP, "transforms=[test_gradient_hooks.shrink]")
    close(found, plain(lambda: shrink(model := hooked()) or model))


def clip(model):
    for each in model.parameters():
        each.data.copy_(each.data.clamp(-0.3, 0.3))


def test_changing_a_sharded_weight_in_place(two_ranks):
    close(two_ranks(lambda: trained(mlp, MSE, *SHARD, after_step=clip)), plain(mlp, clip))


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (lambda model: model[0].weight.data[:2].zero_(), r":\d+ sets the data"),
        (lambda model: model[0].weight.data.__setitem__(1, 0), "takes a part"),
        (lambda model: setattr(model[0].weight, "data", model[0].weight * 2), "sets the data"),
        (lambda model: setattr(model[0], "weight", nn.Parameter(torch.ones(8, 4))), "replaced or moved 0.weight"),
        (lambda model: model[1].__setitem__(0, nn.Sequential(model[1][0])), "replaced or moved 1.0.weight"),
    ],
)
def test_a_write_that_sharding_would_lose_is_refused(write, expected, two_ranks):
    with pytest.raises(trainkit.TrainkitError, match=expected):
        two_ranks(lambda: trained(mlp, MSE, *SHARD, after_step=write))
