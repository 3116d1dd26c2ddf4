import json
import math
import os
import pty
import subprocess
from pathlib import Path

import h5py
import pytest
import torch
import torch.nn.functional as F
from models import CLICKS, TABLES, Clicks, click_loss, clicks, coupled, mlp, seeded, vectors
from support import close, lines, logged, on_cpu, plain_loop, refusal, trainkit_command, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

import trainkit
from trainkit.report.text import rate

MSE = "task.loss=torch.nn.MSELoss", "data.batch_size=8", "data.shuffle=false", "trainer.log_every=1"
LAYOUTS = {
    "split": ("placement.tower=sim:0", "placement.tower.3=sim:1"),
    "dp": ("parallel.mode=dp", "simulate.devices=2", "placement.users=cpu", "placement.tags=cpu"),
    "ddp": ("parallel.mode=ddp", "parallel.processes=2"),
}


def mse(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


@pytest.mark.parametrize("name", ["AdamW", "SGD", "RMSprop", "NAdam", "Adafactor"])
def test_bit_for_bit_a_plain_loop(name):
    plain = seeded(mlp)
    optimizer = getattr(torch.optim, name)(plain.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
    losses = plain_loop(plain, vectors(), [optimizer], mse, 8, 2, schedulers=[schedule])
    scheduler = "scheduler={_target_:torch.optim.lr_scheduler.CosineAnnealingLR,T_max:'${total_steps:}'}"
    run = trainkit.run(
        *MSE, "model=models.mlp", f"optimizer=torch.optim.{name}", scheduler, "trainer.epochs=2", train=vectors()
    )
    close(weights(run), on_cpu(plain), 0)
    assert logged(run, "train/loss") == losses and (run["steps"], run["samples"]) == (6, 40)


def test_an_optimizer_that_needs_a_closure():
    plain, model, (x, y) = seeded(mlp), seeded(mlp), vectors(8).tensors
    optimizer = torch.optim.LBFGS(plain.parameters(), max_iter=4)

    def closure():
        optimizer.zero_grad()
        (loss := F.mse_loss(plain(x), y)).backward()
        return loss

    optimizer.step(closure)
    trainkit.run(*MSE, "optimizer={_target_:torch.optim.LBFGS,max_iter:4}", model=model, train=vectors(8))
    close(on_cpu(model), on_cpu(plain))


@pytest.mark.parametrize("options", [{"ignore_index": 1}, {"weight": [1.0, 5.0, 0.2]}, {"reduction": "sum"}])
def test_micro_batches_know_what_the_loss_is_a_mean_over(options):
    plain, model, data = seeded(mlp, outputs=3), seeded(mlp, outputs=3), vectors(classes=3)
    loss = nn.CrossEntropyLoss(**{k: torch.tensor(v) if k == "weight" else v for k, v in options.items()})
    losses = plain_loop(plain, data, [torch.optim.SGD(plain.parameters(), 0.1)], lambda m, b: loss(m(b[0]), b[1]), 8)
    words = [
        f"task.loss.{k}={{_target_:torch.tensor,data:{v}}}" if k == "weight" else f"task.loss.{k}={v}"
        for k, v in options.items()
    ]
    sgd = "optimizer={_target_:torch.optim.SGD,lr:0.1}"
    run = trainkit.run(
        *MSE, sgd, "task.loss=torch.nn.CrossEntropyLoss", *words, "trainer.micro_batches=5", model=model, train=data
    )
    assert logged(run, "train/loss") == pytest.approx(losses, abs=1e-5)
    close(on_cpu(model), on_cpu(plain))


def test_splitting_coupled_rows_is_refused_and_batch_norm_pointed_out(capsys):
    words = *MSE, "trainer.micro_batches=2"
    assert "parallel.allow_coupled" in refusal(*words, model=coupled(), train=vectors())
    assert trainkit.run(*words, "parallel.allow_coupled=true", model=coupled(), train=vectors())["steps"] == 3
    model = nn.Sequential(nn.Linear(4, 1), nn.BatchNorm1d(1), nn.Dropout())
    trainkit.run(*words, model=model, train=vectors())
    assert "1 and other batch norms see one micro-batch at a time" in capsys.readouterr().out
    assert model[1].num_batches_tracked == 2 + 2 + 1  # the probe left no mark


def test_sparse_gradients_are_clipped():
    plain, model = seeded(Clicks, sparse=True), seeded(Clicks, sparse=True)
    plain_loop(plain, clicks(), [torch.optim.SGD(plain.parameters(), 0.1)], click_loss, 8, clip=0.1)
    trainkit.run(
        *CLICKS,
        "optimizer={_target_:torch.optim.SGD,lr:0.1}",
        "data.shuffle=false",
        "trainer.clip_norm=0.1",
        "placement.tower=sim:0",
        model=model,
    )
    close(on_cpu(model), on_cpu(plain))


def test_groups_freezing_and_warm_up():
    plain, model = seeded(mlp, depth=2), seeded(mlp, depth=2)
    groups = [
        {"params": plain[0].parameters()},
        {"params": [plain[2][0].weight], "lr": 0.5},
        {"params": [plain[2][0].bias, *plain[3].parameters()]},
    ]
    optimizer = torch.optim.SGD(groups, 0.1)
    factors = [0.5, 1, 1, (1 + math.cos(math.pi / 4)) / 2, 0.5, (1 - math.cos(math.pi / 4)) / 2, 0]
    plain_loop(
        plain,
        vectors(),
        [optimizer],
        mse,
        8,
        2,
        schedulers=[torch.optim.lr_scheduler.LambdaLR(optimizer, factors.__getitem__)],
    )
    words = (
        "optimizer={_target_:torch.optim.SGD,lr:0.1}",
        "param_groups.2.*.weight.lr=0.5",
        "trainer.freeze=[1]",
        "trainer.epochs=2",
    )
    trainkit.run(*MSE, *words, "scheduler={warmup:2,decay:cosine}", model=model, train=vectors())
    close(on_cpu(model), on_cpu(plain))


def test_validation_best_plateau_and_early_stopping():
    x, y = vectors().tensors
    words = (
        "trainer.epochs=50",
        "trainer.val_every=2",
        "trainer.patience=3",
        "task.metrics.r2=torchmetrics.R2Score",
        "trainer.monitor=val/r2",
    )
    plateau = "scheduler={_target_:torch.optim.lr_scheduler.ReduceLROnPlateau,patience:0,factor:0.5}"
    model = seeded(mlp)
    run = trainkit.run(
        *MSE, *words, plateau, "optimizer.lr=0.02", model=model, train=vectors(), val=TensorDataset(x, -y)
    )
    scores = logged(run, "val/r2")
    assert (
        run["best"]["value"] == max(scores) == scores[-4] and run["steps"] == 2 * len(scores) == run["best"]["step"] + 6
    )
    assert logged(run, "train/lr")[-1] == pytest.approx(0.02 / 4)
    model.load_state_dict(weights(f"{run['folder']}/checkpoints/best"))
    assert 1 - (F.mse_loss(model(x), -y) / y.var(correction=0)).item() == pytest.approx(max(scores), abs=1e-5)


@pytest.mark.parametrize("layout", [(), LAYOUTS["split"]])
def test_a_non_finite_loss_never_reaches_the_weights(layout):
    data, model = clicks(), seeded(Clicks)
    data.datasets["y"][17] = math.inf
    assert "loss is inf at step 3" in refusal(*CLICKS, *TABLES, *layout, "data.shuffle=false", model=model, train=data)
    assert all(each.isfinite().all() for each in on_cpu(model).values())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_precision_is_torchs_autocast_and_scaler(precision):
    plain, model = seeded(mlp), seeded(mlp)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    scaler = torch.amp.GradScaler("cpu", enabled=precision == "fp16")
    for x, y in [*torch.utils.data.DataLoader(vectors(), 8)] * 3:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16 if precision == "bf16" else torch.float16):
            loss = F.mse_loss(plain(x), 10 * y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    x, y = vectors().tensors
    words = (f"trainer.precision={precision}", "optimizer={_target_:torch.optim.SGD,lr:0.1}", "trainer.epochs=3")
    trainkit.run(*MSE, *words, model=model, train=TensorDataset(x, 10 * y))
    close(on_cpu(model), on_cpu(plain))
    assert precision == "bf16" or scaler.get_scale() < 65536  # some steps overflowed, and were skipped


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_everyday_features_under_each_layout_and_across_a_resume(layout):
    words = (
        *CLICKS,
        *TABLES,
        "trainer.precision=fp16",
        "trainer.recompute=[tower]",
        "trainer.freeze=[tower.5]",
        "param_groups.tower.0.lr=0.01",
    )
    words += (
        "scheduler={warmup:2,decay:linear}",
        "trainer.max_steps=8",
        "trainer.val_every=3",
        "callbacks.mean=models.Average",
        "data.val=0.2",
    )
    plain = trainkit.run(*words)
    stop = "callbacks.stop={_target_:models.Fault,how:stop,step:4}"
    assert trainkit.run(*words, *LAYOUTS[layout], stop, "hydra.run.dir=run")["steps"] == 4
    resumed = trainkit.run(
        *words, *LAYOUTS[layout], "hydra.run.dir=run", "checkpoint.load=auto", "trainer.profile=true"
    )
    assert logged(resumed, "val/loss") == pytest.approx(logged(plain, "val/loss"), rel=0.02)
    close(torch.load("run/mean0.pt"), torch.load(f"{plain['folder']}/mean0.pt"), 2e-3)
    assert json.loads(Path("run/profile-0.trace.json").read_text())["traceEvents"]


@pytest.mark.slow
def test_recomputation_saves_memory_and_changes_nothing():
    def run(*extra):
        model = seeded(
            lambda: nn.Sequential(
                *(
                    nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 4))
                    for _ in range(6)
                ),
                nn.Linear(4, 1),
            )
        )
        summary = trainkit.run(
            *MSE,
            "data.batch_size=256",
            "placement=sim:0",
            "placement.2.3=sim:1",
            *extra,
            model=model,
            train=vectors(512),
        )
        return on_cpu(model), summary["peak_bytes"]["sim:0"]

    (plain, peak), (recomputed, smaller) = run(), run("trainer.recompute=['[0-5]']")
    close(recomputed, plain, 0)
    assert smaller < peak / 2


@pytest.mark.slow
@pytest.mark.parametrize("layout", [("placement.tower=sim:0",), ("placement.users=sim:0",)])
def test_compiling_a_module(layout):
    plain = seeded(Clicks)
    plain_loop(plain, clicks(), [torch.optim.SGD(plain.parameters(), 0.05, 0.9)], click_loss, 8)
    run = trainkit.run(*CLICKS, *layout, "trainer.compile=[tower]", "data.shuffle=false", model=seeded(Clicks))
    close(weights(run), on_cpu(plain))
    assert "several devices" in refusal(*CLICKS, *LAYOUTS["split"], "trainer.compile=[tower]")


class Stream(IterableDataset):
    def __iter__(self):
        return iter(zip(*vectors().tensors, strict=True))


def noisy(samples):
    x, y = torch.utils.data.default_collate(samples)
    return x + torch.randn_like(x), y


@pytest.mark.slow
def test_streams_workers_and_collate():
    def run(data, *words):
        return weights(
            trainkit.run(
                *MSE, "model=models.mlp", "trainer.epochs=2", "data.collate=test_trainer.noisy", *words, train=data
            )
        )

    expected = run(vectors())
    close(run(vectors(), "data.workers=2"), expected, 0)
    close(run(Stream(), "data.workers=2"), expected, 0)
    run(Stream(), "trainer.max_steps=4", "hydra.run.dir=run")
    close(run(Stream(), "checkpoint.load=run"), expected, 0)


class Twofold(nn.Linear):
    def forward(self, x):
        return {"features": x, "score": super().forward(x)}


@pytest.mark.slow
def test_outputs_are_picked_and_never_broadcast():
    x, y = vectors().tensors
    assert "task.output" in refusal(*MSE, model=Twofold(4, 1), train=vectors())
    plain = seeded(nn.Linear, 4, 1)
    run = trainkit.run(*MSE, "task.output=score", model=seeded(Twofold, 4, 1), train=TensorDataset(x, y[:, 0]))
    assert logged(run, "train/loss")[0] == F.mse_loss(plain(x[:8]), y[:8]).item()
    assert "shape [8, 2]" in refusal(*MSE, model=nn.Linear(4, 2), train=vectors())


@pytest.mark.slow
def test_the_run_folder():
    run = trainkit.run(*CLICKS, *TABLES, "data.val=0.2", "placement.tower=sim:0", "trainer.log_every=2")
    folder = Path(run["folder"])
    assert json.loads((folder / "summary.json").read_text()) == run
    assert [(line["step"], line["epoch"]) for line in lines(run)] == [(2, 0), (4, 0), (4, 0)]
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [each.value for each in events.Scalars("train/loss")] == pytest.approx(logged(run, "train/loss"))
    wanted = "val/loss train/lr train/lr/tables train/grad_norm speed/samples_per_second speed/data_wait"
    wanted += " memory/sim:0 memory/cpu_private memory/cpu_file_cache"
    assert (
        set(wanted.split()) <= set(events.Tags()["scalars"])
        and b"tower" in events.Tensors("plan")[0].tensor_proto.string_val[0]
    )


@pytest.mark.parametrize(("speed", "text"), [(0.043, "0.043"), (1.44, "1.4"), (9.99, "10"), (169031.4, "169,031")])
def test_a_slow_models_speed_is_not_rounded_away(speed, text):
    assert rate(speed) == text


@pytest.mark.slow
def test_a_terminal_gets_a_bar():
    reader, terminal = pty.openpty()
    process = subprocess.Popen([*trainkit_command(), *CLICKS], env=os.environ | {"TERM": "xterm"}, stdout=terminal)
    assert process.wait() == 0 and "━".encode() in os.read(reader, 1 << 16)


@pytest.mark.slow
def test_predictions_follow_the_input_for_any_number_of_processes():
    Path("train.csv").write_text("size,kind\n" + "1,=SUM(A1)\n5,007\n9,plain\n" * 20)
    Path("new.csv").write_text("size\n9\n1\n5\n1\n9\n")
    words = (
        "model={_target_:torch.nn.Linear,in_features:1,out_features:'${vocab:kind}'}",
        "data.train=train.csv",
        "task.target=kind",
    )
    words += (
        "data.fields={x:{key:[size],standardize:true},kind:{category:true}}",
        "task.loss=torch.nn.CrossEntropyLoss",
    )
    run = trainkit.run(*words, "optimizer.lr=0.3", "trainer.epochs=40", "trainer.log_every=100")
    Path("train.csv").unlink()
    words += "command=predict", f"checkpoint.load={run['folder']}", "data.test=new.csv", "data.batch_size=4"
    trainkit.run(*words, "output=out.csv")
    trainkit.run(*words, "output=out.h5", *LAYOUTS["ddp"])
    assert [line.split(",")[-1] for line in Path("out.csv").read_text().split()] == [
        "label",
        "plain",
        "'=SUM(A1)",
        "'007",
        "'=SUM(A1)",
        "plain",
    ]
    x = (torch.tensor([[9.0], [1], [5], [1], [9]]) - 5) / (32 / 3) ** 0.5
    with h5py.File("out.h5") as file:
        close(torch.from_numpy(file["output"][:]), F.linear(x, **weights(run)))
    assert "overwritten" in refusal(*words, "output=new.csv")
