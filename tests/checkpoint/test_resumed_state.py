"""Optimizers, schedules, losses and splits carry on as in an unbroken run."""

import math
from pathlib import Path

import h5py
import pytest
import torch
from models import mlp, seeded, vectors
from support import SGD, close, logged, on_cpu, plain_loop, warnings_of
from torch import nn
from torch.optim import lr_scheduler

import trainkit

MSE = "task.loss=torch.nn.MSELoss"


def mse(model, batch):
    return nn.functional.mse_loss(model(batch[0]).float(), batch[1])


class Lookahead(torch.optim.Optimizer):
    """It keeps its count and its slow weights in attributes, and leaves the inner optimizer out of its state dict."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.inner = torch.optim.Adam(self.param_groups, 0.1)
        self.param_groups, self.count, self.slow = self.inner.param_groups, 0, []

    @torch.no_grad()
    def step(self, closure=None):
        fast = self.param_groups[0]["params"]
        self.slow = self.slow or [each.clone() for each in fast]
        self.inner.step()
        self.count += 1
        for slow, each in zip(self.slow, fast, strict=True) if self.count % 2 == 0 else ():
            each.copy_(slow.lerp_(each, 0.5))


class Nested(Lookahead):
    """Its state dict has a form of its own."""

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "slow": dict(enumerate(self.slow)), "count": self.count}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])
        self.slow, self.count = list(state["slow"].values()), state["count"]


class Master(torch.optim.Optimizer):
    """State of another type than its parameters', text, and state that belongs to no parameter."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        self.state["steps"] = self.state.get("steps", 0) + 1
        for each in self.param_groups[0]["params"]:
            state = self.state[each]
            assert state.setdefault("kind", "master") == "master"
            exact = state.setdefault("exact", each.double())
            assert exact.dtype == torch.float64
            each.copy_(exact.sub_(each.grad, alpha=self.param_groups[0]["lr"] / self.state["steps"]))


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [Lookahead, Nested, Master])
@pytest.mark.parametrize("moved", [False, True])
def test_optimizers_with_state_of_their_own(cards, optimizer, moved):
    plain, model = seeded(mlp), seeded(mlp)
    stock = optimizer(plain.parameters())
    plain_loop(plain, vectors(), [stock], mse, 8, 2, schedulers=[lr_scheduler.ExponentialLR(stock, 0.8)])
    words = *SGD, MSE, f"optimizer=test_resumed_state.{optimizer.__name__}", "trainer.epochs=2", "placement=cpu"
    words += ("scheduler={_target_:torch.optim.lr_scheduler.ExponentialLR,gamma:0.8}",)
    first = trainkit.run(*words, "trainer.max_steps=3", model=seeded(mlp), train=vectors())
    words += (f"placement.1={cards[0]}",) * moved
    trainkit.run(*words, f"checkpoint.load={first['folder']}", model=model, train=vectors())
    close(on_cpu(model), on_cpu(plain), 1e-5 * moved)


TORCHS = "_target_:torch.optim.lr_scheduler"
SCHEDULES = {
    f"{{{TORCHS}.CosineAnnealingLR,T_max:'${{total_steps:}}'}}": lambda o: lr_scheduler.CosineAnnealingLR(o, 12),
    f"{{{TORCHS}.OneCycleLR,max_lr:0.2,total_steps:'${{total_steps:}}'}}": lambda o: lr_scheduler.OneCycleLR(
        o, 0.2, 12
    ),
    f"{{{TORCHS}.PolynomialLR,total_iters:'${{total_steps:}}'}}": lambda o: lr_scheduler.PolynomialLR(o, 12),
    "{warmup:2,decay:linear}": lambda o: lr_scheduler.LambdaLR(o, lambda s: min((s + 1) / 2, (12 - s) / 10)),
    f"{{{TORCHS}.SequentialLR,milestones:[2],schedulers:[{{{TORCHS}.ConstantLR}},"
    f"{{{TORCHS}.CosineAnnealingLR,T_max:'${{total_steps:}}'}}]}}": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.ConstantLR(o), lr_scheduler.CosineAnnealingLR(o, 12)], [2]
    ),
}


@pytest.mark.parametrize("spec", SCHEDULES, ids=range(len(SCHEDULES)))
@pytest.mark.parametrize("lr", [0.1, 0.05])
def test_a_finished_run_made_longer_follows_the_longer_schedule(spec, lr):
    optimizer = torch.optim.SGD(mlp().parameters(), lr)
    schedule, expected = SCHEDULES[spec](optimizer), []
    for _ in range(12):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    words = *SGD, MSE, f"scheduler={spec}", "trainer.log_every=1", "hydra.run.dir=run", "checkpoint.load=auto"
    trainkit.run(*words, "trainer.epochs=2", model=mlp(), train=vectors())
    run = trainkit.run(*words, "trainer.epochs=4", f"optimizer.lr={lr}", model=mlp(), train=vectors())
    assert logged(run, "train/lr")[6:] == pytest.approx(expected[6:]) and "length of the schedule" in warnings_of(run)


class Centred(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.register_buffer("centre", torch.zeros(()))
        self.register_buffer("scale", torch.tensor(scale))

    def forward(self, output, target):
        self.centre = 0.5 * (self.centre + target.mean())
        return self.scale * (output - target + self.centre).square().mean()


def with_a_scalar(model, batch):
    output = model(batch[0])
    return {"loss": (output - batch[1]).square().mean(), "size": output.abs().mean()}


@pytest.mark.parametrize(
    "end",
    [
        ["trainer.max_steps=3"],
        ["trainer.patience=2", "trainer.val_every=1", "optimizer.lr=0", "trainer.clip_norm=1"],
        ["trainer.patience=2", "trainer.val_every=1", "optimizer.lr=0", "trainer.clip_norm=1", "checkpoint.every=1"],
    ],
    ids=["at its last step", "early", "early, at a save"],
)
def test_a_finished_run_that_is_resumed_keeps_its_closing_line(end):
    words = *SGD, "task.step=test_resumed_state.with_a_scalar", "hydra.run.dir=run", "checkpoint.load=auto", *end
    lines = []
    for _ in range(2):
        trainkit.run(*words, "trainer.log_every=2", model=seeded(mlp), train=vectors(), val=vectors())
        lines.append(Path("run/metrics.jsonl").read_text().splitlines())
    assert lines[1] == lines[0]
    closing = [each for each in lines[1] if "train/loss" in each][-1]
    assert all(name in closing for name in ('"step": 3', "train/grad_norm", "train/size"))
    assert "train/lr" in closing or "trainer.max_steps=3" not in end


def test_a_loss_keeps_its_state_and_takes_new_settings():
    words = *SGD, "model=models.mlp", "task.loss={_target_:test_resumed_state.Centred,scale:1.0}", "trainer.log_every=1"
    first = trainkit.run(*words, "trainer.max_steps=2", train=vectors())
    resumed = trainkit.run(*words, "task.loss.scale=2.0", f"checkpoint.load={first['folder']}", train=vectors())
    assert logged(resumed, "train/loss") == [2 * logged(trainkit.run(*words, train=vectors()), "train/loss")[-1]]


class Collects(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.seen = {True: set(), False: set()}

    def forward(self, x):
        self.seen[self.training] |= set(x.flatten().tolist())
        return super().forward(x)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (("command=evaluate", "data.val=0.2"), "val"),
        (("command=evaluate", "data.val=0.2", "data.test=other.csv"), "val"),
        (("command=predict", "data.test=0.1", "output=out.csv"), "test"),
        (("command=predict", "data.test=0.2", "output=out.csv"), "val"),
        (("command=predict", "data.val=0.2", "data.test=${data.val}", "output=out.csv"), "val"),
    ],
)
def test_a_trained_model_is_scored_on_what_its_run_held_out(command, expected):
    Path("rows.csv").write_text("x,y\n" + "".join(f"{row}.5,0\n" for row in range(100)))
    Path("other.csv").write_text("x,y\n-1.5,0\n")
    words = MSE, "data.train=rows.csv", "data.fields={x:[x],y:y}", "task.target=y", "optimizer.lr=0"
    trained, scored = Collects(), Collects()
    run = trainkit.run(*words, "seed=3", "data.val=0.2", "data.test=0.1", "data.fraction=0.8", model=trained)
    trainkit.run(*words, *command, f"checkpoint.load={run['folder']}", model=scored)
    found = scored.seen[False] - {-1.5}
    assert not found & trained.seen[True]
    assert (found == trained.seen[False]) == (expected == "val") and found


WARM, STEPS = "{warmup:2,decay:cosine}", "{_target_:torch.optim.lr_scheduler.StepLR,step_size:2,gamma:0.5}"


@pytest.mark.parametrize("scheduler", [WARM, STEPS])
@pytest.mark.parametrize(("old", "new"), [("2", "02"), ("02", "20"), ("02", "2"), ("", "0")])
def test_each_group_keeps_to_its_schedule_when_groups_come_and_go(scheduler, old, new):
    def fit(groups, *words):
        own = [f"param_groups.{name}.lr={rates[name]}" for name in groups]
        common = *SGD, MSE, f"scheduler={scheduler}", "trainer.max_steps=8", "trainer.log_every=1", "checkpoint.every=5"
        return trainkit.run(*common, *own, *words, model=mlp(), train=vectors())

    rates = {"0": 0.001, "2": 0.2}
    run = fit(new, f"checkpoint.load={fit(old)['folder']}/checkpoints/step-00000005")
    factors = [(1 + math.cos(math.pi * (n - 2) / 6)) / 2 if scheduler == WARM else 0.5 ** (n // 2) for n in (5, 6, 7)]
    for name in new:
        assert logged(run, f"train/lr/{name}") == pytest.approx([rates[name] * each for each in factors])


PLATEAU = "scheduler={_target_:torch.optim.lr_scheduler.ReduceLROnPlateau,patience:0,threshold:0}"


@pytest.mark.parametrize("change", ["trainer.monitor=val/mae", "data.val=far.h5"])
def test_other_scores_are_not_compared_with_the_old_best(change):
    for name, shift in (("near", 0.5), ("far", 5)):
        with h5py.File(f"{name}.h5", "w") as file:
            file.update(x=vectors()[:][0].numpy(), y=torch.full((20, 1), float(shift)).numpy())
    words = *SGD, MSE, PLATEAU, "optimizer.lr=0.001", "data.train=near.h5", "data.val=near.h5", "task.target=y"
    words = *words, "model=models.mlp", "task.metrics.mae=torchmetrics.MeanAbsoluteError", "trainer.patience=2"
    first = trainkit.run(*words, "trainer.epochs=2")
    run = trainkit.run(f"from_run={first['folder']}", "trainer.epochs=6", "trainer.log_every=1", change)
    assert run["best"]["value"] > first["best"]["value"]
    assert run["best"]["step"] == run["steps"] == 18 and set(logged(run, "train/lr")) == {0.001}


def test_the_same_scores_under_another_name_keep_the_best():
    for name in ("one", "two"):
        with h5py.File(f"{name}.h5", "w") as file:
            file.update(x=vectors()[:][0].numpy(), y=vectors()[:][1].numpy())
    words = *SGD, MSE, "optimizer.lr=0", "model=models.mlp", "data.train=one.h5", "task.target=y"
    first = trainkit.run(*words, "data.val=one.h5")
    assert trainkit.run(f"from_run={first['folder']}", "trainer.epochs=3", "data.val=two.h5")["best"]["step"] == 3
    words = *SGD, MSE, "optimizer.lr=0", "model=models.mlp", "data.train={_target_:models.vectors}"
    again = f"from_run={trainkit.run(*words, 'data.val={_target_:models.vectors}')['folder']}", "trainer.epochs=3"
    assert [trainkit.run(*again, f"data.val.count={count}")["best"]["step"] for count in (20, 19)] == [3, 6]


class Uncertain(nn.Module):
    def __init__(self):
        super().__init__()
        self.spread = nn.Parameter(torch.zeros(()))
        self.register_buffer("scale", torch.ones(()))

    def forward(self, output, target):
        if self.training:
            self.scale = 0.5 * (self.scale + target.abs().mean())
        return (output - target).square().mean() * (-self.spread).exp() / self.scale + self.spread


def test_a_loss_scores_in_eval_mode_and_with_what_it_has_learnt():
    model, loss, val = seeded(mlp), Uncertain(), vectors(7)
    optimizer = torch.optim.SGD([*model.parameters(), *loss.parameters()], 0.1)
    plain_loop(nn.ModuleList([model, loss]), vectors(), [optimizer], lambda _, b: loss(model(b[0]), b[1]), 8, epochs=2)
    expected = pytest.approx(loss.eval()(model(val[:][0]), val[:][1]).item(), abs=1e-6)
    words = *SGD, "model=models.mlp", "task.loss=test_resumed_state.Uncertain", "trainer.epochs=2"
    run = trainkit.run(*words, train=vectors(), val=val)
    assert run["metrics"]["val/loss"] == expected
    assert trainkit.run(f"from_run={run['folder']}", "command=evaluate", val=val)["metrics"]["val/loss"] == expected
