"""Torch's `fully_shard` runs on simulated cards."""

import torch
from models import mlp, seeded
from support import close

from trainkit import sim
from trainkit.parallel.group import process_group
from trainkit.parallel.seats import Seat

WIDTH, DEPTH = 64, 4


def sharded_pass():
    """The whole gradients, and the bytes on the card between the two passes."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    sim.start(2, strict=True)
    sim.support_fully_shard()
    with process_group(Seat.of_torchrun(), 60) as world, torch.sim.device(world.rank):
        card = f"sim:{world.rank}"
        model, mesh = seeded(mlp, WIDTH, DEPTH).to(card), init_device_mesh("sim", (2,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        loss = model(torch.ones(1, 4, device=card)).sum()
        used = sim.counters.used[world.rank]
        loss.backward()
        return [weight.grad.full_tensor().cpu() for weight in model.parameters()], used


def test_gradients_are_plain_and_gathered_weights_are_freed(two_ranks):
    gradients, used = two_ranks(sharded_pass)
    plain = seeded(mlp, WIDTH, DEPTH)
    plain(torch.ones(1, 4)).sum().backward()
    close(gradients, [weight.grad for weight in plain.parameters()])
    assert used < 0.7 * sum(weight.nbytes for weight in plain.parameters())
