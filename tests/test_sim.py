import copy

import pytest
import torch
import torch.nn.functional as F
from support import close, refusal
from torch import nn
from zoo import CLICKS, seeded


@pytest.mark.parametrize(
    "operator",
    [torch.add, torch.mm, F.linear, F.mse_loss, lambda a, b: torch.cat([a, b]), lambda a, b: a.masked_fill(b > 0, 1)],
)
def test_mixed_devices_raise(cards, operator):
    with pytest.raises(RuntimeError, match="device"):
        operator(torch.ones(2, 2, device=cards[0]), torch.ones(2, 2))


def test_two_simulated_devices_do_not_mix(ledger):
    with pytest.raises(RuntimeError, match="sim:0 and sim:1"):
        torch.ones(2, device="sim:0") + torch.ones(2, device="sim:1")


def test_host_scalars_and_indices_are_allowed(cards):
    values = torch.arange(4.0, device=cards[1])
    assert (values * torch.tensor(2.0))[torch.tensor([1, 3])].tolist() == [2, 6]


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.MaxPool2d(2)), (2, 2, 8, 8)),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), (2, 3, 8)),
        (lambda: nn.LSTM(4, 4), (3, 2, 4)),
        (lambda: nn.GRU(4, 4), (3, 2, 4)),
    ],
)
def test_gradients_are_the_cpus(cards, make, shape):
    plain, x = seeded(make), torch.randn(shape)
    moved = copy.deepcopy(plain).to(cards[1])
    for model, inputs in ((plain, x), (moved, x.to(cards[1]))):
        model(inputs)[0].sin().mean().backward()
    close([each.grad.cpu() for each in moved.parameters()], [each.grad for each in plain.parameters()])


def test_memory_copies_and_syncs_are_counted(ledger):
    values = torch.ones(1000).to("sim:0")
    view = values[:10]
    del values
    assert ledger.used[0] == 4000
    view.to("sim:1").sum().item()
    del view
    assert (ledger.used[0], ledger.peak[0]) == (0, 4000)
    assert ledger.transfers() == {"copies": 2, "bytes": 4040, "syncs": 1}


def test_running_out_of_memory_shows_the_plan_and_what_to_move():
    message = refusal(*CLICKS, "model.rows=10000", "placement=sim:0", "simulate.memory=400kB")
    assert all(words in message for words in ("sim:0 out of memory", "placement.users=cpu", "activations"))
