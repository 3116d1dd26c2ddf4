"""Several optimizers, averaged weights and the user's own logged values, against plain loops."""

import copy
from pathlib import Path

import models
import pytest
import torch
import torch.nn.functional as F
from support import DDP, SGD, close, logged, on_cpu, plain_loop, refusal, warnings_of, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import trainkit

MSE = "task.loss=torch.nn.MSELoss"
SIM = "simulate.devices=2"


def squared(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def test_muon_takes_the_matrices_and_adamw_the_rest():
    model, plain = (models.seeded(models.mlp, depth=2) for _ in range(2))
    words = (
        "optimizers.muon={modules:['**.weight'],optimizer:{_target_:torch.optim.Muon,lr:0.02}}",
        "scheduler={warmup:4}",
    )
    run = trainkit.run(*SGD[1:], MSE, *words, "trainer.clip_norm=0.5", model=model, train=models.vectors())
    matrices, rest = ([p for p in plain.parameters() if p.dim() == dims] for dims in (2, 1))
    optimizers = torch.optim.Muon(matrices, 0.02), torch.optim.AdamW(rest, 1e-3)
    warm = [torch.optim.lr_scheduler.LambdaLR(each, lambda step: (step + 1) / 4) for each in optimizers]
    plain_loop(plain, models.vectors(), optimizers, squared, 8, clip=0.5, schedulers=warm)
    close(on_cpu(model), on_cpu(plain), 1e-3)  # Muon works in bfloat16
    count = sum(each.numel() for each in matrices)
    assert f"optimizers.muon (Muon): {count} parameters" in Path(run["folder"], "trainkit.log").read_text()


class Gan(nn.Module):
    def __init__(self):
        super().__init__()
        self.maker, self.critic = nn.Linear(1, 4), models.mlp()


def critic_step(model, batch):
    real, fake = model.critic(batch[0]), model.critic(model.maker(batch[1]))
    return {"loss": (F.softplus(-real) + F.softplus(fake)).mean(), "real": real.mean()}


def maker_step(model, batch):
    return F.softplus(-model.critic(model.maker(batch[1]))).mean()


GAN = (
    *SGD,
    *("model=test_optimizers.Gan", "task.step=test_optimizers.maker_step", "trainer.epochs=2", "trainer.log_every=1"),
    "optimizers.critic={modules:[critic],optimizer:{_target_:torch.optim.Adam,lr:0.05},step:test_optimizers.critic_step}",
)


def test_a_gan_takes_turns_under_any_layout_and_across_resumes(two_ranks):
    plain, reals = models.seeded(Gan), []
    turns = torch.optim.Adam(plain.critic.parameters(), 0.05), torch.optim.SGD(plain.maker.parameters(), 0.1)
    for batch in list(torch.utils.data.DataLoader(models.vectors(17), 8)) * 2:
        plain.zero_grad()
        (result := critic_step(plain, batch))["loss"].backward()
        turns[0].step()
        reals.append(result["real"].item())
        plain.zero_grad()
        maker_step(plain, batch).backward()
        turns[1].step()
    words = *GAN, "hydra.run.dir=run", "checkpoint.load=auto"
    trainkit.run(*words, SIM, "placement={maker:sim:0,critic:sim:1}", "trainer.max_steps=2", train=models.vectors(17))
    two_ranks(lambda: trainkit.run(*words, *DDP, "trainer.max_steps=4", train=models.vectors(17)))
    run = trainkit.run(*words, "trainer.micro_batches=2", train=models.vectors(17))
    close(weights(run), on_cpu(plain))
    assert logged(run, "train/critic/real") == pytest.approx(reals, abs=1e-5)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.teacher, self.student = nn.Sequential(nn.Dropout(), models.mlp(16)), models.mlp()


def distil(model, batch, step):
    with torch.no_grad():
        taught = model.teacher(batch[0])
    output = model.student(batch[0])
    soft, hard = F.mse_loss(output, taught), F.mse_loss(output, batch[1])
    return {"loss": soft / (1 + step) + hard, "soft": soft, "hard": hard}


def test_a_distillation_logs_its_terms_with_the_teacher_on_another_card():
    model, plain, softs = models.seeded(Pair), models.seeded(Pair), []
    words = "task.step=test_optimizers.distil", "trainer={freeze:[teacher],eval:[teacher],log_every:1,monitor:val/hard}"
    placement = SIM, "placement={teacher:sim:1,student:sim:0}"
    run = trainkit.run(*SGD, *words, *placement, model=model, train=models.vectors(), val=models.vectors(11))

    def loss(model, batch):
        softs.append((result := distil(model, batch, len(softs)))["soft"].item())
        return result["loss"]

    plain_loop(plain.eval(), models.vectors(), [torch.optim.SGD(plain.student.parameters(), 0.1)], loss, 8)
    close(on_cpu(model), on_cpu(plain))
    assert logged(run, "train/soft") == pytest.approx(softs, abs=1e-6)
    assert run["best"]["value"] == pytest.approx(distil(plain, models.vectors(11)[:], 0)["hard"].item())


def physics(model, batch):
    x = batch[0].clone().requires_grad_()
    return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()


def test_a_step_may_take_derivatives_in_validation():
    model = models.mlp()
    run = trainkit.run(
        *SGD, "task.step=test_optimizers.physics", model=model, train=models.vectors(), val=models.vectors(11)
    )
    assert run["metrics"]["val/loss"] == pytest.approx(physics(model, models.vectors(11)[:]).item())


def test_the_average_is_validated_exported_and_resumed(two_ranks):
    plain = models.seeded(models.mlp)
    average = AveragedModel(plain, multi_avg_fn=get_ema_multi_avg_fn(0.8))
    average.update_parameters(plain)
    average.step = lambda: average.update_parameters(plain)
    plain_loop(plain, models.vectors(), [torch.optim.SGD(plain.parameters(), 0.1), average], squared, 8, epochs=3)

    words = *SGD, MSE, "model=models.mlp", "trainer.epochs=3", "hydra.run.dir=run", "checkpoint.load=auto"
    data = {"train": models.vectors(), "val": models.vectors(11)}
    trainkit.run(*words, SIM, "placement=sim:0", "trainer.ema={decay:0.8,device:sim:1}", "trainer.max_steps=4", **data)
    run = two_ranks(lambda: trainkit.run(*words, *DDP, "trainer.ema.decay=0.8", **data))
    close(weights(run), on_cpu(average.module))
    expected = pytest.approx(squared(average.module, models.vectors(11)[:]).item())
    assert logged(run, "val/loss")[-1] == expected
    assert trainkit.run("from_run=run", "command=evaluate", "parallel={}", **data)["metrics"]["val/loss"] == expected


class Watcher(trainkit.Callback):
    seen = []  # noqa: RUF012

    def on_log(self, run, values):
        self.seen.append(copy.copy(values))

    def on_validate(self, run):
        assert not run.model.training and not torch.is_grad_enabled()
        run.log("val/at_zero", run.model(torch.zeros(1, 4)).sum() * run.config["vars"]["scale"])
        run.log_image("weights", run.model[0].weight)


def test_a_callback_logs_values_and_images_in_training_and_under_evaluate():
    Watcher.seen.clear()
    words = "callbacks.watcher=test_optimizers.Watcher", "vars.scale=2", "trainer.monitor=val/at_zero", "data.val=0.2"
    layout = SIM, "placement={default:sim:0,0:sim:1}", "trainer.monitor_mode=max", "trainer.log_every=1"
    run = trainkit.run(*SGD, MSE, *words, *layout, "model=models.mlp", "hydra.run.dir=run", train=models.vectors())
    (model := models.mlp()).load_state_dict(weights(run))
    expected = pytest.approx(2 * model(torch.zeros(1, 4)).item())
    assert run["best"]["value"] == expected and {"train/lr", "train/grad_norm"} <= Watcher.seen[0].keys()
    (events := EventAccumulator("run/tensorboard")).Reload()
    assert (events.Images("weights")[0].height, events.Images("weights")[0].width) == (8, 4)
    assert (
        trainkit.run("from_run=run", "command=evaluate", train=models.vectors())["metrics"]["val/at_zero"] == expected
    )


def test_a_resume_with_another_task_warns():
    words = *SGD, "model=models.mlp", "hydra.run.dir=run", "checkpoint.load=auto"
    trainkit.run(*words, MSE, train=models.vectors())
    run = trainkit.run(*words, "task.loss=torch.nn.L1Loss", "trainer.epochs=2", train=models.vectors())
    assert "task.loss was torch.nn.MSELoss and is torch.nn.L1Loss" in warnings_of(run)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (
            [
                "optimizers.a={modules:['0'],optimizer:torch.optim.SGD}",
                "optimizers.b={modules:['**.bias'],optimizer:torch.optim.SGD}",
            ],
            "both take 0.bias",
        ),
        (["optimizers.a={modules:['0']}"], "needs both"),
        (["optimizers.a={modules:['0'],optimizer:torch.optim.SGD}", "trainer.freeze=['0']"], "no trainable"),
        (["trainer.ema.decay=1"], "below 1"),
    ],
)
def test_mistakes_are_named(words, expected):
    assert expected in refusal(MSE, *words, model=models.mlp(), train=models.vectors())
