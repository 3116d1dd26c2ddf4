"""`standardize`, beside NumPy in float64."""

import json

import h5py
import numpy as np
import pyarrow as pa
import pytest
import torch
from reading import parquet, read, text, write

import trainkit
from trainkit import TrainkitError

DRAW = np.random.default_rng(0)
VECTORS = np.array([1.7e9, 0, 5]) + DRAW.normal(size=(40, 3)) * [3, 1e-3, 100]
VECTORS[DRAW.random(VECTORS.shape) < 0.2] = np.nan
GRIDS = DRAW.normal(size=(6, 2, 4, 5)) * np.reshape([1, 900], (2, 1, 1)) + np.reshape([280, 1e5], (2, 1, 1))


def standardized(values, axes, fill=np.nan):
    mean, std = np.nanmean(values, axes, keepdims=True), np.nanstd(values, axes, keepdims=True)
    return (np.where(np.isnan(values), mean if fill == "mean" else fill, values) - mean) / std


def same(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-5)


def saved(kind):
    """The vectors in one format, and their key."""
    lists = [[None if np.isnan(each) else each for each in row] for row in VECTORS.tolist()]
    if kind == "csv":
        return text("id,a,b,c\n" + "".join("r," + ",".join(str(e or "") for e in row) + "\n" for row in lists)), [
            "a",
            "b",
            "c",
        ]
    if kind == "jsonl":
        return text("".join(json.dumps({"x": row}) + "\n" for row in lists), "rows.jsonl"), "x"
    if kind in ("list", "fixed"):
        return parquet(x=pa.array(lists, pa.list_(pa.float64(), 3 if kind == "fixed" else -1))), "x"
    with h5py.File(write(x=np.nan_to_num(VECTORS, nan=1e20)), "a") as file:
        file["x"].attrs["_FillValue"] = 1e20
    return "data.h5", "x"


@pytest.mark.parametrize("fill", [2, "mean"])
@pytest.mark.parametrize("kind", ["csv", "jsonl", "list", "fixed", "h5"])
def test_each_column_is_standardized_without_its_filled_cells(kind, fill):
    path, key = saved(kind)
    same(read(path, {"x": {"key": key, "fill": fill, "standardize": True}})["x"], standardized(VECTORS, 0, fill))


def test_converting_changes_nothing():
    path, key = saved("csv")
    fields = "data.fields={x:{key:[a,b,c],fill:mean,standardize:true}}"
    trainkit.run("command=convert", f"data.train={path}", fields, "output=out.h5")
    same(
        read("out.h5", {"x": {"key": key, "fill": "mean", "standardize": True}})["x"], standardized(VECTORS, 0, "mean")
    )


@pytest.mark.parametrize("options", [{}, {"patch": {"size": [4, 5]}}])
@pytest.mark.parametrize(("how", "axes"), [(True, (0, 2, 3)), ("sample", (2, 3))])
def test_each_stacked_key_is_standardized_by_itself(how, axes, options):
    path = write(heat=GRIDS[:, 0], pressure=GRIDS[:, 1])
    same(
        read(path, {"x": {"key": ["heat", "pressure"], "standardize": how}}, **options)["x"], standardized(GRIDS, axes)
    )


def test_a_patch_takes_the_statistics_of_its_whole_sample():
    path = write(scan=GRIDS[:, 1], place=np.arange(120).reshape(6, 4, 5))
    found = read(path, {"scan": {"standardize": "sample"}, "place": "place"}, patch={"size": [2, 2], "per_sample": 3})
    same(found["scan"], standardized(GRIDS[:, 1], (1, 2)).ravel()[found["place"]])


def test_a_window_takes_its_own_statistics():
    fields = {"x": {"standardize": "sample", "fill": "mean", "steps": [0, 10]}}
    windows = np.lib.stride_tricks.sliding_window_view(VECTORS, 12, 0).transpose(0, 2, 1)[:, :10]
    same(read(write(x=VECTORS), fields, window={"length": 12})["x"], standardized(windows, 1, "mean"))


def test_lists_of_several_lengths_share_one_mean_or_have_their_own():
    path = parquet(x=[[1.0, 3.0], [10.0, 20.0, 60.0]])
    same(read(path, {"x": {"standardize": True}})["x"][1], standardized(np.array([1.0, 3, 10, 20, 60]), 0)[2:])
    same(read(path, {"x": {"standardize": "sample"}})["x"][0], [-1, 1, 0])


def test_a_list_of_another_length_than_all_in_training_is_refused():
    train, val = parquet(x=[[1.0, 3.0], [2.0, 5.0]]), parquet("val.parquet", x=[[1.0, 3.0], [1.0]])
    with pytest.raises(TrainkitError, match=r"val\.parquet, row 1: x has 1 values"):
        read(train, {"x": {"standardize": True}}, "val", val=val)


def test_a_constant_stays_zero():
    assert not read(write(x=np.full(1000, 0.1)), {"x": {"standardize": True}})["x"].any()


def test_one_number_has_no_statistics_of_its_own():
    with pytest.raises(TrainkitError, match="one number in a sample"):
        read(write(x=[1.0, 2.0]), {"x": {"standardize": "sample"}})


def test_a_missing_vector_is_missing_numbers():
    path = parquet(x=pa.array([[1.0, 2.0], None], pa.list_(pa.float64(), 2)))
    with pytest.raises(TrainkitError, match=r"row 1.*fill"):
        read(path)
    assert read(path, {"x": {"fill": 9}})["x"].tolist() == [[1, 2], [9, 9]]


def masked_loss(output, target):
    assert target.isnan().tolist() == [False, True]
    return (output - target.nan_to_num())[0].square()


def test_missing_values_can_reach_the_model():
    words = "data.fields={x:x,y:{fill:nan,standardize:true}}", "task.target=y", "task.loss=test_standardize.masked_loss"
    run = trainkit.run(*words, "data.shuffle=false", model=torch.nn.PReLU(), train=text("x,y\n1.5,2\n2.5,\n"))
    assert trainkit.run(f"from_run={run['folder']}", "command=export", "output=model.safetensors")
    assert run["metrics"]["train/loss"] == 2.25
