"""Routing, recomputation, compilation and DataParallel change nothing of a module, alone or together."""

import copy
import functools
import io
import os
import pickle
import types

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from models import Residual, ids, mlp, seeded, vectors
from support import DDP, SGD, close, like_plain, on_cpu, plain_loop
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import trainkit

MSE = "task.loss=torch.nn.MSELoss"
WRAPPED = {
    "compile": ("placement=sim:0", "trainer.compile=['0']"),
    "recompute": ("placement.0=sim:0", "trainer.recompute=['0']"),
    "dp": ("simulate.devices=2", "parallel.mode=dp", "parallel.modules=['0']"),
    "dp and recompute": ("simulate.devices=2", "parallel.mode=dp", "parallel.modules=['0']", "trainer.recompute=['0']"),
    "compile and recompute": ("placement=sim:0", "trainer.compile=['0']", "trainer.recompute=['0']"),
}


def tripled(module, x):
    return 3 * nn.Linear.forward(module, x)


def closure(layer):
    forward = layer.forward
    layer.forward = lambda x: 3 * forward(x)


CHANGES = {
    "method": lambda layer: setattr(layer, "forward", types.MethodType(tripled, layer)),
    "partial": lambda layer: setattr(layer, "forward", functools.partial(tripled, layer)),
    "closure": closure,
    "hook": lambda layer: layer.register_forward_hook(lambda _, __, output: output - output.mean(0)),
    "weight norm": parametrizations.weight_norm,
    "spectral norm": parametrizations.spectral_norm,
    "spectral norm by a hook": nn.utils.spectral_norm,
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
}


@pytest.mark.slow
@pytest.mark.parametrize("wrapped", WRAPPED)
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_layer_under_each_wrapper(change, wrapped):
    def make():
        model = mlp()
        CHANGES[change](model[0])
        return model

    like_plain(make, vectors(), *WRAPPED[wrapped])


@pytest.mark.slow
def test_recomputing_inside_a_compiled_module():
    like_plain(mlp, vectors(), "placement=sim:0", "trainer.compile=['1']", "trainer.recompute=['1.0']")


@pytest.mark.parametrize("wrapped", WRAPPED)
def test_the_model_is_ordinary_afterwards(wrapped):
    def make():
        model = mlp()
        model[0].scale = torch.ones(1)
        return model

    model, x = like_plain(make, vectors(), *WRAPPED[wrapped]), torch.randn(3, 4)
    expected = model(x).cpu()
    close(pickle.loads(pickle.dumps(model.cpu()))(x), expected)
    assert b"trainkit" not in pickle.dumps(model[1])
    close(model(x), expected)
    assert model[0].scale.is_cpu
    for ours, theirs in zip(model.modules(), make().modules(), strict=True):
        assert type(ours) is type(theirs) and vars(ours).keys() == vars(theirs).keys()


def test_a_placed_model_follows_its_owners_moves(cards):
    model, x = trainkit.place(seeded(Residual), {"default": cards[0], "last": cards[1]}), torch.randn(3, 4)
    model.layers[1].cpu()
    close(model(x).cpu(), seeded(Residual)(x))
    buffer = io.BytesIO()
    torch.save(model, buffer)
    close(torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)(x).cpu(), seeded(Residual)(x))


class Copies:
    def on_end(self, run):
        self.model = copy.deepcopy(run.model).cpu()
        torch.save(self.model, "whole.pt")


def test_a_copy_made_during_the_run_is_a_stock_model():
    def make():
        return nn.Sequential(nn.Embedding(10, 4), mlp())

    words = "tables={modules:['0'],optimizer:sgd,lr:0.1}", "placement.1=sim:0", "trainer.recompute=['1']"
    model = like_plain(make, ids(), *words, "callbacks.copies=test_wrappers.Copies")
    twin = torch.load("whole.pt", weights_only=False)
    twin(torch.arange(10)).sum().backward()
    close(on_cpu(twin), on_cpu(model), 0)
    assert twin[0].weight.grad.any() and model[0].weight.grad is None


class Stateful(nn.Linear):
    """It changes a buffer, an attribute, a list and a parameter, and reads them all."""

    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("level", torch.ones(()))
        self.calls, self.history = 0, []

    def forward(self, x):
        self.calls += 1
        self.history.append(len(x))
        self.level = self.level * 0.9
        self.bias.data += 0.01
        return (super().forward(x) * self.level * self.calls / len(self.history) ** 2).tanh()


def test_recomputing_a_module_with_state_that_is_called_twice():
    def make():
        twice = Stateful()
        return nn.Sequential(twice, twice, nn.Linear(4, 1))

    model = like_plain(make, vectors(), "trainer.recompute=['0']", tolerance=0)
    assert (model[0].calls, len(model[0].history)) == (6, 6)


class Drops(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 16), nn.Linear(16, 4)

    def forward(self, x):
        return x + F.dropout(self.second(F.dropout(self.first(x))))


class Saves(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.first, self.block, self.last, self.how = nn.Linear(4, 4), Drops(), nn.Linear(4, 1), how

    def forward(self, x):
        h = self.first(x)
        if self.how in ("reentrant", "not reentrant"):
            for _ in range(2):
                h = checkpoint(lambda h: (h * self.block(x=h)).tanh(), h, use_reentrant=self.how == "reentrant")
        else:
            for _ in range(2):
                h = (h * self.block(x=h)).tanh()
        return self.last(h)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["trainer.recompute", "reentrant", "not reentrant"])
@pytest.mark.parametrize("layout", ["one card", "two cards", "host and card", "bf16"])
def test_recomputation_draws_the_same_dropout(cards, how, layout):
    words = {
        "one card": [f"placement={cards[0]}"],
        "two cards": [f"placement={cards[0]}", f"placement.block.second={cards[1]}"],
        "host and card": ["placement=cpu", f"placement.block.first={cards[1]}"],
        "bf16": ["placement=cpu", f"placement.block={cards[1]}", "trainer.precision=bf16"],
    }[layout]
    stored, recomputed = seeded(Saves, None), seeded(Saves, how)
    trainkit.run(*SGD, MSE, *words, model=stored, train=vectors())
    words += ["trainer.recompute=[block]"] * (how == "trainer.recompute")
    trainkit.run(*SGD, MSE, *words, model=recomputed, train=vectors())
    close(on_cpu(recomputed), on_cpu(stored), 5e-3 if layout == "bf16" else 1e-6)


class SavesTable(nn.Module):
    """Its table is looked up again in the backward pass, and one layer's gradient comes in three parts."""

    def __init__(self, reentrant):
        super().__init__()
        self.items, self.shared, self.rest = nn.Embedding(10, 4), nn.Linear(4, 4), mlp(depth=3)
        self.reentrant = reentrant

    def forward(self, ids):
        h = self.shared(self.items(ids))
        for shift in (1, 2):
            h = checkpoint(
                lambda h, s: self.shared(h) + self.items((ids + s) % 10), h, shift, use_reentrant=self.reentrant
            )
        return checkpoint_sequential(self.rest, 2, h, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("words", [(), ("simulate.devices=4", "placement={default:gpu:0,items:cpu,rest.2:gpu:1}")])
def test_own_checkpointing_under_ddp_with_a_sharded_table(two_ranks, reentrant, words):
    table = "tables={modules:[items],optimizer:sgd,lr:0.1}"
    two_ranks(lambda: bool(like_plain(lambda: SavesTable(reentrant), ids(25), *DDP, table, *words)))


class Odd(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        for dtype in (torch.int16, torch.bool, torch.uint32, torch.complex64):
            self.register_buffer(str(dtype)[6:] + "s", torch.ones(3, dtype=dtype))
        self.register_buffer("empty", torch.ones(0))


def test_buffers_of_any_type_under_ddp(two_ranks):
    def work():
        model = seeded(Odd)
        model.int16s += int(os.environ["RANK"])
        trainkit.run(*SGD, MSE, "parallel.mode=ddp", model=model, train=vectors())
        assert model.int16s.tolist() == [1, 1, 1]

    two_ranks(work)


class Graph(nn.Module):
    def __init__(self, layout, nodes=10):
        super().__init__()
        self.nodes, self.head = nn.Embedding(nodes, 4), nn.Linear(4, 1)
        ring = torch.stack([torch.arange(nodes), torch.arange(nodes).roll(1)])
        links = torch.sparse_coo_tensor(ring, torch.rand(nodes), check_invariants=True).coalesce()
        self.register_buffer("links", links.to_sparse(layout=layout))

    def forward(self, ids):
        return self.head(torch.sparse.mm(self.links, self.nodes.weight)[ids])


@pytest.mark.slow
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_buffer_moves_and_is_saved_sparse(cards, layout):
    words = f"placement={cards[0]}", "hydra.run.dir=run"
    model = like_plain(lambda: Graph(layout, 200_000), ids(), *words)  # dense, it would take 160 GB
    other = Graph(layout, 200_000)
    trainkit.run(*SGD, MSE, *words, "checkpoint.load=auto", model=other, train=ids())
    assert str(other.links.device) == cards[0] and other.links.layout == layout
    close(on_cpu(other), on_cpu(model), 0)


class WantsHost(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("cuts", torch.tensor([1, 2]))
        self.generator = torch.Generator().manual_seed(3)

    def forward(self, x):
        h = super().forward(x)
        h = h + torch.randn(h.shape, generator=self.generator, device=h.device)
        h = h * torch.empty_like(h).bernoulli_(0.8, generator=self.generator)
        return sum(h.tensor_split(self.cuts, 1)) + torch.tensor_split(h, tensor_indices_or_sections=self.cuts, dim=1)[0]


def test_arguments_that_must_stay_on_the_host(cards):
    like_plain(WantsHost, vectors(), f"placement={cards[0]}")


class Block(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.layer, self.norm = kind, nn.Linear(4, 4), nn.LayerNorm(4)
        if kind in CHANGES and kind != "hook":
            CHANGES[kind](self.layer)

    def forward(self, x):
        if self.kind in ("reentrant", "not reentrant"):
            return checkpoint(lambda h: h + self.norm(self.layer(h)), x, use_reentrant=self.kind == "reentrant") / 2
        return (x + self.norm(self.layer(x) + self.layer.bias)).tanh()


@st.composite
def layouts(draw, blocks):
    words = ["simulate.devices=2", f"placement={draw(st.sampled_from(['cpu', 'cuda:0', 'auto']))}"]
    paths = ["0", *(f"{index}{part}" for index in range(1, blocks + 1) for part in ("", ".layer", ".norm"))]
    placement = draw(st.dictionaries(st.sampled_from(paths), st.sampled_from(["cpu", "cuda:0", "cuda:1"]), max_size=4))
    words += [f"placement.{path}={device}" for path, device in placement.items()]
    words.append(f"trainer.recompute={draw(st.lists(st.sampled_from(paths[1:]), max_size=3, unique=True))}")
    words.append(f"trainer.compile={draw(st.lists(st.sampled_from(paths[3::3]), max_size=1))}")
    return [*words, *draw(st.sampled_from([[], ["parallel.mode=dp"], ["trainer.micro_batches=3"]]))]


KINDS = ["plain", "method", "closure", "weight norm", "pruning", "reentrant", "not reentrant"]


@pytest.mark.slow
@settings(max_examples=20)
@given(kinds=st.lists(st.sampled_from(KINDS), min_size=1, max_size=3), stop=st.integers(1, 5), data=st.data())
def test_random_models_wrappers_placements_and_a_resume(kinds, stop, data):
    def make():
        return nn.Sequential(nn.Embedding(10, 4), *map(Block, kinds), nn.Linear(4, 1))

    plain, model, is_table = seeded(make), seeded(make), data.draw(st.booleans())
    groups = [{"params": plain[1:].parameters()}, {"params": plain[0].parameters(), "momentum": 0.9 * (not is_table)}]
    optimizer = torch.optim.SGD(groups, 0.1, 0.9)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    plain_loop(plain, ids(20), [optimizer], lambda m, b: F.mse_loss(m(b[0]), b[1]), 8, 2, 1.0, [schedule])

    words = *SGD, MSE, "optimizer.momentum=0.9", "trainer.clip_norm=1", "trainer.epochs=2"
    words += ("scheduler={_target_:torch.optim.lr_scheduler.ExponentialLR,gamma:0.9}",)
    words += ("tables={modules:['0'],optimizer:sgd,lr:0.1}",) * is_table
    first, second = (data.draw(layouts(len(kinds))) for _ in range(2))
    stopped = trainkit.run(*words, *first, f"trainer.max_steps={stop}", model=seeded(make), train=ids(20))
    resumed = trainkit.run(*words, *second, f"checkpoint.load={stopped['folder']}", model=model, train=ids(20))
    assert resumed["steps"] == 6
    close(on_cpu(model), on_cpu(plain), 2e-5)


@pytest.mark.slow
def test_replicas_are_freed_with_their_step():
    words = *SGD, MSE, *WRAPPED["dp and recompute"]
    short, long = (trainkit.run(*words, model=mlp(), train=vectors(8 * steps)) for steps in (2, 12))
    assert short["peak_bytes"]["sim:1"] == long["peak_bytes"]["sim:1"]
