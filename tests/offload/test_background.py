"""The gradients of offloaded weights travel while the backward pass goes on."""

import torch
from models import seeded
from support import SGD, close
from torch import nn

import trainkit
from trainkit import sim
from trainkit.config.schema import RatesConfig
from trainkit.offload.weights import streaming_weights
from trainkit.placement.move import move_model
from trainkit.plan.inventory import take_inventory

LAYERS, WIDTH = 16, 32
CARD = "sim:0"


def stack():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))


def test_all_but_the_ends_of_a_backward_passs_traffic_is_hidden(counters):
    """A layer's two products take 4 s, and a weight or a gradient crosses in 1 s."""
    model = stack()
    inventory = take_inventory(model)
    move_model(inventory, dict.fromkeys(inventory.modules, torch.device(CARD)), list(inventory.modules))
    x, times = torch.ones(1, WIDTH, device=CARD, requires_grad=True), []
    with streaming_weights(inventory, inventory.modules, [], {torch.device(CARD): model[0].weight.nbytes}):
        for _ in range(3):  # the first learns the order of the weights; the others add to the gradients
            loss = model(x).sum()
            sim.clock.reset(RatesConfig(flops=WIDTH * WIDTH, memory=1e30, link=4 * WIDTH * WIDTH, launch=0))
            loss.backward()
            times.append(sim.clock.end())
    first_weight, last_gradient = 1, 1
    assert times[-1] == first_weight + 4 * LAYERS + last_gradient


def test_a_hook_of_the_users_sees_the_gradient_that_it_would_without_offload():
    def seen(*words):
        model, sums = seeded(stack), []
        model[3].weight.register_post_accumulate_grad_hook(lambda weight: sums.append(weight.grad.cpu().clone()))
        data = torch.utils.data.TensorDataset(torch.ones(8, WIDTH), torch.ones(8, WIDTH))
        common = "task.loss=torch.nn.MSELoss", "simulate.devices=1", "trainer.micro_batches=2"
        trainkit.run(*SGD, *common, *words, model=model, train=data)
        return sums

    close(seen("offload.**=weights"), seen(), 0)
