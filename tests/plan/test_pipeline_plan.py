"""`auto` and `command=plan` for a pipeline."""

import pytest
import torch
from models import ids, vectors
from support import SGD, plan_of
from torch import nn

import trainkit

WORDS = *SGD, "task.loss=torch.nn.MSELoss", "parallel.pipeline=true", "trainer.micro_batches=4"
ONLY_PRODUCTS = "simulate.rates={flops:1000,memory:1e30,link:1e30,launch:0}"


def planned(model, *words, data=None):
    return plan_of(trainkit.run(*WORDS, "command=plan", *words, model=model, train=data or vectors(8)))


def cards_of(plan, paths):
    return [int(plan["modules"][str(path)]["device"].removeprefix("sim:")) for path in paths]


class Repeats(nn.Linear):
    """Its work is not in proportion to its weights."""

    def __init__(self, times, width=4):
        super().__init__(width, width)
        self.times = times

    def forward(self, x):
        x = x + self.bias  # so that even the first needs its input's gradient
        for _ in range(self.times):
            x = super().forward(x).tanh()
        return x


class Stack(nn.Sequential):
    def forward(self, x):
        return super().forward(x).mean(1, keepdim=True)


def test_auto_balances_work_and_not_weights():
    plan = planned(Stack(*map(Repeats, [1, 1, 1, 3, 2, 1])), "simulate.devices=3", ONLY_PRODUCTS)
    assert cards_of(plan, range(6)) == [0, 0, 0, 1, 2, 2]


def test_auto_gives_up_balance_for_memory():
    def cards(*words):
        model = Stack(nn.Linear(4, 256), *(Repeats(times, 256) for times in (1, 1, 1, 1, 1, 5)))
        return cards_of(planned(model, "simulate.devices=2", ONLY_PRODUCTS, *words), range(1, 7))

    assert (cards(), cards("simulate.memory=2.7MB")) == ([0, 0, 0, 0, 0, 1], [0, 0, 0, 0, 1, 1])


def test_auto_puts_a_tied_head_on_the_last_card():
    model = Stack(nn.Embedding(10, 4), Repeats(4), Repeats(2), nn.Linear(4, 10))
    model[3].weight = model[0].weight
    plan = planned(model, "simulate.devices=2", ONLY_PRODUCTS, data=ids(8))
    assert cards_of(plan, range(4)) == [0, 0, 1, 1]
    assert [stage["in_flight"] for stage in plan["pipeline"]["stages"].values()] == [2, 1]


def test_the_plan_shows_the_replica(capsys):
    model = Stack(nn.Embedding(10, 4), Repeats(2), nn.Linear(4, 10, bias=False))
    model[2].weight = model[0].weight
    planned(model, "simulate.devices=2", ONLY_PRODUCTS, data=ids(8))
    assert "with a replica of its tied weight" in capsys.readouterr().out


def test_micro_batches_in_flight_and_idle_shares():
    """The stages take 1, 2 and 1. The first micro-batch takes 4 and the other three 2 each, which is 10."""
    stages = planned(Stack(*map(Repeats, [1, 2, 1])), "simulate.devices=3", ONLY_PRODUCTS)["pipeline"]["stages"]
    expected = [(3, 0.6), (2, 0.2), (1, 0.6)]
    assert [(stage["in_flight"], round(stage["idle"], 6)) for stage in stages.values()] == expected


def test_a_return_to_the_first_card_leaves_no_overlap():
    words = "simulate.devices=2", "placement=cuda:0", "placement.1=cuda:1", ONLY_PRODUCTS
    stages = planned(Stack(*map(Repeats, [1, 2, 1])), *words)["pipeline"]["stages"]
    assert list(stages.values()) == [{"in_flight": 1, "idle": pytest.approx(0.5)}] * 2


def test_the_peaks_count_what_is_in_flight():
    model = Stack(*(Repeats(8) for _ in range(3)))
    run = trainkit.run(*WORDS, "simulate.devices=3", "data.batch_size=2048", model=model, train=vectors(2048))
    for card in ("sim:0", "sim:1", "sim:2"):
        assert plan_of(run)["peak_bytes"][card] == pytest.approx(run["peak_bytes"][card], rel=0.2)


class Reads(Stack):
    def __init__(self, read):
        super().__init__(Repeats(1), Repeats(1))
        self.read = read

    def forward(self, x):
        hidden = self[0](x)
        self.read(x, hidden)
        return self[1](hidden).mean(1, keepdim=True)


@pytest.mark.parametrize(
    "read",
    [
        lambda x, hidden: hidden.max().item(),
        lambda x, hidden: bool(torch.isnan(hidden).any()),
        lambda x, hidden: hidden[hidden > 0],
        lambda x, hidden: hidden.tolist(),
    ],
)
def test_the_line_that_makes_the_host_wait(read, capsys):
    planned(Reads(read), "simulate.devices=2")
    assert f"{__file__}:{read.__code__.co_firstlineno} reads a value on sim:0" in capsys.readouterr().out


def test_reading_the_batch_on_the_host_is_no_wait():
    plan = planned(Reads(lambda x, hidden: x.abs().max().item()), "simulate.devices=2")
    assert plan["pipeline"]["host_waits"] == []


class WideAndDeep(nn.Module):
    def __init__(self):
        super().__init__()
        self.deep = Stack(nn.Embedding(10, 4), Repeats(1), Repeats(1))
        self.wide = nn.Embedding(10, 1)

    def forward(self, tokens):
        return self.deep(tokens) + self.wide(tokens)


def test_tables_on_the_host_and_on_a_card_cost_no_overlap():
    words = "simulate.devices=2", "placement.wide=cpu", "tables.modules=[wide,deep.0]", ONLY_PRODUCTS
    pipeline = planned(WideAndDeep(), *words, data=ids(8))["pipeline"]
    assert ([stage["in_flight"] for stage in pipeline["stages"].values()], pipeline["host_waits"]) == ([2, 1], [])


def test_a_host_module_after_a_card_makes_the_host_wait():
    plan = planned(Stack(*map(Repeats, [1, 1, 1])), "simulate.devices=2", "placement.2=cpu", ONLY_PRODUCTS)
    assert plan["pipeline"]["host_waits"] == ["2 is on the cpu, and needs a result of sim:1"]


class WithBuffers(nn.Module):
    """Its own buffers are used before, between and after its stages."""

    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = (Repeats(8) for _ in range(3))
        for name, shape in {"mean": [4], "mask": [1, 4], "weights": [4]}.items():
            self.register_buffer(name, torch.rand(shape))

    def forward(self, x, target):
        logits = self.last(self.middle(self.first(x - self.mean)) * self.mask)
        return nn.functional.cross_entropy(logits, target, self.weights)


@pytest.mark.parametrize("home", ["cpu", "cuda:0"])
def test_a_parents_small_buffers_cost_no_overlap(home):
    words = *SGD, "simulate.devices=3", "trainer.micro_batches=4", "data.batch_size=2048", ONLY_PRODUCTS
    words += (f"placement={{default:{home},first:cuda:0,middle:cuda:1,last:cuda:2}}",)
    data = torch.utils.data.TensorDataset(torch.randn(2048, 4), torch.randint(4, [2048]))
    in_turn, run = (
        trainkit.run(*words, f"parallel.pipeline={on}", model=WithBuffers(), train=data) for on in (False, True)
    )
    assert in_turn["simulated_seconds"] / run["simulated_seconds"] == pytest.approx(2)  # 4 * 3 over 4 + 2
    for card, in_flight in {"sim:0": 3, "sim:1": 2, "sim:2": 1}.items():
        assert plan_of(run)["pipeline"]["stages"][card]["in_flight"] == in_flight
        assert plan_of(run)["peak_bytes"][card] == pytest.approx(run["peak_bytes"][card], rel=0.2)
