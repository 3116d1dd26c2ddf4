"""The Triton kernels. Triton chooses between its interpreter and its compiler on import, so each gets a process."""

import os
import subprocess
import sys

import pytest
import torch
from models import seeded
from row_optimizers import REFERENCES
from support import close
from test_half_tables import HALVES, after_one_step
from test_tables import RULES
from torch import nn

import trainkit
from trainkit.base import mapped
from trainkit.base.world import World
from trainkit.config.schema import TablesConfig
from trainkit.tables import setup
from trainkit.tables.card import kernels_for
from trainkit.tables.optimizer import Cards

pytestmark = pytest.mark.slow


def stock_tables(width):
    return nn.ModuleDict(
        {
            "single": nn.Embedding(70, width, padding_idx=2, sparse=True),
            "bags": nn.EmbeddingBag(40, width, mode="mean", padding_idx=0, include_last_offset=True, sparse=True),
            "weighted": nn.EmbeddingBag(9, width, mode="sum", sparse=True),
        }
    )


def loss_of(tables, step, repeats):
    generator, device = torch.Generator().manual_seed(step), tables.single.weight.device
    ids = [torch.randint(rows, (12,), generator=generator).to(device) for rows in (70, 40, 9)]
    hot = torch.full((repeats,), 33, device=device)
    outputs = [
        tables.single(torch.cat([ids[0], hot, ids[2]])),
        tables.bags(ids[1], torch.tensor([0, 5, 5, 6, 12], device=device)),
        tables.bags(ids[2].view(3, 4)),
        tables.weighted(ids[2].view(4, 3), per_sample_weights=torch.linspace(-1, 2, 12).view(4, 3).to(device)),
    ]
    return sum(
        (each + torch.rand(each.shape, generator=generator).to(device)).square().mean(0).sum() for each in outputs
    )


def trained(card, rule, width, cache, steps=3, repeats=3, dtype=torch.float32):
    """The first two tables are offloaded, unless `cache` is None."""
    tables = seeded(stock_tables, width).to(card, dtype)
    offloaded = [] if cache is None else ["single", "bags"]
    for name in offloaded:
        tables[name].weight.data = mapped.of(tables[name].weight, card)
    cards = Cards(card, offloaded, {card: cache or 0})
    with setup.attached(dict(tables.items()), TablesConfig(optimizer=rule, lr=0.1), World(), False, cards) as rows:
        for step in range(steps):
            loss = loss_of(tables, step, repeats)
            rows.end_forward()
            rows.backward(loss)
            rows.end_backward()
            rows.step(torch.tensor(0.5))
    return [each.detach().cpu() for each in tables.parameters()]


def by_stock_modules(rule, width, steps=3, repeats=3):
    tables = seeded(stock_tables, width)
    optimizer = REFERENCES[rule](list(tables.parameters()), 0.1)
    for step in range(steps):
        optimizer.zero_grad()
        (loss_of(tables, step, repeats) * 0.5).backward()
        optimizer.step()
    return [each.detach() for each in tables.parameters()]


def check_kernels(card):
    assert kernels_for(card).__name__.endswith("card_kernels")
    for rule, width, repeats in zip(RULES, (1, 5, 24, 8), (1100, 3, 40, 3), strict=True):
        expected = by_stock_modules(rule, width, repeats=repeats)
        found = trained(card, rule, width, 900, repeats=repeats)
        close(found, expected)
        if rule in ("rowwise_adagrad", "adam"):
            close(trained(card, rule, width, None, repeats=repeats), found, 0)

    for dtype in HALVES:
        for cache in (None, 900):
            close(after_one_step(dtype, card, cache), after_one_step(dtype), 0)

    bag = nn.EmbeddingBag(10, 3, mode="sum").to(card)
    mistakes = [([1, 10], [0], "id 10 is outside the table bag"), ([-1], [0], "id -1 is"), ([1], [0, 2], "offsets")]
    with setup.attached({"bag": bag}, TablesConfig(), World(), False) as rows:
        for ids, offsets, words in mistakes:
            bag(torch.tensor(ids), torch.tensor(offsets))
            rows.end_forward()
            with pytest.raises(trainkit.TrainkitError, match=words):
                rows.end_backward()


def compile_kernels(card):
    """Take the arguments of real launches, and compile for those."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from trainkit.tables import card_kernels

    types = {
        torch.float32: "*fp32",
        torch.bfloat16: "*bf16",
        torch.float16: "*fp16",
        torch.int64: "*i64",
        torch.int32: "*i32",
    }
    variants = {}

    def note(kernel, places, width, *arguments):
        given = dict(zip(kernel.arg_names, [*arguments, *card_kernels.tiling(width).values()], strict=True))
        constants = {name: value for name, value in given.items() if name.isupper()}
        signature = {name: types[each.dtype] if torch.is_tensor(each) else "i32" for name, each in given.items()}
        source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
        variants[
            kernel.__name__, *signature.values(), *(value for name, value in constants.items() if name != "PART")
        ] = source

    card_kernels._launch = note
    trainkit.tables.card.kernels_for = lambda device: card_kernels
    for rule, dtype in [*((rule, torch.float32) for rule in RULES), *(("sgd", dtype) for dtype in HALVES)]:
        trained(card, rule, 100, 9000, steps=1, repeats=40, dtype=dtype)
    assert {name for name, *_ in variants} == {name for name in vars(card_kernels) if name.endswith("_kernel")} - {
        "_kernel"
    }
    for source in variants.values():
        for capability in (80, 90):
            assert triton.compile(source, GPUTarget("cuda", capability, 32)).asm["cubin"]


def on_a_simulated_card(function, **environment):
    script = "import torch, test_triton; from trainkit import sim; sim.start(1, strict=True); "
    script += f"test_triton.{function.__name__}(torch.device('sim:0'))"
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_interpreted_kernels_match_the_stock_modules():
    on_a_simulated_card(check_kernels, TRITON_INTERPRET="1")


def test_the_kernels_compile_for_ampere_and_hopper(tmp_path):
    on_a_simulated_card(compile_kernels, TRITON_CACHE_DIR=str(tmp_path))


@pytest.mark.gpu
def test_the_kernels_on_a_card():
    check_kernels(torch.device("cuda:0"))


@pytest.mark.gpu
def test_the_host_does_not_wait_for_a_real_card():
    card, bag = torch.device("cuda:0"), nn.EmbeddingBag(100, 8, padding_idx=0)
    bag.weight.data, ids = mapped.of(bag.weight, card), torch.arange(60, device=card).view(20, 3)
    with setup.attached({"bag": bag}, TablesConfig(), World(), False, Cards(card, ["bag"], {card: 900})) as rows:
        torch.cuda.set_sync_debug_mode("error")
        try:
            rows.backward(bag(ids).sum())
            rows.end_backward()
            rows.step(rows.norm())
        finally:
            torch.cuda.set_sync_debug_mode("default")
