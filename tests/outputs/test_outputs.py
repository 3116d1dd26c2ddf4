"""What `predict` and `export` write is whole, and is safe to open."""

import contextlib
import csv
import fcntl
import os
import resource
from pathlib import Path

import h5py
import pyarrow.parquet
import pytest
import torch
from models import vectors
from support import refusal
from torch import nn

import trainkit

IDS = 'model={_target_:torch.nn.Embedding,num_embeddings:"${vocab:id}",embedding_dim:1}', "task.target=y"
IDS += "data.fields={id:{category:true},y:[y]}", "task.loss=torch.nn.MSELoss"


def trained(prefix):
    Path(f"{prefix}.csv").write_text("id,y\n" + "".join(f"{prefix * 90}{row},{row % 2}\n" for row in range(300)))
    trainkit.run(*IDS, f"data.train={prefix}.csv", f"hydra.run.dir={prefix}", f"seed={ord(prefix)}")
    return f"from_run={prefix}"


@contextlib.contextmanager
def files_up_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_an_export_whose_vocabularies_do_not_fit_leaves_all_of_the_last_one():
    first, second, export = trained("a"), trained("b"), ("command=export", "output=served/m.safetensors")
    trainkit.run(first, *export)
    before = files("served")
    with files_up_to(20_000):
        assert "Cannot write" in refusal(second, *export)
    assert files("served") == before


@pytest.mark.parametrize("suffix", ["h5", "parquet", "csv"])
def test_predictions_that_do_not_fit_leave_the_last_ones(suffix, capsys):
    words = trained("a"), "command=predict", "data.test=a.csv", "predict.keep=[id]", f"output=out/p.{suffix}"
    trainkit.run(*words, "hydra.run.dir=first")
    before = files("out")
    with files_up_to(len(before[f"p.{suffix}"]) - 500), contextlib.redirect_stdout(None):
        assert "Cannot write" in refusal(*words, "hydra.run.dir=second")
    assert files("out") == before


def test_what_a_killed_writer_left_is_cleared_and_a_living_ones_file_is_not():
    run = trained("a")
    Path("out").mkdir()
    Path("out/.p.csv.1.partial").touch()
    with open("out/.p.csv.2.partial", "w") as living:
        fcntl.flock(living, fcntl.LOCK_EX)
        trainkit.run(run, "command=predict", "data.test=a.csv", "output=out/p.csv")
    assert sorted(os.listdir("out")) == [".p.csv.2.partial", "p.csv"]


CELLS = ["=1+1", "+cmd|x", "-2+3", "@SUM(A1)", "\t=1", " =1", "-5", "+1.5e3", "007", "a=b"]


def kept(suffix, header="=note"):
    with open("notes.csv", "w", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows([["x", header], *([1.5, each] for each in CELLS)])
    words = "command=predict", "data.test=notes.csv", "data.fields={x:[x]}", f"predict.keep=['{header}']"
    trainkit.run(*words, f"output=p.{suffix}", model=nn.Linear(1, 1))
    return f"p.{suffix}"


def test_no_kept_cell_or_header_of_a_csv_is_a_formula():
    with open(kept("csv"), newline="") as file:
        found = [row[0] for row in csv.reader(file)]
    assert found == [f"'{each}" for each in ("=note", *CELLS[:6])] + CELLS[6:]


def test_parquet_keeps_the_exact_text():
    assert pyarrow.parquet.read_table(kept("parquet"))["=note"].to_pylist() == CELLS


@pytest.mark.parametrize("header", ["=note", "km/h"])
def test_hdf5_keeps_the_exact_text(header):
    with h5py.File(kept("h5", header)) as file:
        assert file[header].asstr()[:].tolist() == CELLS


@pytest.mark.parametrize("header", [".", "output/x"])
def test_a_name_that_hdf5_cannot_give_is_refused(header):
    with pytest.raises(trainkit.TrainkitError, match="Write Parquet"):
        kept("h5", header)


class Remembers(nn.Linear):
    def __init__(self, memory):
        super().__init__(4, 1)
        self.memory = memory

    def get_extra_state(self):
        return self.memory

    def set_extra_state(self, state):
        self.memory = state


def test_plain_extra_state_is_exported_and_loads_again():
    trainkit.run("task.loss=torch.nn.MSELoss", "hydra.run.dir=run", model=Remembers({"n": 3}), train=vectors())
    trainkit.run("checkpoint.load=run", "command=export", "output=m.safetensors")
    model = Remembers(None)
    trainkit.run("task.loss=torch.nn.MSELoss", "checkpoint.weights=m.safetensors", model=model, train=vectors())
    assert model.memory == {"n": 3}


def test_an_export_that_would_lack_tensors_is_refused():
    model = Remembers({"scale": torch.ones(2)})
    trainkit.run("task.loss=torch.nn.MSELoss", "hydra.run.dir=run", model=model, train=vectors())
    assert "would lack _extra_state" in refusal("checkpoint.load=run", "command=export", "output=m.safetensors")
