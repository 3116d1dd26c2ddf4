"""Pretrained models under sharding: what the other processes hold while loading, and the chat recipe."""

import pytest
import torch
import transformers
from support import DDP, close, weights
from test_chat import lopsided, make_model, recipe, write
from torch import nn

import trainkit
from trainkit.base import memory
from trainkit.sharding.deferred import Deferred


def unfilled(make):
    deferred = Deferred()
    with deferred.building():
        model = make()
    deferred.finish(model)
    return model


def test_converted_weights_take_no_memory():
    config = transformers.LlamaConfig(vocab_size=16, hidden_size=512, intermediate_size=2048, num_hidden_layers=1)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained("model")
    model = unfilled(lambda: transformers.LlamaForCausalLM.from_pretrained("model", dtype=torch.float32))
    assert [memory.resident(each) for each in model.model.layers[0].mlp.parameters()] == [0, 0, 0]


def test_a_constructor_that_reads_a_weight_sees_its_values():
    def make():
        layer = nn.Linear(200, 200)
        nn.init.constant_(layer.weight, 2)
        layer.total, layer.wide = layer.weight.sum().item(), torch.ones(200, 200).double()
        return layer

    layer = unfilled(make)
    assert (layer.total, layer.wide.sum()) == (80_000, 40_000)


@pytest.mark.parametrize("words", [(), ("transforms=[]",)], ids=["LoRA", "all weights"])
def test_the_chat_recipe_with_validation_and_a_sample(words, two_ranks):
    write(lopsided(21))
    words = recipe(make_model("tiny"), "optimizer={_target_:torch.optim.SGD,lr:0.1}", "trainer.max_steps=3", *words)
    found, expected = two_ranks(lambda: trainkit.run(*words, *DDP, "parallel.shard=auto")), trainkit.run(*words)
    close((weights(found), found["metrics"]["val/loss"]), (weights(expected), expected["metrics"]["val/loss"]))
