"""Tables in bf16 and fp16: their stochastic rounding, and `tables.dtype`."""

import copy

import pytest
import torch
from models import CLICKS, TABLES, Clicks, clicks, ids, seeded
from row_optimizers import REFERENCES
from support import DDP, SGD, close, logged, on_cpu, plan_of, refusal, weights
from torch import nn

import trainkit
from trainkit.base import mapped
from trainkit.base.world import World
from trainkit.config.schema import TablesConfig
from trainkit.tables import setup
from trainkit.tables.optimizer import Cards

HALVES = torch.bfloat16, torch.float16
BF16 = *CLICKS, *TABLES, "tables.dtype=bf16"


def stepped(rows, grads, rule="sgd", lr=1.0, cards=None, seed=0):
    """These rows after a step with each gradient. The gradients go to the table as they are, in float32."""
    table = nn.Embedding(*rows.shape, _weight=rows)
    config = TablesConfig(optimizer=rule, lr=lr)
    with setup.attached({"table": table}, config, World(), False, cards or Cards(), seed) as tables:
        for grad in grads:
            table(torch.arange(len(rows), device=rows.device))
            tables.end_forward()
            tables.tables[0].lookups[0].grad = grad.to(rows.device)
            tables.end_backward()
            tables.step()
    return table.weight.detach().cpu()


def after_one_step(dtype, card=None, cache=None):
    """Rows of every size, from below fp16's normal numbers to above its largest, and some that are no numbers."""
    sizes = torch.logspace(-8, 5, 60)[:, None]
    rows, grad = (seeded(torch.randn, 2, 60, 8) * sizes).unbind()
    rows[0, :2] = torch.tensor([torch.nan, -torch.inf])
    rows, cards = rows.to(dtype), None
    if card:
        rows = rows.to(card) if cache is None else mapped.of(rows, card)
        cards = Cards(card, [] if cache is None else ["table"], {card: cache or 0})
    return stepped(rows, [grad / 64], cards=cards).float().nan_to_num(7.0)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("start", [1.0, -300.0, 3e-6])
def test_a_value_goes_to_one_of_its_neighbours_in_proportion(dtype, start):
    rows = torch.full((4000, 8), start, dtype=dtype)
    here = rows[0, 0].item()
    there = torch.nextafter(rows[0, 0], 2 * rows[0, 0]).item()
    found = stepped(rows, [torch.full(rows.shape, (here - there) / 8)])
    assert set(found.unique().tolist()) == {here, there}
    moved = (found == there).double()
    assert moved.mean() == pytest.approx(1 / 8, abs=0.006)
    close(moved.T.corrcoef(), torch.eye(8).double(), 0.07)


def test_each_step_and_each_seed_round_anew():
    def moved(*sizes, seed=0):
        grads = [torch.full((4000, 8), -size) for size in sizes]
        return stepped(torch.ones(4000, 8, dtype=torch.bfloat16), grads, seed=seed).flatten().double()

    draws = torch.stack([moved(2**-8), moved(0.0, 2**-8), moved(2**-8, seed=1)])
    close(draws.corrcoef(), torch.eye(3).double(), 0.03)


@pytest.mark.parametrize("dtype", HALVES)
def test_every_number_is_read_and_kept_exactly(dtype):
    rows = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 8)
    found = stepped(rows.clone(), [torch.zeros(rows.shape)])
    torch.testing.assert_close(found, rows, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("cache", [None, 900])
def test_a_card_rounds_as_the_host_does(cards, dtype, cache):
    close(after_one_step(dtype, torch.device(cards[0]), cache), after_one_step(dtype), 0)


def test_a_table_without_kernels_rounds_as_they_do():
    rows, grad = seeded(torch.randn, 8, 50).bfloat16().T, torch.randn(50, 8) / 100
    expected = stepped(rows.contiguous(), [grad])
    close(stepped(rows, [grad]), expected, 0)


@pytest.mark.parametrize("rule", ["rowwise_adagrad", "adam"])
def test_updates_too_small_for_bf16_add_up_as_in_float32(rule):
    grads = [1 + seeded(torch.rand, 500, 8)] * 40
    plain = nn.Parameter(torch.ones(500, 8))
    optimizer = REFERENCES[rule]([plain], 5e-4)
    for grad in grads:
        plain.grad = grad.to_sparse(1)
        optimizer.step()
    found = stepped(torch.ones(500, 8, dtype=torch.bfloat16), grads, rule, 5e-4)
    assert 1 - found.float().mean().item() == pytest.approx(1 - plain.mean().item(), rel=0.05)


def test_init_scale_gives_the_float32_rows_rounded():
    words = *CLICKS, *TABLES, "model.rows=300000", "tables.init_scale=0.05", "trainer.max_steps=0"
    half, full = (weights(trainkit.run(*words, f"tables.dtype={each}"))["users.weight"] for each in ("bf16", "null"))
    close(half, full.bfloat16(), 0)


def test_an_export_and_the_callers_model_are_float32_models_that_score_as_predict():
    model, served, data = seeded(Clicks), Clicks(), clicks()
    run = trainkit.run(*BF16, "trainer.epochs=2", model=model)
    served.load_state_dict(weights(run))
    close(on_cpu(model), on_cpu(served), 0)
    scored = trainkit.run(*BF16, "command=evaluate", f"checkpoint.load={run['folder']}", val=data)
    *inputs, y = data.datasets.values()
    assert scored["metrics"]["val/loss"] == pytest.approx((served(*inputs) - y).square().mean().item(), rel=1e-5)


def test_resuming_is_exact():
    here = "hydra.run.dir=run", "checkpoint.load=auto", "trainer.epochs=2"
    trainkit.run(*BF16, *here, "trainer.max_steps=3")
    close(weights(trainkit.run(*BF16, *here)), weights(trainkit.run(*BF16, "trainer.epochs=2")), 0)


def test_shards_round_as_one_process_does(two_ranks):
    words = *BF16, "tables.optimizer=sgd", "trainer.max_steps=1"
    sharded = weights(two_ranks(lambda: trainkit.run(*words, *DDP)))
    close(sharded["users.weight"], weights(trainkit.run(*words))["users.weight"], 0)


@pytest.mark.parametrize(("first", "then"), [("null", "bf16"), ("bf16", "null")])
def test_a_run_resumes_under_the_other_type(first, then):
    words = *CLICKS, *TABLES, "model.rows=4000", "hydra.run.dir=run", "checkpoint.load=auto"
    before = weights(trainkit.run(*words, f"tables.dtype={first}", "trainer.max_steps=2"))["users.weight"]
    model = Clicks(4000)
    after = weights(trainkit.run(*words, f"tables.dtype={then}", "trainer.max_steps=4", model=model))["users.weight"]
    close(after.float(), model.users.weight.detach(), 0)
    close(after[40:], before[40:].to(after.dtype), 0)


@pytest.mark.parametrize("layout", [(), ("placement=sim:0", "offload.users=weights")])
def test_check_agrees(layout):
    assert trainkit.run(*BF16, *layout, "command=check")["steps"] == 3


def test_a_plan_counts_half_and_leaves_the_callers_model_alone():
    model = seeded(Clicks, 50_000)
    before = copy.deepcopy(on_cpu(model))
    words = *BF16, "command=plan", "tables.optimizer=adam"
    half, full = (plan_of(trainkit.run(*words, *more, model=model)) for more in ([], ["tables.dtype=null"]))
    half, full = (each["memory"]["cpu"] for each in (half, full))
    assert full["parameters"] - half["parameters"] == 2 * 8 * (50_000 + 30)
    assert half["optimizer"] == full["optimizer"]
    close(on_cpu(model), before, 0)


class Catalogue(nn.Module):
    def __init__(self, clamps=False):
        super().__init__()
        self.items, self.clamps = nn.Embedding(10, 4), clamps
        self.items.weight.data = self.items.weight.data.bfloat16().float()

    def forward(self, ids):
        if self.clamps:
            self.items.weight.data[:5].clamp_(-1, 1)
        vectors = self.items(ids).to(self.items.weight) + self.items.weight.new_ones(4)
        return (vectors @ self.items.weight.T).mean(1, keepdim=True)


CATALOGUE = *SGD, "task.loss=torch.nn.MSELoss", "tables={modules:[items],optimizer:sgd,lr:0.1}", "trainer.log_every=1"


@pytest.mark.parametrize("layout", [(), ("placement=sim:0", "offload.items=weights", "tables.cache=1000")])
def test_a_model_that_reads_the_weight_gets_float32(layout):
    half, full = (
        trainkit.run(*CATALOGUE, *layout, f"tables.dtype={dtype}", model=seeded(Catalogue), train=ids(), val=ids(9))
        for dtype in ("bf16", "null")
    )
    assert logged(half, "train/loss")[0] == logged(full, "train/loss")[0]
    assert half["metrics"]["val/loss"] == pytest.approx(full["metrics"]["val/loss"], rel=0.01)


def test_a_change_to_the_float32_copy_is_refused():
    message = refusal(*CATALOGUE, "tables.dtype=bf16", model=Catalogue(clamps=True), train=ids())
    assert "items.weight was changed in place" in message


def test_dtype_without_tables_is_refused():
    assert "tables.dtype is set, but there are no tables" in refusal(*CLICKS, "tables.dtype=bf16")
