"""A pipeline gives the weights of the same micro-batches run in turn, bit for bit, and takes less simulated time."""

import functools
import threading

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from models import CLICKS, TABLES, ids, seeded, vectors
from support import DDP, SGD, close, in_backward, like_plain, on_cpu, refusal, warnings_of, weights
from torch import nn
from torch.utils.checkpoint import checkpoint

import trainkit

MSE = "task.loss=torch.nn.MSELoss"
CARDS = "simulate.devices=3", "trainer.micro_batches=4", "placement.default=cuda:0"
IN_ORDER = *CARDS, "placement.middle=cuda:1", "placement.last=cuda:2"
PIPELINE = "parallel.pipeline=true"
ONLY_PRODUCTS = "simulate.rates={flops:1000,memory:1e30,link:1e30,launch:0}"


def stage(outputs=4, dropout=0.3):
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Dropout(dropout), nn.Linear(4, outputs))


class Chain(nn.Module):
    def __init__(self, dropout=0.3):
        super().__init__()
        self.first, self.middle, self.last = stage(4, dropout), stage(4, dropout), stage(1, dropout)

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


class Skips(Chain):
    def forward(self, x):
        early = self.first(x)
        middle = self.middle(early * early.sin()) + early
        return self.last(middle) + self.last(early) + self.last(early[:, [1, 0, 3, 2]] * x)


class Returns(Chain):
    def forward(self, x):
        early = self.first(x)
        return self.last(self.first(self.middle(early)) + early)


class InPlace(Chain):
    def __init__(self):
        super().__init__()
        self.middle.insert(0, nn.ReLU(inplace=True))


class SeesInPlace(InPlace):
    def forward(self, x):
        early = self.first(x)
        return self.last(self.middle(early) + early)


class ChangesWhatItSent(Chain):
    def forward(self, x):
        early = self.first(x)
        middle = self.middle(early)
        return self.last(middle) + self.last(early.mul_(2))


class MovesByHand(Chain):
    def forward(self, x):
        middle = self.middle(self.first(x).to(self.middle[0].weight.device))
        output = self.last(middle)
        return output * torch.tensor([0.5], device=output.device) + x.to(output)[:, :1]


class Branches(Chain):
    def forward(self, x):
        early = self.first(x)
        return self.last(self.middle(early) if x[0, 0] > 0 else early)


class Differentiates(Chain):
    def forward(self, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(super().forward(x).sum(), x, create_graph=True)[0][:, :1]


class Checkpoints(Chain):
    def __init__(self, is_reentrant):
        super().__init__()
        self.is_reentrant = is_reentrant

    def forward(self, x):
        return self.last(checkpoint(self.middle, self.first(x), use_reentrant=self.is_reentrant))


class Tied(Chain):
    def __init__(self):
        super().__init__()
        self.last[0].weight = self.first[0].weight


def own_step(model, batch):
    output = model(batch[0])
    return {"loss": F.mse_loss(output, batch[1]), "size": output.abs().mean()}


def lightning_chain():
    lightning = pytest.importorskip("lightning")

    class Module(Chain, lightning.LightningModule):
        def training_step(self, batch, index):
            loss = F.mse_loss(self(batch[0]), batch[1])
            self.log("error", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    return Module()


def both_ways(make, *words, data=None):
    """The model and the summary, in turn and pipelined."""
    models = seeded(make), seeded(make)
    runs = [
        trainkit.run(*words, f"parallel.pipeline={flag}", model=model, train=data or vectors(21))
        for model, flag in zip(models, ("false", "true"), strict=True)
    ]
    return models, runs


def assert_as_in_turn(make, *words, data=None):
    (in_turn, piped), _ = both_ways(make, *words, data=data)
    close(on_cpu(piped), on_cpu(in_turn), 0)


MODELS = [Chain, Skips, Returns, InPlace, SeesInPlace, ChangesWhatItSent, MovesByHand, Branches, Differentiates, Tied]
MODELS += [functools.partial(Checkpoints, is_reentrant) for is_reentrant in (False, True)]


@pytest.mark.parametrize("make", MODELS)
def test_any_forward(make):
    assert_as_in_turn(make, *SGD, MSE, *IN_ORDER)


@pytest.mark.parametrize(
    "words",
    [
        ["placement.first.0=cpu"],
        ["placement.middle=cpu"],
        ["placement.last.3=cpu"],
        ["trainer.recompute=[first,middle]"],
        ["trainer.recompute=['middle']", "placement.middle.3=cuda:2"],
        ["trainer.precision=bf16"],
        ["trainer.precision=fp16", "trainer.clip_norm=1"],
        ["trainer.freeze=[first]"],
        ["offload.**=weights"],
        ["trainer.compile=[middle]"],
    ],
    ids=" ".join,
)
def test_with_other_settings(words):
    assert_as_in_turn(Skips, *SGD, MSE, *IN_ORDER, *words)


def test_with_a_step_of_the_users():
    assert_as_in_turn(Chain, *SGD, f"task.step={__name__}.own_step", *IN_ORDER)


def test_with_a_lightning_module():
    assert_as_in_turn(lightning_chain, "data.batch_size=8", *IN_ORDER)


def test_with_host_tables():
    words = *CLICKS, *TABLES, *CARDS, "placement={default:cpu,tower:cuda:0,tower.3:cuda:1,tower.5:cuda:2}"
    in_turn, piped = trainkit.run(*words), trainkit.run(*words, PIPELINE)
    close(weights(piped), weights(in_turn), 0)
    assert not warnings_of(piped)  # as of a table with a dense gradient


@pytest.mark.parametrize("words", [(PIPELINE,), ()], ids=["pipelined", "in turn"])
def test_under_ddp_with_a_tie_and_uneven_shares(two_ranks, words):
    def make():
        model = Chain(dropout=0)
        model.last[0].weight = model.first[0].weight
        return model

    layout = "simulate.devices=4", "trainer.micro_batches=3", "placement={default:gpu:0,last:gpu:1}"
    two_ranks(lambda: bool(like_plain(make, vectors(17), *DDP, *layout, *words)))


def test_on_two_cards_it_is_a_plain_loop(cards):
    if cards[0] == cards[1]:
        pytest.skip("needs two cards")
    layout = f"placement={cards[0]}", f"placement.last={cards[1]}", "trainer.micro_batches=4"
    like_plain(lambda: Skips(dropout=0), vectors(), *layout, PIPELINE)


class Wired(nn.Module):
    """Each layer takes the sum of some earlier layers' outputs."""

    def __init__(self, sources):
        super().__init__()
        self.words, self.sources = nn.Embedding(10, 4), sources
        self.layers = nn.ModuleList(stage() for _ in sources)

    def forward(self, tokens):
        outputs = [self.words(tokens)]
        for layer, sources in zip(self.layers, self.sources, strict=True):
            outputs.append(layer(outputs[-1] + sum(outputs[index % len(outputs)].sin() for index in sources)))
        return outputs[-1].mean(1, keepdim=True)


@pytest.mark.slow
@settings(max_examples=10)
@given(
    layers=st.lists(st.tuples(st.sets(st.integers(0, 4)), st.integers(0, 2)), min_size=3, max_size=5),
    is_sorted=st.booleans(),
)
def test_any_wiring_under_any_placement(layers, is_sorted):
    cards = [1, *(card for _, card in layers[1:-1]), 2]
    placement = [f"placement.layers.{i}=cuda:{card}" for i, card in enumerate(sorted(cards) if is_sorted else cards)]
    make = functools.partial(Wired, [sources for sources, _ in layers])
    assert_as_in_turn(make, *SGD, MSE, *CARDS, "placement.words=cpu", *placement, data=ids(8))


class Even(nn.Module):
    """Three stages with the same work."""

    def __init__(self, kind):
        super().__init__()
        self.first, self.middle, self.last = (nn.Linear(4, 4) for _ in range(3))
        self.kind, self.shift = kind, nn.Parameter(torch.zeros(4))
        if kind == "a tie":
            self.last.weight = self.first.weight

    def forward(self, x):
        early = self.first(x + self.shift)
        output = self.last(self.middle(early))
        if self.kind == "a skip":
            output = output + early.to(output.device)
        if self.kind == "labels moved by hand":
            output = output + x.to(output.device)
        return output.mean(1, keepdim=True)


@pytest.mark.parametrize("kind", ["a chain", "a skip", "a tie", "labels moved by hand"])
def test_the_time_is_that_of_the_ideal_schedule(kind):
    """In turn, 4 micro-batches take 4 * 3 times a stage's work. Pipelined, they take 4 + 2."""
    _, runs = both_ways(lambda: Even(kind), *SGD, MSE, *IN_ORDER, ONLY_PRODUCTS, data=vectors(8))
    stage_seconds = 3 * (2 * 2 * 4 * 4) / 1000  # one product forward and two backward, of 2 rows
    assert [run["simulated_seconds"] / stage_seconds for run in runs] == pytest.approx([12, 6])


def test_a_card_holds_one_micro_batch_for_each_stage_from_it_on():
    model, held, most = Chain(), dict.fromkeys(("first", "middle", "last"), 0), {}

    def count(name, change, *_):
        held[name] += change
        most[name] = max(most.get(name, 0), held[name])

    for name in held:
        layer = getattr(model, name)[3]
        layer.register_forward_hook(functools.partial(count, name, 1))
        layer.register_forward_hook(in_backward(functools.partial(count, name, -1)))
    trainkit.run(*SGD, MSE, *IN_ORDER, PIPELINE, "trainer.micro_batches=8", model=model, train=vectors(8))
    assert most == {"first": 3, "middle": 2, "last": 1}


def test_a_return_to_the_first_card_is_warned_of():
    words = *SGD, MSE, *CARDS, "placement.middle=cuda:1", PIPELINE
    assert "cannot overlap" in warnings_of(trainkit.run(*words, model=Chain(), train=vectors(8)))


def test_crossings_that_a_reentrant_checkpoint_hides_are_warned_of():
    words = *SGD, MSE, *IN_ORDER, "placement.last=cuda:1", PIPELINE
    assert "cannot overlap" in warnings_of(trainkit.run(*words, model=Checkpoints(True), train=vectors(8)))


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_an_error_comes_out_and_leaves_no_thread(where):
    model, calls, threads = Chain(), iter(range(3)), set(threading.enumerate())

    def fail_later(*_):
        if next(calls) == 2:
            raise ZeroDivisionError

    model.middle.register_forward_hook(fail_later if where == "forward" else in_backward(fail_later))
    with pytest.raises(ZeroDivisionError):
        trainkit.run(*SGD, MSE, *IN_ORDER, PIPELINE, model=model, train=vectors(8))
    assert not [thread for thread in set(threading.enumerate()) - threads if thread.name.startswith("backward")]


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["trainer.micro_batches=1"], "there is only one"),
        (["data.batch_size=1"], "only one"),
        (["placement=cuda:0"], "two or more cards"),
        (["placement=cpu"], "two or more cards"),
        (["parallel.mode=dp"], "gives each a copy"),
    ],
)
def test_refusals(words, reason):
    assert reason in refusal(*SGD, MSE, *IN_ORDER, PIPELINE, *words, model=Chain(), train=vectors())


def test_manual_optimization_is_refused():
    module = lightning_chain()
    module.automatic_optimization = False
    assert "automatic_optimization" in refusal(*IN_ORDER, PIPELINE, model=module, train=vectors())


def test_batch_norm_across_processes_is_refused():
    model = Chain()
    model.middle.append(nn.BatchNorm1d(4))
    words = *SGD, MSE, *DDP, "simulate.devices=4", "trainer.micro_batches=2", "placement={default:gpu:0,last:gpu:1}"
    assert "batch norm middle.4" in refusal(*words, PIPELINE, "command=plan", model=model, train=vectors())


def test_a_pipelined_run_is_scored_under_any_layout():
    run = trainkit.run(*SGD, MSE, *IN_ORDER, PIPELINE, model=Chain(), train=vectors(8), val=vectors(8))
    words = f"from_run={run['folder']}", "command=evaluate", "placement=cpu"
    scored = trainkit.run(*words, model=Chain(), val=vectors(8))
    assert scored["metrics"]["val/loss"] == pytest.approx(run["metrics"]["val/loss"])


def test_a_forward_pass_that_changes_what_an_earlier_one_saved_is_refused():
    class Refills(Chain):
        def __init__(self):
            super().__init__()
            self.first.register_buffer("noise", torch.ones(4))

        def forward(self, x):
            return self.last(self.middle(self.first(x) * self.first.noise.fill_(1)))

    assert "before earlier backward passes" in refusal(*SGD, MSE, *IN_ORDER, PIPELINE, model=Refills(), train=vectors())
