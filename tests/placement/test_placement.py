import collections
import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from models import CLICKS, TABLES, Clicks, Residual, click_loss, clicks, mlp, seeded, vectors
from support import close, on_cpu, plain_loop, refusal, weights
from torch import nn

import trainkit


def assert_like_plain(make, placement, *inputs):
    plain, placed = seeded(make), trainkit.place(seeded(make), placement)
    for _ in range(2):  # a module is watched on its first call only
        losses = [model(*copy.deepcopy(inputs)).sin().sum() for model in (plain, placed)]
        close(losses[1].cpu(), losses[0])
        for loss in losses:
            loss.backward()
    for ours, theirs in zip(placed.parameters(), plain.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None)
        if ours.grad is not None:
            torch.testing.assert_close(ours.grad.cpu(), theirs.grad, rtol=1e-4, atol=1e-5)
    return placed


class Node(nn.Module):
    def __init__(self, kind, children):
        super().__init__()
        self.kind, self.parts = kind, nn.ModuleList(children)
        self.scale = nn.Parameter(torch.rand(4)) if kind == "scale" else torch.rand(4)

    def forward(self, x):
        if self.kind == "skip":
            return x + sum(part(x) for part in self.parts)
        if self.kind == "read":
            weight = next((each.weight for each in self.modules() if isinstance(each, nn.Linear)), None)
            x = x if weight is None else x @ weight.T
        for part in self.parts:
            x = part(x) * self.scale
        return x.tanh() * 1


LEAVES = {
    "linear": lambda: nn.Linear(4, 4),
    "norm": lambda: nn.LayerNorm(4),
    "relu": nn.ReLU,
    "batch": lambda: nn.BatchNorm1d(4),
}
TREES = st.recursive(
    st.sampled_from(sorted(LEAVES)),
    lambda inner: st.tuples(
        st.sampled_from(["skip", "chain", "read", "scale"]), st.lists(inner, min_size=1, max_size=3)
    ),
    max_leaves=8,
)


def grow(tree):
    return LEAVES[tree]() if isinstance(tree, str) else Node(tree[0], map(grow, tree[1]))


@pytest.mark.slow
@settings(max_examples=120)
@given(tree=TREES, data=st.data())
def test_any_tree_under_any_map(cards, tree, data):
    def make():
        return nn.Sequential(nn.Linear(4, 4), grow(tree))

    paths = [path or "default" for path, _ in make().named_modules()]
    placement = data.draw(st.dictionaries(st.sampled_from(paths), st.sampled_from(["cpu", *cards]), min_size=1))
    placed = assert_like_plain(make, {"default": "cpu"} | placement, seeded(torch.randn, 5, 4))
    for path, module in placed.named_modules():
        if path in placement and isinstance(module, nn.Linear):
            assert str(module.weight.device) == placement[path]


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    value: torch.Tensor


class Memory:
    def __init__(self, value):
        self.value = value


class Unpacks(nn.Linear):
    def forward(self, named, pair, record, memory, found):
        found.append(super().forward(named["x"][0] + pair.right + record.value + memory.value))
        named["seen"] = True


class Packs(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), Unpacks(4, 4)

    def forward(self, x):
        h, found = self.first(x), []
        named = {"x": [h]}
        self.second(named, Pair(None, h), Record(h), memory=Memory(h), found=found)
        assert named["seen"] and named["x"][0] is h
        return found[0] + h


def scripted(x: torch.Tensor, y: torch.Tensor):
    return x * y


if has_script := hasattr(torch.jit, "script"):
    scripted = torch.jit.script(scripted)
needs_script = pytest.mark.skipif(not has_script, reason="this torch has no torch.jit.script")


class Scaler:
    def __init__(self):
        self.factor = torch.rand(4)

    def __call__(self, x):
        return x * self.factor


class Holds(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("buffer", torch.rand(4))
        buffer, secret = self.buffer, torch.rand(4)
        self.closure = lambda x: scripted(x, buffer) + secret
        self.plain, self.listed, self.scaler = torch.rand(4), {"a": [torch.rand(4)]}, Scaler()

    def forward(self, x):
        return self.scaler(self.closure(self.layer(x))) * self.plain + self.listed["a"][0] + torch.ones(4)


class Mutates(nn.Linear):
    def forward(self, x):
        return super().forward(x.mul_(2))


class ReliesOnMutation(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), Mutates(4, 4)

    def forward(self, x):
        h = self.first(x)
        return self.second(h) + h


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.LSTM(4, 4, 2, batch_first=True)

    def forward(self, x):
        lengths = torch.tensor([2, 3, 1, 3, 2])
        packed = nn.utils.rnn.pack_padded_sequence(self.first(x)[:, None].repeat(1, 3, 1), lengths, True, False)
        output, (state, _) = self.second(packed)
        return nn.utils.rnn.pad_packed_sequence(output, True)[0].sum(1) + state[-1] + x


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), torch.jit.script(mlp(outputs=4))

    def forward(self, x):
        return scripted(self.second(self.first(x)), x)


@pytest.mark.parametrize("make", [Packs, ReliesOnMutation, Recurrent, pytest.param(Scripted, marks=needs_script)])
@pytest.mark.parametrize("order", [(0, 1), (1, 2), (2, 0), (1, 1)])
def test_awkward_calls(cards, make, order):
    first, second = (["cpu", *cards][index] for index in order)
    assert_like_plain(make, {"default": first, "second": second}, torch.randn(5, 4))


def test_tensors_held_in_any_way_move_and_keep_their_identity(cards):
    assert_like_plain(Holds, {"default": cards[0], "layer": cards[1]}, torch.randn(5, 4))
    model = assert_like_plain(Holds, cards[0], torch.randn(5, 4))
    held = [
        model.buffer,
        model.plain,
        model.listed["a"][0],
        model.scaler.factor,
        *(c.cell_contents for c in model.closure.__closure__),
    ]
    assert {str(each.device) for each in held} == {cards[0]}
    assert any(cell.cell_contents is model.buffer for cell in model.closure.__closure__)


def tied():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9, bias=False))
    model[2].weight = model[0].weight
    return model


def test_auto_keeps_a_tie_together(cards):
    model = assert_like_plain(tied, {"0": cards[0], "1": "cpu"}, torch.arange(9))
    assert model[2].weight is model[0].weight and str(model[2].weight.device) == cards[0]


@needs_script
def test_a_cut_through_torchscript_is_refused(cards):
    with pytest.raises(trainkit.TrainkitError, match="TorchScript"):
        trainkit.place(Scripted(), {"second": "cpu", "second.0": cards[0]})


def test_deepest_then_literal_wins(counters):
    model = trainkit.place(Residual(), {"layers": "sim:0", "layers.*": "sim:1", "layers.1": "cpu", "last": None})
    assert [str(layer.weight.device) for layer in model.layers] == ["sim:1", "cpu", "sim:1", "sim:1"]
    with pytest.raises(trainkit.TrainkitError, match="disagree"):
        trainkit.place(Residual(), {"layers.*": "sim:0", "*.1": "sim:1"})


def test_patterns_span_segments_and_name_classes(counters):
    model = nn.Sequential(Clicks(), nn.ModuleDict({"Linear": nn.LayerNorm(2), "other": nn.Linear(2, 2)}))
    trainkit.place(model, {"default": "sim:0", "**.Embedding": "cpu", "**.Linear": "sim:1", "0.tower.5": "sim:0"})
    found = {
        name.removesuffix(".weight"): str(each.device) for name, each in model.named_parameters() if "weight" in name
    }
    assert found == {
        **{"0.users": "cpu", "0.tags": "sim:0", "0.tower.0": "sim:1", "0.tower.3": "sim:1", "0.tower.5": "sim:0"},
        **{"1.Linear": "sim:1", "1.other": "sim:0"},
    }


def test_placing_again_and_copying(cards):
    model, x = trainkit.place(seeded(Residual), {"layers.1": cards[0]}), torch.randn(3, 4)
    expected = seeded(Residual)(x)
    close(copy.deepcopy(model)(x).cpu(), expected)
    close(trainkit.place(model, "cpu")(x), expected)
    assert [vars(each).keys() for each in model.modules()] == [vars(each).keys() for each in Residual().modules()]


@pytest.mark.parametrize("devices", [("sim:0", "sim:1"), ("cpu", "sim:0"), ("sim:0", "cpu")])
def test_copies_do_not_grow_with_depth(counters, devices):
    counts = []
    for depth in (4, 16):
        second = {f"layers.{index}": devices[1] for index in range(depth // 2, depth)}
        model = trainkit.place(Residual(depth), {"default": devices[0], "last": devices[1], **second})
        model(torch.randn(3, 4)).sum().backward()
        counts.append(counters.copies.total() - sum(each.device.type == "sim" for each in model.parameters()))
    assert counts[0] == counts[1] <= 3


def test_a_host_weight_never_travels(counters):
    class Reads(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.layer = nn.Embedding(10_000, 4), nn.Linear(4, 4)

        def forward(self, ids):
            return self.layer(self.table(ids)) @ self.table.weight.T

    assert_like_plain(lambda: nn.Sequential(Reads()), {"default": "sim:0", "0.table": "cpu"}, torch.arange(2))
    assert counters.peak[0] < 1000


@pytest.mark.slow
def test_ids_stay_on_the_host_and_table_size_costs_the_card_nothing():
    words = (
        *CLICKS,
        *TABLES,
        "simulate.devices=1",
        "placement.users=cpu",
        "placement.tags=cpu",
        "trainer.max_steps=4",
        "trainer.log_every=50",
    )
    small, large = (trainkit.run(*words, f"model.rows={rows}") for rows in (40, 100_000))
    assert small["peak_bytes"]["sim:0"] == large["peak_bytes"]["sim:0"]
    # Features there, their gradient back, the target there, the loss and the six gradients' largest values back.
    # Only the features' gradient is waited for.
    # The last step is logged, so the tables' norm also goes to the card.
    assert large["transfers"] == {"copies": 4 * 5 + 1, "bytes": 4 * 4 * (2 * 8 * 19 + 8 + 1 + 6) + 4, "syncs": 4}


@pytest.mark.slow
def test_training_is_that_of_a_plain_loop(cards):
    plain = seeded(Clicks)
    plain_loop(plain, clicks(), [torch.optim.SGD(plain.parameters(), 0.05, 0.9)], click_loss, 8, clip=0.5)
    for placement in ("cpu", cards[0], f"{{tower:{cards[0]},tower.3:{cards[1]},tags:{cards[1]},users:cpu}}"):
        close(
            weights(trainkit.run(*CLICKS, "data.shuffle=false", "trainer.clip_norm=0.5", f"placement={placement}")),
            on_cpu(plain),
        )


@pytest.mark.slow
def test_simulated_placement_changes_no_bit():
    words = *CLICKS, *TABLES, "model.dropout=0.3", "optimizer=torch.optim.AdamW", "trainer.clip_norm=0.5"
    words += ("simulate.strict=false",)
    close(
        weights(trainkit.run(*words, "placement.tower=sim:0", "placement.tower.3=sim:1")),
        weights(trainkit.run(*words)),
        0,
    )


def test_loss_and_metric_with_tensors_of_their_own(cards):
    words = (
        "model={_target_:models.mlp,outputs:3}",
        "task.metrics.hits={_target_:torchmetrics.Accuracy,task:multiclass,num_classes:3}",
    )
    words += ("task.loss={_target_:torch.nn.CrossEntropyLoss,weight:{_target_:torch.tensor,data:[1.0,2.0,3.0]}}",)
    data = vectors(classes=3)
    plain, split = (
        trainkit.run(*words, f"placement.2={last}", "placement.default=cpu", train=data, val=data)
        for last in ("cpu", cards[1])
    )
    assert split["metrics"] == pytest.approx(plain["metrics"], abs=1e-5)


def test_audit_names_hidden_modules_and_idle_parameters(capsys):
    model = Residual()
    model.spare, model.hidden = nn.Linear(2, 2), [nn.Linear(2, 2)]
    trainkit.run("task.loss=torch.nn.MSELoss", model=model, train=vectors())
    warnings = capsys.readouterr().err
    assert "containers: hidden." in warnings and "steps: spare.weight, spare.bias." in warnings


def widen(model, width):
    model.last = nn.Sequential(nn.Linear(8, width), nn.Linear(width, 1))
    return model


def test_transforms_run_before_the_plan_and_before_loading(cards):
    words = "model=models.Residual", "data.train={_target_:models.vectors}", "task.loss=torch.nn.MSELoss"
    surgery = "transforms=[{_target_:test_placement.widen,width:3}]"
    run = trainkit.run(*words, surgery, f"placement.last.1={cards[0]}")
    score = trainkit.run(*words, surgery, "command=evaluate", f"checkpoint.load={run['folder']}", val=vectors())
    plain = widen(Residual(), 3)
    plain.load_state_dict(weights(run))
    assert score["metrics"]["val/loss"] == pytest.approx(
        F.mse_loss(plain(vectors().tensors[0]), vectors().tensors[1]).item(), abs=1e-5
    )
    assert "last.0.weight" in refusal(*words, f"checkpoint.load={run['folder']}")
