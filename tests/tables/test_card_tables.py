"""Tables on a card, and offloaded ones behind their cache. test_tables.py compares both with the stock modules."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from models import CLICKS, TABLES, Clicks, click_loss, clicks, ids, seeded
from support import DDP, close, like_plain, logged, on_cpu, plain_loop, plan_of, refusal, warnings_of, weights
from test_tables import RULES, TABLE, Catalogue
from test_triton import by_stock_modules, trained
from torch import nn

import trainkit
from trainkit.base import mapped
from trainkit.base.world import World
from trainkit.config.schema import TablesConfig
from trainkit.recipes.recsys.zipf import zipf_ids
from trainkit.tables import setup
from trainkit.tables.cache import slot_bytes
from trainkit.tables.optimizer import Cards

OFFLOADED = "offload.users=weights", "offload.tags=weights", "tables.cache=1kB"


@pytest.mark.slow
@settings(max_examples=10, phases=[Phase.generate])
@given(rule=st.sampled_from(RULES), width=st.integers(1, 9), cache=st.integers(0, 5000), repeats=st.integers(1, 70))
def test_any_cache_gives_the_resident_bits_and_the_stock_numbers(cards, rule, width, cache, repeats):
    card = torch.device(cards[0])
    found = trained(card, rule, width, cache, repeats=repeats)
    close(found, trained(card, rule, width, None, repeats=repeats), 0)
    close(found, by_stock_modules(rule, width, repeats=repeats))


def test_the_host_does_not_wait_for_tables(counters):
    trained(torch.device("sim:0"), "adam", 4, 900, steps=1)
    once, counters.syncs = counters.syncs, 0
    trained(torch.device("sim:0"), "adam", 4, 900, steps=3)
    assert counters.syncs == once


def traffic(counters, share, batches, trains=True):
    """The bytes that cross in each step, for 20,000 offloaded rows."""
    card, table = torch.device("sim:0"), nn.Embedding(20_000, 32).requires_grad_(trains)
    table.weight.data, crossed = mapped.of(table.weight, card), []
    cards = Cards(card, ["table"], {card: int(share * 20_000 * slot_bytes("rowwise_adagrad", 32))})
    with setup.attached({"table": table}, TablesConfig(), World(), False, cards) as rows:
        for batch in torch.from_numpy(batches).to(card):
            before, loss = counters.bytes.total(), table(batch).sum()
            rows.end_forward()
            if trains:
                rows.backward(loss)
                rows.end_backward()
                rows.step()
            crossed.append(counters.bytes.total() - before)
    return crossed


@pytest.mark.parametrize("trains", [True, False])
def test_a_small_cache_saves_traffic_and_follows_ids_that_drift(counters, trains):
    batches = zipf_ids(np.random.default_rng(0), 20_000, 24 * 1024, exponent=1.2).reshape(24, -1)
    batches[12:] = (batches[12:] * 7 + 5_003) % 20_000
    without, cached = traffic(counters, 0, batches[:1], trains)[0], traffic(counters, 0.05, batches, trains)
    assert max(cached[11], cached[23]) < 0.6 * without and cached[12] > 1.3 * cached[11]


@pytest.mark.slow
def test_a_table_ten_times_the_card_trains_as_a_resident_one_and_resumes_on_the_cpu():
    words = *CLICKS, *TABLES, "model.rows=100000", "tables.optimizer=adam", "data.shuffle=false", "data.val=null"
    limited = "placement=sim:0", "simulate.memory=320kB", "trainer.max_steps=4", "checkpoint.every=2"
    assert "offload.users=weights" in refusal(*words, *limited)
    run = trainkit.run(*words, *limited, "offload.users=weights")
    close(weights(run), weights(trainkit.run(*words, "placement=sim:0", "trainer.max_steps=4")), 0)
    assert list(Path(run["folder"], "checkpoints/last").glob("changes-*"))
    memory = plan_of(run)["memory"]
    assert memory["cpu"]["registered"] == 3 * 3_200_000 and 100_000 < memory["sim:0"]["cache"] < 160_000
    assert run["peak_bytes"]["sim:0"] == pytest.approx(memory["sim:0"]["peak"], rel=0.3)

    plain = seeded(Clicks, 100_000, sparse=True)
    rows = torch.optim.SparseAdam([plain.users.weight, plain.tags.weight], 0.1)
    plain_loop(plain, clicks(), [torch.optim.SGD(plain.tower.parameters(), 0.05, 0.9), rows], click_loss, 8)
    close(weights(trainkit.run(*words, "placement=cpu", f"checkpoint.load={run['folder']}")), on_cpu(plain))


@pytest.mark.slow
@pytest.mark.parametrize("offload", [OFFLOADED, ("offload.users=optimizer",)])
def test_a_run_from_the_cpu_resumes_offloaded_and_validates_on_current_rows(cards, offload):
    words = *CLICKS, *TABLES, "tables.optimizer=adagrad", "data.val=0.25", "trainer.epochs=2", "trainer.clip_norm=1"
    whole, first = (trainkit.run(*words, "placement=cpu", f"trainer.max_steps={steps}") for steps in (99, 2))
    run = trainkit.run(*words, f"placement={cards[0]}", *offload, f"checkpoint.load={first['folder']}")
    close(weights(run), weights(whole))
    assert logged(run, "val/loss") == pytest.approx(logged(whole, "val/loss"), abs=1e-5)


class Meddles:
    """Reads and changes the rows, in one of the ways that callbacks do."""

    def __init__(self, how):
        self.how, Meddles.seen = how, []

    def on_start(self, run):
        self.view = run.model.users.weight.data if self.how == "view" else None

    def on_step(self, run):
        if run.step % 3 == 0:
            rows = run.model.state_dict()["users.weight"] if self.view is None else self.view
            self.seen.append(rows.to("cpu", copy=True))
            rows.mul_(0.5)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["anew", "view"])
def test_callbacks_read_and_change_current_rows(cards, how):
    words = *CLICKS, *TABLES, "trainer.epochs=2", f"callbacks.meddle={{_target_:test_card_tables.Meddles,how:{how}}}"
    expected = weights(trainkit.run(*words, "placement=cpu")), Meddles.seen
    model = seeded(Clicks)
    run = trainkit.run(*words, f"placement={cards[0]}", *OFFLOADED, model=model)
    close((on_cpu(model), Meddles.seen), expected)
    assert ("holds on to a view of users.weight" in warnings_of(run)) == (how == "view")
    assert type(model.users.weight) is nn.Parameter


@pytest.mark.parametrize("how", ["script", "factory"])
def test_reads_that_ignore_the_weights_class_get_current_rows(cards, how):
    card, table = torch.device(cards[0]), nn.Embedding.from_pretrained(torch.zeros(4, 2), freeze=False)
    if how == "script" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no torch.jit.trace")
    table.weight.data = mapped.of(table.weight, card)
    script = how == "script" and torch.jit.trace(lambda x: x * 1, torch.ones(1))
    config = TablesConfig(optimizer="sgd", lr=1.0)
    with setup.attached({"table": table}, config, World(), False, Cards(card, ["table"], {card: 999})) as rows:
        rows.backward(table(torch.tensor([2])).sum())
        rows.end_backward()
        rows.step()
        with rows.for_callbacks() if how == "factory" else contextlib.nullcontext():
            found = script(table.weight) if how == "script" else torch.as_tensor(table.weight, device="cpu")
        assert found[:, 0].tolist() == [0, 0, -1, 0]


@pytest.mark.slow
def test_a_model_that_reads_the_weight_and_a_table_that_thaws():
    offloaded = "placement=sim:0", "offload.**=weights", "tables.cache=200"
    like_plain(lambda: Catalogue(in_training=True), ids(), TABLE, *offloaded)
    words = *CLICKS, *TABLES, "trainer.freeze=[users]", "callbacks.thaw=test_tables.Thaws", "tables.optimizer=adam"
    close(weights(trainkit.run(*words, *offloaded)), weights(trainkit.run(*words, "placement=cpu")))


def test_each_rank_offloads_its_shard(two_ranks):
    words = *CLICKS, *TABLES, "trainer.clip_norm=0.5", "data.val=0.25"
    run = two_ranks(lambda: trainkit.run(*words, *DDP, "simulate.devices=2", *OFFLOADED))
    alone = trainkit.run(*words, "placement=cpu")
    close(weights(run), weights(alone))
    assert run["metrics"]["val/loss"] == pytest.approx(alone["metrics"]["val/loss"], abs=1e-5)


@pytest.mark.slow
def test_check_and_16_bit_tables():
    assert trainkit.run(*CLICKS, *TABLES, "placement=sim:0", *OFFLOADED, "command=check")["steps"] == 3
    models = [seeded(Clicks), seeded(Clicks)]
    for model, offload in zip(models, ([], ["offload.users=weights"]), strict=True):
        model.users.bfloat16()
        trainkit.run(*CLICKS, *TABLES, "placement=sim:0", *offload, model=model)
    close(on_cpu(models[1]), on_cpu(models[0]), 0)


@pytest.mark.parametrize("split", ["train", "val"])
def test_an_id_outside_an_offloaded_table(cards, split):
    data = {"train": clicks(), "val": clicks(), split: (bad := clicks())}
    bad.datasets["tags"][33, 1] = 30
    message = refusal(*CLICKS, *TABLES, f"placement={cards[0]}", *OFFLOADED, **data)
    assert "id 30 is outside the table tags, which has 30 rows" in message


def test_a_cache_that_does_not_fit():
    message = refusal(*CLICKS, *TABLES, "placement=sim:0", "simulate.memory=1MB", *OFFLOADED, "tables.cache=2MB")
    assert "tables.cache is 2 MB, which does not fit on sim:0" in message


@pytest.mark.slow
def test_rows_and_gradients_of_a_host_table_cross_in_pinned_memory(cards):
    model, pinned = seeded(lambda: nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 1))), []

    def look(module, args, rows):
        if rows.requires_grad:
            pinned.append(rows.is_pinned())
            rows.register_hook(lambda grad: pinned.append(grad.is_pinned()))

    model[0].register_forward_hook(look)
    words = "task.loss=torch.nn.MSELoss", "tables.modules=['0']", f"placement={{0:cpu,1:{cards[0]}}}"
    trainkit.run(*words, "trainer.max_steps=1", model=model, train=ids())
    assert pinned == [True, True]
