"""A run's own config, primary configs, groups and completion."""

import os
import subprocess
from pathlib import Path

import pytest
from support import close, logged, refusal, trainkit_command, weights

import trainkit
from trainkit.cli import main

SMALL = "recipe=weighted_mse", "data.fraction=0.1"


@pytest.mark.slow
def test_a_run_folder_is_enough():
    whole = trainkit.run(*SMALL, "trainer.epochs=2", "optimizer.lr=0.02")
    trainkit.run(*SMALL, "trainer.epochs=1", "optimizer.lr=0.02", "hydra.run.dir=first")
    close(weights(second := trainkit.run("from_run=first", "trainer.epochs=2")), weights(whole), 0)
    scored = trainkit.run("from_run=first/checkpoints/best", "command=evaluate")
    assert scored["metrics"]["val/loss"] == pytest.approx(logged(whole, "val/loss")[0])
    assert f"Scoring first/checkpoints/step-{scored['steps']:08d}" in Path(scored["folder"], "trainkit.log").read_text()
    assert (
        trainkit.run(f"from_run={second['folder']}", "command=export", "output=w.safetensors")["steps"]
        == whole["steps"]
    )
    assert "has no .hydra/config.yaml" in refusal("from_run=outputs")


def write(files):
    for name, text in files.items():
        Path("conf", name).parent.mkdir(parents=True, exist_ok=True)
        Path("conf", name).write_text(text)


PROJECT = {
    "train.yaml": "defaults: [_self_, model: small, experiment: null]\nvars: {width: 3}\n"
    "data: {train: {_target_: models.vectors}}\ntask: {loss: torch.nn.MSELoss}\n",
    "model/small.yaml": "_target_: models.mlp\nwidth: ${vars.width}",
    "model/wide.yaml": "_target_: models.mlp\nwidth: 32",
    "experiment/long.yaml": "# @package _global_\ndefaults: [override /model: wide]\ntrainer: {epochs: 3}",
}


@pytest.mark.parametrize(
    ("words", "width", "steps"),
    [([], 3, 1), (["vars.width=5"], 5, 1), (["model=wide"], 32, 1), (["experiment=long", "model.width=6"], 6, 3)],
)
def test_a_primary_config_with_groups(words, width, steps):
    write(PROJECT)
    run = trainkit.run("--config-dir=conf", "--config-name=train", *words)
    assert (len(weights(run)["0.bias"]), run["steps"]) == (width, steps)


@pytest.mark.slow
def test_a_primary_config_may_choose_a_recipe_and_be_swept():
    write({"mine.yaml": "defaults: [recipe: weighted_mse, _self_]\ntrainer: {max_steps: 2}"})
    assert main(["-m", "-cn", "conf/mine.yaml", "seed=1", "hydra.sweep.dir=sweep"]) == 0
    assert Path("sweep/0/checkpoints/step-00000002").is_dir()
    assert "there is no yours.yaml in conf" in refusal("-cd", "conf", "-cn", "yours")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("recipe=ret", "recipe=retrieval"),
        ("trainer.max_s", "trainer.max_steps="),
        ("-cd conf -cn train model=w", "model=wide"),
    ],
)
def test_completion(line, expected):
    write(PROJECT)
    line = f"trainkit {line}"
    environment = os.environ | {"COMP_LINE": line, "COMP_POINT": str(len(line))}
    assert subprocess.check_output([*trainkit_command(), "-sc", "query=bash"], env=environment, text=True).split() == [
        expected
    ]
    assert os.listdir() == ["conf"]
