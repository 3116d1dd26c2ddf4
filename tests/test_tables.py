import copy
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ENVIRONMENT, close, logged, on_cpu, plain_loop, refusal, weights
from torch import nn
from zoo import CLICKS, TABLES, Clicks, click_loss, clicks, seeded

import trainkit
from trainkit.base.world import World
from trainkit.config.schema import TablesConfig
from trainkit.tables import setup

RULES = ["sgd", "adagrad", "rowwise_adagrad", "adam"]


class RowwiseAdagrad(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            grad = weight.grad.to_dense()
            total = self.state[weight]["sum"] = self.state[weight].get("sum", 0) + grad.square().mean(1, keepdim=True)
            weight -= self.param_groups[0]["lr"] * grad / (total.sqrt() + 1e-8)


REFERENCES = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "rowwise_adagrad": RowwiseAdagrad,
    "adam": torch.optim.SparseAdam,
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("on_card", [False, True])
def test_one_step_with_clipping_micro_batches_and_a_schedule(cards, rule, on_card):
    plain = seeded(Clicks, sparse=True)
    optimizers = [
        torch.optim.SGD(plain.tower.parameters(), 0.05, 0.9),
        REFERENCES[rule]([plain.users.weight, plain.tags.weight], 0.1),
    ]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.8) for each in optimizers]
    losses = plain_loop(plain, clicks(), optimizers, click_loss, 8, clip=0.5, schedulers=schedulers)
    model = seeded(Clicks)
    run = trainkit.run(
        *(
            *CLICKS,
            *TABLES,
            f"tables.optimizer={rule}",
            "data.shuffle=false",
            "trainer.clip_norm=0.5",
            "trainer.micro_batches=3",
        ),
        *(
            "scheduler={_target_:torch.optim.lr_scheduler.ExponentialLR,gamma:0.8}",
            f"placement={cards[0] if on_card else 'cpu'}",
        ),
        model=model,
    )
    assert logged(run, "train/loss") == pytest.approx(losses, abs=1e-5)
    close(on_cpu(model), on_cpu(plain))
    assert model.users.weight.grad is None and type(model.users) is nn.Embedding


@st.composite
def lookups(draw):
    mode = draw(st.sampled_from([None, "sum", "mean", "max"]))
    options = {"padding_idx": draw(st.sampled_from([None, 0, 3]))}
    if mode:
        options |= {"mode": mode, "include_last_offset": draw(st.booleans())}
    calls = []
    for _ in range(draw(st.integers(1, 2))):
        ids = torch.tensor(
            draw(st.lists(st.integers(0, 20), min_size=6, max_size=6)),
            dtype=draw(st.sampled_from([torch.int64, torch.int32])),
        )
        if mode and draw(st.booleans()):
            starts = [0, *sorted(draw(st.lists(st.integers(0, 6), max_size=3))), *[6] * options["include_last_offset"]]
            call = [ids, torch.tensor(starts, dtype=ids.dtype)]
        else:
            call = [ids.view(draw(st.sampled_from([(2, 3), (6, 1)]))), *[None] * bool(mode)]
        calls.append(call + [torch.linspace(-1, 2, 6).view(call[0].shape)] * (mode == "sum" and draw(st.booleans())))
    return (nn.EmbeddingBag if mode else nn.Embedding), options, calls


@settings(max_examples=150)
@given(case=lookups(), on_card=st.booleans())
def test_outputs_and_gradients_are_the_stock_modules(cards, case, on_card):
    kind, options, calls = case
    plain = seeded(kind, 21, 8, **options)
    ours = copy.deepcopy(plain).to(cards[0] if on_card else "cpu")
    with setup.attached({"table": ours}, TablesConfig(optimizer="sgd"), World(), overlap=True) as tables:
        outputs = [[module(*call).cpu() for call in calls] for module in (plain, ours)]
        close(outputs[1], outputs[0])
        tables.after_forward()
        for each in outputs:
            sum(output.sin().sum() for output in each).backward()
        tables.after_backward()
        tables.step(1.0)
    close(ours.weight.cpu(), plain.weight - plain.weight.grad)


@pytest.mark.parametrize("rule", RULES)
def test_results_do_not_depend_on_threads_or_on_measuring_the_norm(rule):
    results, ids = [], seeded(torch.randint, 5000, (2000, 10)) ** 2 // 5000
    for threads, merged in ((1, False), (2, False), (5, True)):
        torch.set_num_threads(threads)
        bag, grad = seeded(nn.EmbeddingBag, 5000, 8, mode="sum"), torch.randn(2000, 8)
        with setup.attached({"bag": bag}, TablesConfig(optimizer=rule), World(), overlap=False) as tables:
            for _ in range(2):
                bag(ids).backward(grad)
                tables.after_backward()
                if merged:
                    tables.merged()
                tables.step(0.1)
        results.append(bag.weight)
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


def test_init_scale_seeds_each_row_by_itself():
    words = *CLICKS, "tables.modules=[users]", "tables.init_scale=0.05", "trainer.max_steps=0"
    small, large = (weights(trainkit.run(*words, f"model.rows={rows}")) for rows in (40, 20_000))
    close(large["users.weight"][:40], small["users.weight"], 0)
    close(large["tower.0.weight"], small["tower.0.weight"], 0)
    rows = large["users.weight"]
    assert (
        rows.abs().max() <= 0.05
        and rows.std().item() == pytest.approx(0.05 / 3**0.5, rel=0.02)
        and rows.mean().abs() < 1e-3
    )
    assert (
        0.8 < small["tags.weight"].std() < 1.2 and not small["tags.weight"][0].any()
    )  # not a table: its constructor's


@pytest.mark.parametrize("bad", [40, -1, 2**40])
@pytest.mark.parametrize("device", ["cpu", "sim:0"])
def test_an_id_outside_its_table(bad, device):
    data = clicks()
    data.datasets["user"][20] = bad
    message = refusal(*CLICKS, *TABLES, f"placement={device}", train=data)
    assert f"id {bad} is outside the table users, which has 40 rows" in message


def test_a_parent_that_reads_the_weight_trains_it_too():
    class Decayed(Clicks):
        def forward(self, user, tags, x):
            return super().forward(user, tags, x) + self.users.weight[:5].square().mean()

    plain, model = seeded(Decayed), seeded(Decayed)
    plain_loop(plain, clicks(), [torch.optim.SGD(plain.parameters(), 0.1)], click_loss, 8)
    trainkit.run(
        *CLICKS,
        *TABLES,
        "tables.optimizer=sgd",
        "optimizer={_target_:torch.optim.SGD,lr:0.1}",
        "data.shuffle=false",
        model=model,
    )
    close(on_cpu(model), on_cpu(plain))


def test_what_cannot_train_by_rows_is_refused():
    model = Clicks()
    model.tower[0].weight = model.users.weight
    assert "tied to tower.0" in refusal(*CLICKS, *TABLES, model=model)
    model = Clicks()
    model.users.max_norm = 1.0
    assert "max_norm" in refusal(*CLICKS, *TABLES, model=model)


def test_kernels_run_where_no_cache_can_be_written():
    code = "import torch; from trainkit.tables import fused; "
    code += "x = torch.zeros(9, 9); fused.fill(x, 0, 'a', 0, 1.0); assert x.all()"
    nowhere = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserWideCacheLocator", "XDG_CACHE_HOME": f"{os.devnull}/cache"}
    subprocess.run([sys.executable, "-c", code], env=ENVIRONMENT | nowhere, check=True)
