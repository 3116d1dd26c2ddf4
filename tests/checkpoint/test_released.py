"""Runs that release 07a5150 stored, beside what that release itself made of them. They are never made again."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, cli, close, weights

import trainkit

RUNS = {
    "hdf5-blocks": (),  # stopped inside an epoch that is shuffled in blocks, as is the next
    "csv-blocks": (),
    "dataset": (),  # stopped inside a shuffled epoch, with augmentation, as is the next
    "loader": (),
    "packed": (),  # trained on netCDF's packed integers
    "unpacked": (),
    "days": (),  # day_10 came before day_2, and day_9 was held out
    "spellings": (),  # 7 and 7.0 have a row each
    "groups": (),
    "windows-1252": ("data.csv.encoding=cp1252",),
}


def unpack(name):
    shutil.copytree(ROOT / "tests/fixtures/07a5150" / name, ".", symlinks=True, dirs_exist_ok=True)


@pytest.fixture(params=RUNS)
def words(request):
    unpack(request.param)
    return RUNS[request.param]


def expected(key):
    return json.loads(Path("expected/summary.json").read_text())[key]


def outputs(path):
    return torch.tensor(pyarrow.parquet.read_table(path)["output"].to_pylist())


def test_it_resumes_from_its_config(words):
    run = trainkit.run("from_run=run", "trainer.max_steps=null", *words)
    close(weights(run), load_file("expected/finished.safetensors"))
    assert run["steps"] == expected("steps")
    assert {name: run["metrics"][name] for name in expected("metrics")} == pytest.approx(expected("metrics"), rel=1e-4)


def test_it_resumes_twice_by_its_own_command(words):
    """That command has today's defaults, and the second resume starts from a checkpoint of today."""
    overrides = [line[2:] for line in Path("run/.hydra/overrides.yaml").read_text().splitlines()]
    for steps in (9, "null"):
        trainkit.run(*overrides, *words, "hydra.run.dir=run", "checkpoint.load=auto", f"trainer.max_steps={steps}")
    close(weights("run"), load_file("expected/finished.safetensors"))


def test_it_predicts(words):
    trainkit.run("from_run=run", "command=predict", f"data.test={expected('test')}", "output=p.parquet", *words)
    close(outputs("p.parquet"), outputs("expected/predictions.parquet"))


def test_it_exports(words):
    trainkit.run("from_run=run", "command=export", "output=stopped.safetensors", *words)
    close(load_file("stopped.safetensors"), load_file("expected/stopped.safetensors"), 0)
    for path in Path("expected").glob("*.vocabularies.json"):
        then, now = json.loads(path.read_text()), json.loads(Path(path.name).read_text())
        assert {key: now[key] for key in then} == then


@pytest.mark.parametrize("then", ["export", "resume"])
def test_rows_that_three_processes_stored_under_shifted_ids_are_put_right(then):
    """What is expected comes from the same job in one process, which the fault did not reach."""
    unpack("shifted-rows")
    if then == "export":
        close(weights("run"), load_file("expected/stopped.safetensors"))
    else:
        trainkit.run("from_run=run", "hydra.run.dir=run", "trainer.max_steps=null", "parallel={}")
        close(weights("run"), load_file("expected/finished.safetensors"), 1e-4)


@pytest.mark.slow
def test_a_sweep_knows_its_finished_trials():
    unpack("sweep")
    before = {path: path.read_bytes() for path in Path("sweep").glob("*/checkpoints/step-*/*")}
    trial = json.loads(Path("sweep/1/trial.json").read_text())
    cli("-m", *trial["overrides"], "hydra.sweep.dir=sweep", "checkpoint.load=auto")
    assert {path: path.read_bytes() for path in Path("sweep").glob("*/checkpoints/step-*/*")} == before
    assert [each["value"] for each in json.loads(Path("sweep/sweep.json").read_text())][1:] == [trial["value"]]
