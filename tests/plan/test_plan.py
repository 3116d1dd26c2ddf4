import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml
from models import CLICKS
from support import close, plan_of, refusal, trainkit_command, weights

import trainkit

DEEP = (
    "model={_target_:models.Residual,depth:12,width:128}",
    "data.train={_target_:models.vectors,count:64}",
    "task.loss=torch.nn.MSELoss",
    "data.batch_size=32",
)


def devices(run):
    return {path: module["device"] for path, module in plan_of(run)["modules"].items()}


def test_auto_uses_one_device_when_that_fits():
    assert set(devices(trainkit.run(*DEEP, "simulate.devices=2", "simulate.memory=8MB")).values()) == {"sim:0"}


@pytest.mark.slow
def test_auto_splits_between_blocks_and_its_map_can_be_pasted(capsys):
    cards = "simulate.devices=2", "simulate.memory=2.6MB"
    assert "out of memory" in refusal(*DEEP, *cards, "placement=sim:0")
    run = trainkit.run(*DEEP, *cards)
    layers = [devices(run)[f"layers.{index}"] for index in range(12)]
    assert layers == sorted(layers) and set(layers) == {"sim:0", "sim:1"}
    pasted = yaml.safe_load(capsys.readouterr().out.split("recipe:\n")[1].split("\n\n")[0])["placement"]
    again = trainkit.run(*DEEP, *cards, *(f"placement.{path}={device}" for path, device in pasted.items()))
    assert devices(again) == devices(run)
    close(weights(run), weights(trainkit.run(*DEEP)), 0)


def test_auto_keeps_a_large_table_on_the_host_and_respects_entries():
    run = trainkit.run(
        *CLICKS, "model.rows=20000", "simulate.devices=2", "simulate.memory=1MB", "placement.tower.0=cuda:1"
    )
    assert [devices(run)[path] for path in ("users", "tags", "tower.0", "tower.3")] == [
        "cpu",
        "sim:0",
        "sim:1",
        "sim:0",
    ]
    assert "more than a device holds" in plan_of(run)["modules"]["users"]["reason"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        (*DEEP, "placement.layers.[6-9]=cuda:1"),
        (*DEEP, "data.train.count=2000", "data.batch_size=1000", "trainer.micro_batches=2"),
        ("recipe=recsys",),
        ("recipe=weighted_mse", "placement.head=cuda:1"),
        ("recipe=volumes", "placement.features.2=cuda:1"),
    ],
)
def test_the_plan_is_within_a_tenth_of_the_measured_peak(words):
    words = *words, "simulate.devices=2", "trainer.max_steps=3"
    planned = plan_of(trainkit.run(*words, "command=plan"))["peak_bytes"]
    measured = trainkit.run(*words)["peak_bytes"]
    for device in measured.keys() - {"cpu"}:
        assert planned[device] == pytest.approx(measured[device], rel=0.1)


@pytest.mark.slow
def test_a_24_million_row_table_is_planned_without_being_made():
    Path("big.py").write_text(
        "from torch import nn\ndef make(): return nn.Sequential(nn.Embedding(24_000_000, 128), nn.Linear(128, 1))"
    )
    Path("ids.csv").write_text("id,y\n" + "23999999,0.5\n" * 100)
    words = (
        "command=plan",
        "model=big.make",
        "data.train=ids.csv",
        "task.target=y",
        "task.loss=torch.nn.MSELoss",
        "hydra.run.dir=run",
    )
    with open("log", "w") as log:
        process = subprocess.Popen([*trainkit_command(), *words], stdout=log, stderr=log)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0 and "tables.modules=[0]" in Path("log").read_text()
    assert 68e9 < json.loads(Path("run/plan.json").read_text())["peak_bytes"]["cpu"] < 76e9
    assert usage.ru_maxrss * 1024 < 4e9  # the count starts from this process's own, which forked it


def test_a_table_that_cannot_fit_is_refused_before_it_is_made():
    for extra in (), ("tables.modules=[users]",), ("tables.modules=[users]", "tables.init_scale=0.1"):
        message = refusal(
            "model={_target_:torch.nn.ModuleDict,modules:{users:{_target_:torch.nn.Embedding,num_embeddings:2000000000,embedding_dim:512}}}",
            *CLICKS[1:],
            *extra,
        )
        assert "4.1 TB" in message and "shard" in message


def test_planning_for_cards_that_are_not_there():
    assert trainkit.run(*DEEP, "command=plan", "placement=cuda:1", "simulate.memory=8MB")["fits"]
    assert not trainkit.run(*DEEP, "command=plan", "placement=cuda:1", "simulate.memory=1MB")["fits"]
