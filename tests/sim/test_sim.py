import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from models import CLICKS, seeded, vectors
from support import SGD, close, like_plain, on_cpu, plain_loop, plan_of, refusal
from torch import nn

import trainkit


@pytest.mark.parametrize(
    "operator",
    [torch.add, torch.mm, F.linear, F.mse_loss, lambda a, b: torch.cat([a, b]), lambda a, b: a.masked_fill(b > 0, 1)],
)
def test_mixed_devices_raise(cards, operator):
    with pytest.raises(RuntimeError, match="device"):
        operator(torch.ones(2, 2, device=cards[0]), torch.ones(2, 2))


def test_two_simulated_devices_do_not_mix(counters):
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


def test_a_histogram_of_integers(cards):
    counts = torch.tensor([0, 2, 2, 3], dtype=torch.int32, device=cards[0]).histc(4, 0, 3)
    assert (counts.dtype, counts.tolist()) == (torch.int32, [1, 0, 2, 1])


def test_memory_copies_and_syncs_are_counted(counters):
    values = torch.ones(1000).to("sim:0")
    view = values[:10]
    del values
    assert counters.used[0] == 4000
    view.to("sim:1").sum().item()
    del view
    assert (counters.used[0], counters.peak[0]) == (0, 4000)
    assert counters.transfers() == {"copies": 2, "bytes": 4040, "syncs": 1}


def test_running_out_of_memory_shows_the_plan_and_what_to_move():
    message = refusal(*CLICKS, "model.rows=10000", "placement=sim:0", "simulate.memory=400kB")
    assert all(words in message for words in ("sim:0 out of memory", "placement.users=cpu", "activations"))


def test_each_strict_card_has_its_own_generator(cards):
    torch.manual_seed(0)
    first, host = torch.rand(3, device=cards[0]), torch.rand(3)
    torch.manual_seed(0)
    close(torch.rand(3), host, 0)
    close(torch.rand(3, device=cards[0]), first, 0)
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(3, device=cards[0], generator=torch.Generator())


def test_a_deep_copy_waits_for_a_queued_one(counters):
    queued = torch.tensor([0.5, 2]).pin_memory().to("sim:0", non_blocking=True)
    assert copy.deepcopy(queued).tolist() == [0.5, 2]


def test_strict_copies_are_late(counters):
    pinned, pageable = torch.ones(2).pin_memory(), torch.ones(2)
    late, staged = (each.to("sim:0", non_blocking=True) for each in (pinned, pageable))
    pinned += 1
    pageable += 1
    back = (late * 10 + staged).to("cpu", non_blocking=True)
    assert pinned.is_pinned() and not pageable.is_pinned() and back.isnan().all()
    torch.sim.current_stream(0).record_event().synchronize()
    assert back.tolist() == [21, 21]
    pinned.to("sim:1", non_blocking=True).sum()
    pinned += 1
    with pytest.raises(RuntimeError, match="still queued"):
        torch.sim.synchronize(1)


def test_only_memory_that_went_through_numpy_is_reused_too_early(counters):
    guarded = torch.ones(2).pin_memory().to("sim:0", non_blocking=True)
    unguarded = torch.from_numpy(torch.ones(2).pin_memory().numpy()).to("sim:0", non_blocking=True)
    assert unguarded.isnan().all() and guarded.tolist() == [1, 1]


class Overwrites(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 1).requires_grad_(False), nn.Linear(4, 1)

    def forward(self, x):
        first = self.first(x)
        return first + self.second(x.mul_(3))


def pinned_through_numpy(batch):
    return [torch.from_numpy(each.pin_memory().numpy()) for each in batch]


def test_a_pinned_batch_may_be_changed_and_dropped(cards):
    words = "placement=cpu", f"placement.first={cards[0]}", "data.transform=test_sim.pinned_through_numpy"
    like_plain(Overwrites, vectors(), *words)
    layer, x = trainkit.place(seeded(nn.Linear, 4, 1), cards[0]), torch.ones(1, 4)
    close(layer(pinned_through_numpy([x])[0]).cpu(), seeded(nn.Linear, 4, 1)(x))


class OwnLoss(nn.Linear):
    def forward(self, x, y):
        return F.binary_cross_entropy(super().forward(x).sigmoid(), y)


@pytest.mark.slow
def test_binary_cross_entropy_runs_outside_autocast(cards):
    x, y = vectors().tensors[0], vectors().tensors[1].sigmoid()
    with pytest.raises(RuntimeError, match="unsafe to autocast"), torch.autocast(cards[0].split(":")[0]):
        F.binary_cross_entropy(y.to(cards[0]), y.to(cards[0]))
    words, data = (*SGD, f"placement={cards[0]}", "trainer.precision=bf16"), torch.utils.data.TensorDataset(x, y)
    inside, outside, plain = (
        seeded(OwnLoss, 4, 1),
        nn.Sequential(seeded(nn.Linear, 4, 1), nn.Sigmoid()),
        seeded(OwnLoss, 4, 1),
    )
    trainkit.run(*words, model=inside, train=data)
    trainkit.run(*words, "task.loss=torch.nn.BCELoss", model=outside, train=data)
    plain_loop(plain, data, [torch.optim.SGD(plain.parameters(), 0.1)], lambda m, b: m(*b), 8)
    close([on_cpu(inside), on_cpu(outside[0])], [on_cpu(plain)] * 2, 2e-3)


def test_the_callers_card_stays_current_and_is_what_a_bare_name_means(cards):
    kind, module = cards[0].split(":")[0], torch.get_device_module(cards[0])
    with module.device(cards[1]):
        assert str(trainkit.place(nn.Linear(4, 1), kind).weight.device) == cards[1]
        run = trainkit.run(
            *CLICKS, "placement=cuda", f"simulate.devices={2 * (kind == 'sim')}", "placement.users=gpu:0"
        )
        assert plan_of(run)["modules"]["tower"]["device"] == cards[1] == f"{kind}:{module.current_device()}"


@pytest.mark.slow
def test_work_on_the_cpu_never_looks_for_cards():
    """Torch's own optimizers and its profiler ask, so only trainkit's calls count. is_initialized just reads a flag."""
    script = """
import sys, torch, trainkit, models

def watch(frame, event, _):
    if event == "call" and "torch/cuda/" in frame.f_code.co_filename and frame.f_code.co_name != "is_initialized":
        if "/trainkit/" in frame.f_back.f_code.co_filename:
            print("ASKED", frame.f_code.co_name)

sys.setprofile(watch)
trainkit.place(models.mlp(), "cpu")
trainkit.run(*models.CLICKS, "placement=cpu")
print("then with auto")
trainkit.place(models.mlp(), "auto")
"""
    all_cpu, with_auto = subprocess.check_output([sys.executable, "-c", script], text=True).split("then")
    assert "ASKED" not in all_cpu and "ASKED is_available" in with_auto
