"""Runs that go wrong say so: non-finite numbers, frozen modules that drift, coarse weights, and `command=check`."""

from pathlib import Path

import pytest
import torch
from models import CLICKS, TABLES, Clicks, ids, mlp, seeded, vectors
from safetensors.torch import load_file
from support import DDP, SGD, close, like_plain, on_cpu, plain_loop, refusal, warnings_of
from torch import nn

import trainkit
from trainkit.tables import rules

MSE = "task.loss=torch.nn.MSELoss"
TABLE = "tables={modules:[items],optimizer:sgd,lr:0.1}"
IN_ORDER = torch.utils.data.TensorDataset(torch.arange(10), torch.ones(10, 1))


class Root(nn.Module):
    """The loss is finite, but for id 6 the gradient is not."""

    def __init__(self, padding=None):
        super().__init__()
        self.items, self.head = nn.Embedding(10, 4, padding), nn.Linear(4, 1)

    def forward(self, ids):
        return self.head((self.items(ids).square() * (ids != 6)[:, None]).sqrt())


def saved_steps_if_finite():
    folders = sorted(Path("run/checkpoints").glob("step-*"))
    assert all(
        each.isfinite().all() for f in folders for p in f.glob("*.safetensors") for each in load_file(p).values()
    )
    return [int(folder.name[5:]) for folder in folders]


@pytest.mark.slow
@pytest.mark.parametrize("words", [(), (TABLE,), ("trainer.clip_norm=1",), ("trainer.log_every=1", TABLE)])
@pytest.mark.parametrize("on_card", [False, True])
@pytest.mark.parametrize("every", [1, 3])
def test_a_non_finite_gradient_is_named_and_never_saved(cards, words, on_card, every):
    words += "data.batch_size=2", f"checkpoint.every={every}", f"placement={cards[0] if on_card else 'cpu'}"
    model = seeded(Root)
    message = refusal(*SGD, MSE, *words, "hydra.run.dir=run", model=model, train=IN_ORDER)
    assert "gradient of items.weight is not finite at step 4" in message and saved_steps_if_finite()[-1] == 3
    assert all(each.isfinite().all() for each in on_cpu(model).values()) == ("before that step's update" in message)


def test_a_non_finite_gradient_on_one_rank(two_ranks):
    words = *SGD, MSE, *DDP, TABLE, "data.batch_size=2", "checkpoint.every=1", "hydra.run.dir=run"
    with pytest.raises(
        (trainkit.TrainkitError, RuntimeError), match=r"items\.weight is not finite at step 4|closed|reset"
    ):
        two_ranks(lambda: trainkit.run(*words, model=seeded(Root), train=IN_ORDER))
    assert saved_steps_if_finite()[-1] == 3


def test_the_gradient_of_padding_may_be_anything():
    like_plain(lambda: Root(padding=6), IN_ORDER, TABLE)


def test_fp16_gives_up_on_gradients_that_no_scale_mends():
    data = torch.utils.data.TensorDataset(torch.full((400,), 6), torch.ones(400, 1))
    assert "not finite at step 33" in refusal(*SGD, MSE, "trainer.precision=fp16", model=Root(), train=data)


class Spoils:
    def __init__(self, path):
        self.path = path

    def on_step(self, run):
        if run.step == 3:
            run.model.get_submodule(self.path).weight.detach()[-1, 0] = torch.inf


@pytest.mark.parametrize("path", ["users", "tower.0"])
def test_non_finite_weights_displace_no_checkpoint(path):
    words = "checkpoint.every=1", "checkpoint.keep=1", f"callbacks.spoil={{_target_:test_guards.Spoils,path:{path}}}"
    assert f"{path}.weight is no longer finite" in refusal(*CLICKS, *TABLES, *words, "hydra.run.dir=run")
    assert saved_steps_if_finite()[-1] == 2 and Path("run/checkpoints/last").resolve().name == "step-00000002"


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.bias.data[0] = -torch.inf

    def forward(self, x):
        return super().forward(x).softmax(1)[:, 1:2]


def test_infinities_that_the_model_starts_with_are_saved():
    like_plain(Masked, vectors())


def test_a_metric_that_is_nan():
    x, y = vectors().tensors
    run = trainkit.run(MSE, model=mlp(), train=vectors(), val=torch.utils.data.TensorDataset(x * torch.nan, y))
    assert "val/loss: the value is NaN" in warnings_of(run) and run["best"] is None


def distilled():
    teacher = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False), nn.Dropout()).requires_grad_(False)
    return nn.Sequential(teacher.eval(), nn.Linear(4, 1))


class Trains:
    def on_step(self, run):
        run.model.train()


@pytest.mark.parametrize("words", [(), ("trainer.micro_batches=2",), ("parallel.mode=dp", "simulate.devices=2")])
def test_modules_that_stay_in_eval_mode(words, capsys):
    plain, model = seeded(distilled), seeded(distilled)
    plain_loop(
        plain, vectors(), [torch.optim.SGD(plain.parameters(), 0.1)], lambda m, b: nn.MSELoss()(m(b[0]), b[1]), 8
    )
    words += *SGD, MSE, "trainer.eval=['0']", "trainer.val_every=1", "callbacks.train=test_guards.Trains"
    trainkit.run(*words, model=model, train=vectors(), val=vectors())
    close(on_cpu(model), on_cpu(plain))
    assert "Warning" not in capsys.readouterr().err
    assert trainkit.run(*words, "command=check", model=distilled(), train=vectors())["steps"] == 3


def test_a_frozen_part_that_is_given_in_eval_mode_stays_so():
    like_plain(distilled, vectors(), "callbacks.train=test_guards.Trains")


def normed():
    return nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False)), nn.Linear(4, 1))


@pytest.mark.parametrize("path", ["0", "0.1"])
def test_freezing_holds_running_statistics(path):
    model, plain = seeded(normed), seeded(normed)
    trainkit.run(*SGD, MSE, f"trainer.freeze=['{path}']", model=model, train=vectors())
    plain.get_submodule(path).requires_grad_(False).eval()
    plain_loop(
        plain, vectors(), [torch.optim.SGD(plain.parameters(), 0.1)], lambda m, b: nn.MSELoss()(m(b[0]), b[1]), 8
    )
    close(on_cpu(model), on_cpu(plain))


def test_freezing_ends_with_the_run():
    model = normed()
    model[0][0].bias.requires_grad_(False)
    trainkit.run(MSE, "trainer.freeze=['0']", model=model, train=vectors())
    assert [each.requires_grad for each in model.parameters()] == [True, False, True, True]


def test_statistics_that_drift_in_a_part_that_the_model_froze_are_pointed_out():
    assert "0.1: frozen" in warnings_of(trainkit.run(MSE, model=distilled().train(), train=vectors()))


def in_halves(batch):
    return {name: each.bfloat16() if each.is_floating_point() else each for name, each in batch.items()}


def test_weights_too_coarse_for_their_updates():
    words = *CLICKS, *TABLES, "optimizer={_target_:torch.optim.Adam,lr:0.02}", "data.transform=test_guards.in_halves"
    assert not warnings_of(trainkit.run(*words, model=seeded(Clicks).bfloat16()))
    told = warnings_of(trainkit.run(*words, "optimizer.lr=1e-5", model=seeded(Clicks).bfloat16()))
    assert "tower.0.weight" in told and "too coarse" in told and "trainer.precision=bf16" in told


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["sgd", "adagrad", "rowwise_adagrad", "adam"])
@pytest.mark.parametrize("on_card", [False, True])
def test_check_follows_the_update(cards, rule, on_card, monkeypatch):
    words = *CLICKS, *TABLES, "command=check", f"tables.optimizer={rule}", f"placement={cards[0] if on_card else 'cpu'}"
    words += "optimizer=torch.optim.AdamW", "trainer.clip_norm=0.1", "scheduler={warmup:3}"
    assert trainkit.run(*words)["differences"]["update"] < 1e-4
    step_size = rules.step_size
    monkeypatch.setattr(rules, "step_size", lambda *given: 1.02 * step_size(*given))
    assert "the update of users.weight differs" in refusal(*words)


class Lopsided(torch.optim.SGD):
    def step(self, closure=None):
        for each in self.param_groups[0]["params"]:
            each.grad *= 1 if each.is_cpu else 2
        super().step()


def test_check_catches_an_optimizer_that_depends_on_the_device(cards):
    words = *CLICKS, "command=check", "optimizer=test_guards.Lopsided", "placement=cpu", f"placement.tower.3={cards[0]}"
    assert "the update of tower.3.weight differs" in refusal(*words)


class TensorFloat(nn.Conv1d):
    """On a simulated card, it loses precision when cuDNN would."""

    def forward(self, ids):
        x = ids[:, None, None] / 7 * torch.ones(4, 1, device=ids.device)
        is_coarse = x.device.type == "sim" and torch.backends.cudnn.allow_tf32
        return super().forward(x.bfloat16().float() * 1.01 if is_coarse else x)[:, 0]


def test_check_turns_tf32_off_and_on_again(cards):
    torch.backends.cudnn.allow_tf32 = True
    trainkit.run(*SGD, MSE, "command=check", f"placement={cards[0]}", model=TensorFloat(4, 1, 1), train=ids())
    assert torch.backends.cudnn.allow_tf32


def test_a_parameter_group_of_only_tables_is_refused_but_a_frozen_one_is_not():
    assert "follow tables.lr" in refusal(*CLICKS, *TABLES, "param_groups.users.lr=0.5", model=Clicks())
    frozen = "param_groups.tower.0.lr=0.5", "trainer.freeze=[tower.0]"
    assert not warnings_of(trainkit.run(*CLICKS, *TABLES, *frozen, model=Clicks()))
