"""Gradients that torch's DDP alone would refuse, and what a step exchanges."""

import contextlib
import os
import socket
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from models import seeded, vectors
from support import DDP, SGD, close, in_backward, like_plain, on_cpu, plain_loop
from torch import nn
from torch.utils.checkpoint import checkpoint

import trainkit
from trainkit.base.world import World
from trainkit.parallel.ddp import ReplicatedReducer
from trainkit.parallel.group import process_group
from trainkit.parallel.seats import Seat

MSE = "task.loss=torch.nn.MSELoss"
THREE = "parallel.mode=ddp", "parallel.processes=3", "parallel.timeout=60"
COLLECTIVES = "all_reduce", "all_to_all_single", "broadcast"
ON_CARDS = "placement={default:gpu:0,late:gpu:1,first:cpu}", "simulate.devices=4"


class Wide(nn.Module):
    """Its weights are large enough to leave during the backward pass, and are not used in the order of their names."""

    def __init__(self, how="plain"):
        super().__init__()
        self.late, self.last = nn.Linear(520, 520), nn.Linear(520, 1)
        self.first, self.early, self.how = nn.Linear(4, 520), nn.Linear(520, 520), how

    def forward(self, x):
        hidden = self.early(self.first(x).tanh()).tanh()
        if self.how == "twice":
            for _ in range(2):
                hidden = checkpoint(self.late, hidden, use_reentrant=True).tanh()
        elif self.how == "plain":
            hidden = self.late(hidden).tanh()
        elif (chosen := x[:, :1] > 1).any():
            hidden = hidden + chosen * self.late(hidden)
        return self.last(hidden) / 10


@pytest.mark.parametrize("how", ["twice", "in some rows"])
@pytest.mark.parametrize("layout", [("trainer.micro_batches=2",), ON_CARDS], ids=["cpu", "cards"])
def test_a_large_gradient_may_come_twice_or_never(two_ranks, how, layout):
    two_ranks(lambda: bool(like_plain(lambda: Wide(how), vectors(25), *DDP, *layout)))


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.turn = nn.Parameter(torch.randn(2, 4)), nn.Parameter(torch.randn(4, dtype=torch.cfloat))
        self.exact, self.last = nn.Parameter(torch.ones(4, dtype=torch.float64)), nn.Linear(4, 1)
        self.last.weight.register_hook(lambda grad: grad * 0.5)

    def forward(self, x):
        rows = F.embedding((x[:, 0] > 0).long(), self.rows, sparse=True)
        return self.last((x * self.turn).abs() * self.exact.float() + rows) / 4


def test_sparse_complex_double_and_hooked_gradients(two_ranks):
    two_ranks(lambda: bool(like_plain(Unusual, vectors(25), *DDP)))


class Freezes:
    def on_step(self, run):
        run.model.early.requires_grad_(False)


def test_a_parameter_may_be_frozen_during_the_run(two_ranks):
    def train():
        model = seeded(Wide)
        trainkit.run(*SGD, MSE, *DDP, "callbacks.freeze=test_reducer.Freezes", model=model, train=vectors(24))
        return on_cpu(model)

    plain = seeded(Wide)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    optimizer.register_step_post_hook(lambda *_: plain.early.requires_grad_(False))
    plain_loop(plain, vectors(24), [optimizer], lambda model, batch: F.mse_loss(model(batch[0]), batch[1]), 8)
    close(two_ranks(train), on_cpu(plain))


def test_three_processes_resume_to_the_bit(ranks):
    """With three terms, the rounding of a sum depends on where in its bucket a number lies."""

    def train(*words):
        model = seeded(Wide)
        trainkit.run(*SGD, MSE, *THREE, *words, model=model, train=vectors(40))
        return on_cpu(model)

    ranks[3](lambda: train("trainer.max_steps=2", "hydra.run.dir=run"))
    close(ranks[3](lambda: train("checkpoint.load=auto", "hydra.run.dir=run")), ranks[3](train), tolerance=0)


def exchanges(make=Wide):
    """The sizes of the exchanges before the first step, and in the second, where the first layer's turn is marked."""
    events, model = [], make()

    def counted(collective):
        return lambda tensor, *others, **options: (
            events.append(tensor.numel()) or collective(tensor, *others, **options)
        )

    def exchange(world, sent, received, real=World.exchange):
        events.append(memoryview(sent).nbytes // 4)
        real(world, sent, received)

    model.first.register_forward_hook(in_backward(lambda _: events.append("first layer")))
    model.register_forward_pre_hook(lambda *_: events.append("forward"))
    collectives = {name: counted(getattr(dist, name)) for name in COLLECTIVES}
    with mock.patch.multiple(dist, **collectives), mock.patch.object(World, "exchange", exchange):
        trainkit.run(*SGD, MSE, *DDP, model=model, train=vectors(24))
    starts = [index for index, event in enumerate(events) if event == "forward"]
    return events[: starts[0]], events[starts[1] + 1 : starts[2]]


def test_a_step_has_one_small_exchange_beside_its_gradients(two_ranks):
    sizes = [event for event in two_ranks(exchanges)[1] if event != "first layer"]
    assert len([size for size in sizes if size < 100]) == 1


class Narrow(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 30), nn.Linear(30, 1)
        self.register_buffer("scale", torch.ones(30))

    def forward(self, x):
        return self.last(self.first(x) * self.scale)


def test_a_small_model_sends_its_gradients_once_and_no_unchanged_buffers(two_ranks):
    gradients, small = (event for event in two_ranks(lambda: exchanges(Narrow))[1] if event != "first layer")
    assert gradients > 181 > small


class ScalesOnFirstRank:
    def on_step(self, run):
        if run.step == 1 and run.rank == 0:
            run.model.scale.data.mul_(2)


def test_a_buffer_that_changes_follows_the_first_rank(two_ranks):
    def scales():
        model = Narrow()
        trainkit.run(*SGD, MSE, *DDP, "callbacks.own=test_reducer.ScalesOnFirstRank", model=model, train=vectors(24))
        Path(f"scale-{os.environ['RANK']}").write_text(str(model.scale[0].item()))

    two_ranks(scales)
    assert [Path(f"scale-{rank}").read_text() for rank in (0, 1)] == ["2.0", "2.0"]


def test_gradients_leave_while_the_backward_pass_runs(two_ranks):
    events = two_ranks(exchanges)[1]
    assert sum(events[: events.index("first layer")]) >= 520 * 520


def test_the_buckets_have_met_before_the_first_step(two_ranks):
    """NCCL's first collective blocks the host, which within a step could deadlock with a table's exchange."""
    before, in_step = two_ranks(exchanges)
    assert sum(size for size in in_step if size != "first layer" and size > 100) in before


def test_the_reducer_takes_further_parameters(two_ranks):
    def work():
        with process_group(Seat.of_torchrun(), 60) as world:
            model = nn.ParameterList([torch.full([2], world.rank + 1.0) for _ in range(2)])
            with contextlib.closing(ReplicatedReducer(model, world, lambda _: True)) as reducer:
                for trained in ([model[0]], list(model)):
                    model.zero_grad()
                    reducer.set_parameters(trained)
                    reducer.before_backward(is_last=True)
                    sum(each.square().sum() * (world.rank + 1) for each in trained).backward()
                    loss = reducer.reduce(world.rank + 0.5)
            return loss, [each.grad.tolist() for each in model]

    assert two_ranks(work) == (2.0, [[6.0, 6.0], [6.0, 6.0]])


@pytest.mark.parametrize("address", ["127.0.0.1", "localhost"])
def test_with_a_loopback_address_nothing_else_is_listened_on(two_ranks, address):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def listening():
        return {each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}

    def work():
        model, found, before = nn.Linear(4, 1), set(), listening()
        model.register_forward_pre_hook(lambda *_: found.update(listening() - before))
        with mock.patch.dict(os.environ, MASTER_ADDR=address, MASTER_PORT=str(port)):
            del os.environ["TORCHELASTIC_USE_AGENT_STORE"], os.environ["GLOO_SOCKET_IFNAME"]
            trainkit.run(*SGD, MSE, *DDP, model=model, train=vectors(8))
            assert "GLOO_SOCKET_IFNAME" not in os.environ
        return found

    found = two_ranks(work)
    assert ("127.0.0.1", port) in found  # the store
    assert {each.ip for each in found} == {"127.0.0.1"}
