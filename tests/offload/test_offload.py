"""Dense modules whose weights or optimizer state stay in host memory."""

import functools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from models import CLICKS, Residual, mlp, seeded, vectors
from support import DDP, SGD, close, like_plain, on_cpu, plain_loop, plan_of, refusal, weights
from torch import nn
from torch.utils.checkpoint import checkpoint

import trainkit
from trainkit.base import mapped
from trainkit.base.memory import lazy_zeros
from trainkit.base.transfers import Copying
from trainkit.internals import pytorch

MSE = "task.loss=torch.nn.MSELoss", "data.batch_size=8", "data.shuffle=false"
ADAM = *MSE, "optimizer={_target_:torch.optim.AdamW,lr:0.01}"
ALL = "offload.**=weights"


def mse(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def trained(make, *words, data=None):
    model = seeded(make)
    return model, trainkit.run(*words, model=model, train=data or vectors(24))


def test_mapped_memory_is_the_hosts_and_its_use_is_traffic(counters):
    table = mapped.of(torch.arange(4000.0).view(1000, 4), torch.device("sim:0"))
    assert (table.device, counters.used[0]) == (torch.device("sim:0"), 0)
    ids = torch.tensor([1, 7]).to("sim:0")
    counters.bytes.clear()
    table.index_copy_(0, ids, table[ids] * 2)
    assert counters.bytes == {("cpu", "sim:0"): 32, ("sim:0", "cpu"): 32}
    table.add_(1)
    assert counters.bytes == {("cpu", "sim:0"): 16032, ("sim:0", "cpu"): 16032}
    assert table[7].tolist() == [57, 59, 61, 63]


def test_a_large_host_tensor_is_mapped_where_it_is(cards):
    host = lazy_zeros((1 << 18, 4), torch.float32)
    on_card = mapped.of(host, torch.device(cards[1]))
    on_card[5] += 3
    assert mapped.on_host(on_card[5, 1:]).tolist() == [3, 3, 3]
    assert host.sum() == 12 and str(on_card.device) == cards[1] and mapped.is_mapped(on_card[2:])


def test_a_strict_card_notices_a_copy_that_nobody_waited_for(counters):
    source, target = torch.ones(4, device="sim:0"), torch.zeros(4, device="sim:0")
    copying = Copying([(target, source)], source.device, "to card")
    for too_early in (target.sum, source.zero_):
        with pytest.raises(RuntimeError, match="neither has waited"):
            too_early()
    copying.join()
    assert target.sum() == 4


@pytest.mark.slow
def test_a_model_three_times_the_card_trains_as_a_resident_one_and_resumes_on_the_cpu():
    make, words = functools.partial(Residual, 12, 128), (*ADAM, "trainer.clip_norm=0.5", "trainer.epochs=1")
    card = sum(each.nbytes for each in make().parameters()) // 3
    limited = "placement=sim:0", f"simulate.memory={card}"
    assert "offload.layers.0=weights" in refusal(*words, *limited, model=make(), train=vectors(24))
    resident, _ = trained(make, *words, "placement=sim:0", "trainer.max_steps=2")
    model, run = trained(make, *words, *limited, ALL, "trainer.max_steps=2")
    close(weights(run), on_cpu(resident), 0)
    plan = plan_of(run)
    assert run["peak_bytes"]["sim:0"] == pytest.approx(plan["peak_bytes"]["sim:0"], rel=0.25)
    assert plan["memory"]["cpu"]["registered"] == pytest.approx(4 * 3 * card, rel=0.01)
    assert run["transfers"]["bytes"] / 2 == pytest.approx(plan["traffic_per_step"]["offloaded_bytes"], rel=0.2)

    model, _ = trained(make, *words, "placement=cpu", f"checkpoint.load={run['folder']}")
    plain = seeded(make)
    plain_loop(plain, vectors(24), [torch.optim.AdamW(plain.parameters(), 0.01)], mse, 8, clip=0.5)
    close(on_cpu(model), on_cpu(plain))


class Coupled(torch.optim.Optimizer):
    """Each update depends on all gradients, so it cannot be taken in parts."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        parameters = [each for group in self.param_groups for each in group["params"]]
        norm = torch.stack([each.grad.norm().cpu() for each in parameters]).norm().item()
        for each in parameters:
            state = self.state[each]
            if not state:
                state.update(mean=torch.zeros_like(each), last=each.grad * 0)
            each -= self.param_groups[0]["lr"] * (state["mean"].lerp_(each.grad, 0.5) + state["last"]) / norm
            state["last"] = each.grad


class Looks:
    def on_step(self, run):
        state = [each for own in run.optimizer.state.values() for each in own.values() if each.numel() > 64]
        assert state and all(map(mapped.is_mapped, state))


OPTIMIZERS = {
    **{f"torch.optim.{name}": {} for name in ("Adagrad", "NAdam", "ASGD", "Rprop", "Adafactor")},
    "torch.optim.SGD": {"momentum": 0.9, "weight_decay": 0.1},
    "test_offload.Coupled": {},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"), list(zip(OPTIMIZERS, ["weights", "optimizer"] * 3 + ["weights"], strict=True))
)
def test_any_optimizer_keeps_its_state_in_host_memory_across_a_resume(cards, name, kind):
    make = functools.partial(mlp, 72)
    options = "".join(f",{key}:{value}" for key, value in OPTIMIZERS[name].items())
    words = *MSE, f"optimizer={{_target_:{name},lr:0.01{options}}}", f"placement={cards[0]}", f"offload.**={kind}"
    _, first = trained(make, *words, "trainer.max_steps=2", "callbacks.looks=test_offload.Looks")
    model, _ = trained(make, *words, f"checkpoint.load={first['folder']}", "callbacks.looks=test_offload.Looks")
    plain, optimizer = seeded(make), getattr(torch.optim, name.split(".")[-1], Coupled)
    plain_loop(plain, vectors(24), [optimizer(plain.parameters(), lr=0.01, **OPTIMIZERS[name])], mse, 8)
    close(on_cpu(model), on_cpu(plain))


class Mixed(nn.Module):
    """It ties weights, reads a child's, changes one through `data`, and checkpoints a layer by itself."""

    def __init__(self):
        super().__init__()
        self.first, self.gain = nn.Linear(4, 16), nn.Parameter(torch.tensor(0.5))
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 16)) for _ in "ab")
        self.frozen, self.last = nn.Linear(16, 16).requires_grad_(False), nn.Linear(16, 1)
        self.blocks[1][2].weight = self.blocks[0][0].weight

    def forward(self, x):
        h = self.blocks[0](self.first(x).tanh())
        self.frozen.weight.data.mul_(0.9)
        h = checkpoint(self.blocks[1], self.frozen(h), use_reentrant=False)
        return self.last(F.linear(h, self.first.weight.T).repeat(1, 4) * self.gain)


@pytest.mark.slow
@settings(max_examples=6, phases=[Phase.generate])  # shrinking would take minutes
@given(
    offload=st.sampled_from(["**:weights", "blocks.0:weights,first:optimizer", "blocks.*:optimizer,frozen:weights"]),
    options=st.sets(
        st.sampled_from(
            [
                *("trainer.micro_batches=2", "trainer.clip_norm=0.1", "trainer.recompute=[blocks.0]"),
                *("trainer.precision=bf16", "placement.blocks={1}", "placement.last=cpu"),
            ]
        ),
        min_size=2,
    ),
)
def test_offloading_changes_no_bit(cards, offload, options):
    words = *ADAM, f"placement={cards[0]}", *(each.format(*cards) for each in sorted(options))
    words += ("parallel.allow_coupled=true",)  # each pass changes the frozen weight, alike on both sides
    entries = [f"offload.{each.replace(':', '=')}" for each in offload.split(",")]
    (model, _), (resident, _) = trained(Mixed, *words, *entries), trained(Mixed, *words)
    rounds_ties = cards[0].startswith("cuda") and "trainer.precision=bf16" in options  # CUDA's autocast shares casts
    close(on_cpu(model), on_cpu(resident), 0.03 * rounds_ties)
    assert not any(vars(each) or pytorch.has_gradient_hooks(each) for each in model.parameters())


@pytest.mark.parametrize(
    "words", [["trainer.precision=bf16", "trainer.freeze=[layers]"], ["trainer.recompute=[layers.*]"]]
)
def test_the_backward_pass_keeps_no_weights_on_the_card(words):
    model, run = trained(lambda: Residual(24, 64), *SGD, *MSE, "placement=sim:0", ALL, *words, data=vectors(2))
    assert run["peak_bytes"]["sim:0"] < sum(each.nbytes for each in model.parameters()) / 4


class Signs(nn.Module):
    """As binary networks do, it changes a weight behind autograd's back, and changes it back."""

    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, x):
        middle = self.layers[1][0].weight.data
        h, before = self.layers[0](x), middle.clone()
        middle.sign_()
        h = self.layers[1](h)
        middle.copy_(before)
        return self.layers[2](h)


def test_a_weight_that_changes_is_not_fetched_early_or_cast_again(cards):
    words = *ADAM, f"placement={cards[0]}", "trainer.precision=bf16"
    close(on_cpu(trained(Signs, *words, ALL)[0]), on_cpu(trained(Signs, *words)[0]), 0)


class Changes(nn.Linear):
    def forward(self, x):
        y = super().forward(x).exp()
        return y.mul_(2)


def test_autograd_still_refuses_a_changed_activation():
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        trained(lambda: Changes(4, 1), *ADAM, "placement=sim:0", ALL)


class CountsSteps:
    def on_start(self, run):
        CountsSteps.seen = []
        run.optimizer.register_step_post_hook(lambda optimizer, *_: self.seen.append(len(optimizer.state)))


def test_hooks_on_the_optimizer_see_each_step_once_and_whole():
    trained(mlp, *ADAM, "placement=sim:0", ALL, "callbacks.count=test_offload.CountsSteps")
    assert CountsSteps.seen == [6, 6, 6]


@pytest.mark.slow
def test_data_parallel_leaves_offloaded_weights_alone():
    words = "simulate.devices=2", "placement=gpu:0", "parallel.mode=dp", "offload={1:weights,2:optimizer}"
    model, run = trained(lambda: mlp(depth=2), *ADAM, *words)
    modules, plain = plan_of(run)["modules"], seeded(mlp, depth=2)
    assert (modules["1"]["parallel"], modules["2"]["parallel"]) == ("none", "dp")
    plain_loop(plain, vectors(24), [torch.optim.AdamW(plain.parameters(), 0.01)], mse, 8)
    close(on_cpu(model), on_cpu(plain))
    assert "1.0 has its weights offloaded" in refusal(
        *ADAM, *words, "parallel.modules=['1']", model=mlp(depth=2), train=vectors()
    )


def test_under_ddp(two_ranks):
    words = *DDP, "simulate.devices=2", "offload.layers=weights", "offload.last=optimizer", "trainer.micro_batches=2"
    two_ranks(lambda: like_plain(Residual, vectors(), *words) and None)


@pytest.mark.slow
def test_the_other_commands():
    words = *CLICKS, "simulate.devices=1", "data.val=0.25"
    run = trainkit.run(*words, "offload.tower=optimizer", "trainer.compile=[tower]")
    words = *words, ALL, f"checkpoint.load={run['folder']}"
    assert trainkit.run(*words, "command=evaluate")["metrics"]["val/loss"] == run["metrics"]["val/loss"]
    trainkit.run(*words, "command=predict", "data.test={_target_:models.clicks}", "output=out.csv")
    assert len(Path("out.csv").read_text().splitlines()) == 35
    assert trainkit.run(*words, "command=check")["differences"]["update"] < 1e-3
    modules = plan_of(trainkit.run(*words, "command=plan"))["modules"]
    assert (modules["users"]["device"], modules["users"]["offload"]) == ("sim:0", "weights")


def test_auto_counts_what_is_offloaded():
    words = *ADAM, "simulate={devices:1,memory:300kB}", "command=plan"
    for extra, devices in (([], {"sim:0", "cpu"}), ([ALL], {"sim:0"})):
        _, run = trained(lambda: Residual(12, 128), *words, *extra)
        assert {each["device"] for each in plan_of(run)["modules"].values()} == devices


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["offload.first=weights", "placement.first=cpu"], "first is on the CPU (placement.first=cpu)"),
        (["offload.frist=weights"], "Did you mean first?"),
        (["offload.first=all"], "offload.first"),
        (["offload.blocks=weights", "offload.blocks.*=optimizer"], "offload.blocks=weights has no effect"),
        (["offload.blocks.0=weights", "offload.blocks.1=optimizer"], "blocks.0.0 and blocks.1.2 share a parameter"),
        (["offload.f*=weights", "offload.*t=optimizer"], "both match first"),
        (["offload.first=weights", "trainer.compile=[first]"], "take first out of trainer.compile"),
        (["offload.first=optimizer", "optimizer={_target_:torch.optim.LBFGS}"], "cannot be used with offload"),
        (
            ["offload.first=weights", "tables.cache=1MB"],
            "tables.cache is set, but no float32 or 16-bit table is offloaded",
        ),
    ],
)
def test_refusals(words, message):
    assert message in refusal(*ADAM, "placement=sim:0", *words, model=Mixed(), train=vectors())


def test_a_host_that_refuses_to_register(counters, monkeypatch):
    monkeypatch.setattr(counters, "most_registered", 100)
    message = refusal(*ADAM, "placement=sim:0", "offload.0=weights", model=mlp(), train=vectors())
    assert "refused to register 128 B" in message and "placement.<path>=cpu" in message
