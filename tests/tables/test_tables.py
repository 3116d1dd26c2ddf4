import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from models import CLICKS, TABLES, Clicks, click_loss, clicks, ids, seeded
from row_optimizers import REFERENCES
from support import DDP, SGD, close, like_plain, logged, on_cpu, plain_loop, refusal, weights
from torch import nn

import trainkit
from trainkit.base.world import World
from trainkit.config.schema import TablesConfig
from trainkit.tables import setup

RULES = ["sgd", "adagrad", "rowwise_adagrad", "adam"]


@pytest.mark.slow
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


@pytest.mark.slow
@settings(max_examples=150)
@given(case=lookups(), on_card=st.booleans())
def test_outputs_and_gradients_are_the_stock_modules(cards, case, on_card):
    kind, options, calls = case
    plain = seeded(kind, 21, 8, **options)
    ours = copy.deepcopy(plain).to(cards[0] if on_card else "cpu")
    with setup.attached({"table": ours}, TablesConfig(optimizer="sgd", lr=1.0), World(), overlap=True) as tables:
        outputs = [[module(*call).cpu() for call in calls] for module in (plain, ours)]
        close(outputs[1], outputs[0])
        tables.end_forward()
        for each in outputs:
            tables.backward(sum(output.sin().sum() for output in each))
        tables.end_backward()
        tables.step()
    close(ours.weight.cpu(), plain.weight - plain.weight.grad)


@pytest.mark.parametrize("rule", RULES)
def test_results_do_not_depend_on_threads_or_on_measuring_the_norm(rule):
    results, ids = [], seeded(torch.randint, 5000, (2000, 10)) ** 2 // 5000
    for threads, merged in ((1, False), (2, False), (5, True)):
        torch.set_num_threads(threads)
        bag, grad = seeded(nn.EmbeddingBag, 5000, 8, mode="sum"), torch.randn(2000, 8)
        with setup.attached({"bag": bag}, TablesConfig(optimizer=rule), World(), overlap=False) as tables:
            for _ in range(2):
                tables.backward(bag(ids), grad)
                tables.end_backward()
                if merged:
                    tables.merged()
                tables.step()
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


@pytest.mark.slow
def test_kernels_run_where_no_cache_can_be_written():
    code = "import torch; from trainkit.tables import fused; "
    code += "x = torch.zeros(9, 9); fused.fill(x, 0, 'a', 0, 1.0); assert x.all()"
    nowhere = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserWideCacheLocator", "XDG_CACHE_HOME": f"{os.devnull}/cache"}
    subprocess.run([sys.executable, "-c", code], env=os.environ | nowhere, check=True)


TABLE = "tables={modules:[items],optimizer:sgd,lr:0.1}"


class Items(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.items, self.head, self.how = nn.Embedding(10, 4), nn.Linear(4, 1), how
        if how == "hook":
            self.items.weight.register_hook(lambda grad: grad * (torch.arange(10, device=grad.device) > 4)[:, None])

    def forward(self, ids, y):
        ids = ids.clone()
        vectors = self.items.forward(ids) if self.how == "forward" else self.items(ids)
        loss = F.mse_loss(self.head(vectors), y)
        if self.how == "penalty":
            return loss + torch.autograd.grad(loss, self.items.weight, create_graph=True)[0].square().sum()
        if self.how == "backward":  # as adversarial training does
            loss.backward(retain_graph=True)
            size = self.items.weight.grad.norm()
            self.zero_grad()
            return loss * size
        return loss


@pytest.mark.parametrize("how", ["penalty", "backward", "hook", "forward"])
@pytest.mark.parametrize("on_card", [False, True])
def test_a_table_answers_gradient_queries_as_a_stock_module(cards, how, on_card):
    like_plain(lambda: Items(how), ids(), TABLE, f"placement={cards[0] if on_card else 'cpu'}", own_loss=True)


class Scratch(nn.Module):
    """Stock modules refuse this, so the reference makes new tensors."""

    def __init__(self, reuses):
        super().__init__()
        self.items, self.reuses = nn.EmbeddingBag(10, 1, mode="sum"), reuses

    def forward(self, ids):
        ids, offsets = ids.repeat_interleave(2) % 5, torch.arange(len(ids)) * 2
        first = self.items(ids, offsets)
        ids, offsets = (ids.add_(5), offsets.floor_divide_(2)) if self.reuses else (ids + 5, offsets // 2)
        return first - self.items(ids, offsets) / 9


def test_ids_and_offsets_may_be_reused():
    kinds = iter([True, False])
    like_plain(lambda: Scratch(next(kinds)), ids(), TABLE)


class Catalogue(nn.Module):
    def __init__(self, in_training=False):
        super().__init__()
        self.items, self.head, self.in_training = nn.Embedding(10, 4), nn.Linear(4, 1), in_training

    def forward(self, ids):
        vectors = self.items(ids).to(self.items.weight) / len(self.items.weight)
        if self.training and not self.in_training:
            return self.head(vectors)
        penalty = sum(each.square().sum() for each in self.parameters())
        return (vectors @ self.items.weight.detach().T).max(1, keepdim=True).values + penalty.detach()


def test_a_sharded_weight_is_whole_outside_training_and_refused_in_it(two_ranks):
    def work():
        model, (x, y) = like_plain(Catalogue, ids(), TABLE, *DDP), ids(9).tensors
        words = *SGD, *DDP, TABLE, "task.loss=torch.nn.MSELoss", "command=evaluate"
        return trainkit.run(*words, model=model, val=ids(9))["metrics"]["val/loss"], F.mse_loss(
            model.eval()(x), y
        ).item()

    found, expected = two_ranks(work)
    assert found == pytest.approx(expected, rel=1e-5)
    with pytest.raises(trainkit.TrainkitError, match=r"reads items\.weight directly in training"):
        two_ranks(lambda: like_plain(lambda: Catalogue(True), ids(), TABLE, *DDP))


class Thaws:
    def on_step(self, run):
        run.model.requires_grad_(True)


def test_unfreezing_works_for_a_table():
    words = *CLICKS, *TABLES, "callbacks.thaw=test_tables.Thaws"
    assert not weights(trainkit.run(*words, "trainer.freeze=[users]"))["users.weight"].equal(
        seeded(Clicks).users.weight
    )


def test_a_parametrized_table_is_refused():
    model = Clicks()
    nn.utils.parametrizations.weight_norm(model.users)
    assert "users computes its weight" in refusal(*CLICKS, *TABLES, model=model)
