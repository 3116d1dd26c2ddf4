"""Windows, grouped splits, balanced classes, augmentation, and fields beside a Dataset."""

import shutil

import h5py
import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from models import seeded, vectors
from reading import concatenated, listed, read, splits, steps, text, write
from support import DDP, close, on_cpu, plain_loop, refusal, shared, weights
from torch import nn

import trainkit
from trainkit import TrainkitError


def series(lengths, kind):
    """Returns the rows of each file. They count on through all files."""
    shutil.rmtree("series", ignore_errors=True)
    files = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    for index, rows in enumerate(files):
        if kind == "h5":
            write(f"series/{index}.h5", t=rows)
        else:
            text("\n".join(map(str, ["t", *rows])), f"series/{index}.csv")
    return files


@pytest.mark.slow
@settings(max_examples=60)
@given(
    lengths=st.lists(st.integers(1, 400), min_size=1, max_size=3),
    length=st.integers(2, 12),
    stride=st.integers(1, 15),
    kind=st.sampled_from(["h5", "csv"]),
    buffer=st.sampled_from([2000, 10**6]),
    start=st.integers(0, 3),
)
def test_windows_are_slices_whatever_the_processes_or_the_start(lengths, length, stride, kind, buffer, start):
    assume(max(lengths) >= length)
    files = series(lengths, kind)
    expected = [rows[at : at + length].tolist() for rows in files for at in range(0, len(rows) - length + 1, stride)]
    fields = {"x": {"key": "t", "steps": [0, length - 1]}, "y": {"key": "t", "steps": [length - 1, length]}}
    options = {"window": {"length": length, "stride": stride}, "shuffle_buffer": buffer, "batch_size": 16}
    source = splits("series", fields, shuffle=True, **options).get("train")

    def windows(*args):
        return [sorted([*each["x"].tolist(), *each["y"].tolist()] for each in step) for step in steps(source, *args)]

    assert sorted(each for step in windows() for each in step) == expected
    assert windows(2, start) == windows(3, start) == windows()[start:]


@pytest.mark.parametrize("val", [{"last": 0.2}, {"fraction": 0.3, "by": "file"}])
def test_no_validation_row_is_in_a_training_window(val):
    series([30, 40, 30], "h5")
    train, held = (
        set(read("series", split=each, window={"length": 5}, val=val)["t"].flatten().tolist())
        for each in ("train", "val")
    )
    assert train.isdisjoint(held) and len(train | held) == 100 and (held == set(range(80, 100)) or "by" in val)


def test_no_window_spans_a_row_that_was_left_out():
    found = listed(text("t,u\n0,0\n1,0\nbad,0\n3,0\n4,0\n"), {"t": "t"}, window={"length": 2}, on_error="skip")
    assert found["t"] == [[0, 1], [3, 4]]


def test_windows_that_do_not_fit_are_named(caplog):
    series([3, 9], "csv")
    assert len(read("series", window={"length": 5})["t"]) == 5 and "3 rows in series/0.csv" in caplog.text
    with pytest.raises(TrainkitError, match=r"length=10 is longer.*series/0\.csv"):
        read("series", window={"length": 10})
    with pytest.raises(TrainkitError, match=r"data\.val=\{last:0\.2\}"):
        read("series", window={"length": 2}, val=0.2)


def forecaster():
    return seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(6, 2)))


def test_a_forecast_is_a_plain_loop_across_a_resume(two_ranks):
    values = np.loadtxt(path := shared("data/gas-turbine/gt_2015.csv"), delimiter=",", skiprows=1, usecols=0)
    windows = torch.tensor((values - values.mean()) / values.std()).float().unfold(0, 8, 50)
    plain, data = forecaster(), torch.utils.data.TensorDataset(windows[:, :6], windows[:, 6:])
    loss = lambda model, batch: nn.functional.mse_loss(model(batch[0]), batch[1])  # noqa: E731
    plain_loop(plain, data, [torch.optim.AdamW(plain.parameters())], loss, 16)
    words = "model=test_sampling.forecaster", f"data.train={path}", "data.window={length:8,stride:50}", "task.target=y"
    words += ("data.fields={x:{key:AT,steps:[0,6],standardize:true},y:{key:AT,steps:[6,8],standardize:true}}",)
    words += "task.loss=torch.nn.MSELoss", "data.batch_size=16", "data.shuffle=false"
    two_ranks(lambda: trainkit.run(*words, *DDP, "trainer.max_steps=4", "hydra.run.dir=run"))
    close(weights(trainkit.run(*words, "checkpoint.load=run")), on_cpu(plain))


@pytest.mark.parametrize("kind", ["column", "dataset", "attribute", "file"])
def test_groups_stay_apart(kind):
    patients = np.arange(200) % 10
    if kind == "column":
        text("row,patient\n" + "".join(f"{row},p{each}\n" for row, each in enumerate(patients)), "data/all.csv")
    elif kind == "dataset":
        write("data/all.h5", row=np.arange(200), patient=patients)
    else:
        for index in range(count := 20 if kind == "attribute" else 10):
            with h5py.File(write(f"data/{index}.h5", row=np.arange(index, 200, count)), "a") as file:
                file.attrs["patient"] = f"p{index % 10}"
    val = {"fraction": 0.3, "by": "file" if kind == "file" else "patient"}
    train, held = (listed("data", {"row": "row"}, each, val=val)["row"] for each in ("train", "val"))
    assert sorted(train + held) == list(range(200))
    assert len(held) in (40, 60, 80)  # three of the ten groups, give or take one
    assert set(patients[train]).isdisjoint(patients[held])


def test_one_group_cannot_be_split():
    with pytest.raises(TrainkitError, match=r"by=patient has only one value in table\.csv"):
        read(text("x,patient\n1,a\n2,a\n"), {"x": "x"}, val={"fraction": 0.5, "by": "patient"})


@pytest.mark.parametrize("buffer", [3000, 10**6])
def test_classes_are_drawn_equally_often_and_only_in_training(buffer):
    labels = np.repeat([0, 1, 2], [540, 50, 10])
    path = write(row=np.arange(600), label=labels)
    opened = splits(path, balance="label", shuffle=True, shuffle_buffer=buffer, batch_size=50, val=path)

    def rows(*args):
        return [sorted(int(each["row"]) for each in step) for step in steps(opened.get("train"), *args)]

    assert np.bincount(labels[np.concatenate(rows())]).tolist() == [200] * 3 and rows(3, 5) == rows()[5:]
    assert len(np.unique([rows(1, 0, epoch) for epoch in range(3)])) == 600
    assert concatenated(opened.get("val").batches(0, 0, 0, 1))["row"].tolist() == list(range(600))


def doubled(batch):
    return {"x": batch["x"] * 2}


def jittered(batch):
    return {"x": batch["x"] + torch.rand(len(batch["x"]))}


def test_augmentation_is_for_training_only_and_repeats():
    options = {"transform": "test_sampling.doubled", "augment": "test_sampling.jittered", "val": write(x=[1.0, 5.0])}
    first, again = (read("data.h5", **options)["x"] for _ in range(2))
    assert first.floor().tolist() == [2, 10] and first.frac().all() and torch.equal(first, again)
    assert listed("data.h5", split="val", **options)["x"] == [2, 10]


@pytest.mark.slow
def test_fields_beside_a_dataset_apply_or_are_refused():
    x, y = vectors().tensors
    named = torch.utils.data.StackDataset(pixels=x.double().reshape(-1, 2, 2), other=x, answer=y)
    words = "model=models.mlp", "task.loss=torch.nn.MSELoss"
    fields = "data.fields={x:{key:pixels,shape:[4]},y:answer}", "task.target=y"
    close(weights(trainkit.run(*words, *fields, train=named)), weights(trainkit.run(*words, train=vectors())), 0)
    assert "data.fields.x.standardize" in refusal(*words, *fields, "data.fields.x.standardize=true", train=named)
    assert "data.fields.y" in refusal(*words, *fields, "data.fields.y=absent", train=named)
