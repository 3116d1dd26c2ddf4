"""A parameter that modules on different devices share."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from models import ids, seeded
from support import SGD, close, like_plain, on_cpu, plain_loop, plan_of, refusal, weights
from torch import nn

import trainkit

MSE = "task.loss=torch.nn.MSELoss"
APART = "simulate.devices=2", "placement.default=cuda:0", "placement.head=cuda:1"


class Tied(nn.Module):
    def __init__(self, rows=10, **options):
        super().__init__()
        self.words, self.body, self.head = nn.Embedding(rows, 4, **options), nn.Linear(4, 4), nn.Linear(4, rows)
        self.head.weight = self.words.weight

    def forward(self, tokens):
        return self.head(self.body(self.words(tokens)).tanh()).tanh().mean(1, keepdim=True)


@pytest.mark.parametrize(("words", "head"), list(itertools.permutations(["cpu", "sim:0", "sim:1"], 2)))
@pytest.mark.parametrize("options", [(), ("trainer.micro_batches=3", "trainer.recompute=[head]")], ids=["", "parts"])
def test_training_is_a_plain_loops(words, head, options):
    like_plain(Tied, ids(), "placement=sim:0", f"placement.words={words}", f"placement.head={head}", *options)


@pytest.mark.parametrize("home", ["cpu", "sim:0"])
def test_the_head_computes_on_its_own_card(counters, home):
    model = trainkit.place(Tied(), {"default": home, "head": "sim:1"})
    assert str(model(torch.arange(3)).device) == "sim:1"


def test_the_parameter_stays_one():
    model = like_plain(Tied, ids(), *APART)
    assert model.head.weight is model.words.weight


def test_one_update_follows_the_summed_and_clipped_gradient():
    model, plain = seeded(Tied), seeded(Tied)
    words = "optimizer={_target_:torch.optim.Adam,lr:0.01}", "trainer.clip_norm=0.1", "trainer.micro_batches=2"
    trainkit.run(*SGD, MSE, *APART, *words, model=model, train=ids())
    adam = torch.optim.Adam(plain.parameters(), 0.01)
    plain_loop(plain, ids(), [adam], lambda m, batch: F.mse_loss(m(batch[0]), batch[1]), 8, clip=0.1)
    close(on_cpu(model), on_cpu(plain))


def test_a_checkpoint_is_that_of_one_device():
    together = trainkit.run(*SGD, MSE, "placement=cpu", model=seeded(Tied), train=ids())
    apart = trainkit.run(*SGD, MSE, *APART, model=seeded(Tied), train=ids())
    close(weights(apart), weights(together))


def test_a_change_to_the_replica_reaches_the_parameter():
    def make():
        model = Tied(max_norm=1.0)
        model.add_module("words", model._modules.pop("words"))  # so that the weight lives with the head
        return model

    like_plain(make, ids(), *APART)


def test_the_plan_counts_the_replica():
    plan = plan_of(trainkit.run(*SGD, MSE, *APART, "command=plan", model=Tied(1000), train=ids()))
    assert plan["memory"]["sim:1"]["parameters"] == (1000 * 4 + 1000) * 4


def test_one_module_under_two_paths_cannot_be_put_apart():
    layer = nn.Linear(4, 4)
    message = refusal("placement.0=cpu", "placement.1=sim:0", MSE, model=nn.Sequential(layer, layer), train=ids())
    assert "are one module" in message


def test_offloaded_weights_cannot_have_replicas():
    assert "would need a replica" in refusal(*SGD, MSE, *APART, "offload.words=weights", model=Tied(), train=ids())


class TwoTables(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(10, 1), nn.Embedding(10, 1)
        self.head.weight = self.words.weight

    def forward(self, tokens):
        return self.words(tokens) * self.head(tokens)


def test_tables_cannot_have_replicas():
    words = *SGD, MSE, *APART, "tables.modules=[words,head]"
    assert "would need a replica" in refusal(*words, model=TwoTables(), train=ids())


@pytest.mark.slow
def test_a_replica_inside_a_compiled_module():
    def make():
        model = Tied()
        model.head = nn.Sequential(model.head)
        return model

    like_plain(make, ids(), *APART, "trainer.compile=[head]")


def test_a_replica_crosses_once_each_way_in_a_step(counters):
    trainkit.run(*SGD, MSE, *APART, "trainer.micro_batches=4", model=Tied(1000), train=ids(8))
    weight, activations = 1000 * 4 * 4, 8 * 4 * 4
    assert counters.bytes["sim:0", "sim:1"] == weight + activations


def test_a_derivative_inside_the_step_includes_the_replicas_part():
    class Penalised(Tied):
        def forward(self, tokens, y):
            loss = F.mse_loss(super().forward(tokens), y)
            return loss + torch.autograd.grad(loss, self.words.weight, create_graph=True)[0].square().sum()

    like_plain(Penalised, ids(), *APART, own_loss=True)
