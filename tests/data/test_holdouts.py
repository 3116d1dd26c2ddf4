"""Nothing that was trained on is held out later, and windows stay inside their series."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from reading import concatenated, listed, read, text, write
from support import ROOT, refusal

import trainkit
from trainkit import TrainkitError
from trainkit.config.parse import parse
from trainkit.data.splits import Splits


def held(names, val, seed=0, **options):
    path = text("patient\n" + "".join(f"{name}\n" for name in names))
    data = {"train": path, "val": val, "fields": {"patient": {"dtype": "str"}}, "cache": False, **options}
    return set(concatenated(Splits(parse({"data": data}).data, seed).get("val").batches(0, 0, 0, 1))["patient"])


NAMES = {
    "numbered": [f"p{n:03}" for n in range(300)],
    "random": [np.random.default_rng(n).bytes(6).hex() for n in range(300)],
}


@pytest.mark.parametrize("names", NAMES.values(), ids=NAMES)
@pytest.mark.parametrize("val", [{"fraction": 0.2, "by": "patient"}, {"folds": 5, "fold": 3, "by": "patient"}])
def test_a_groups_side_does_not_depend_on_the_other_groups(names, val):
    test = {"fraction": 0.1, "by": "patient"}
    of_all, some = held(names, val, test=test), names[250:50:-2]
    assert held(some, val, test=test) == of_all & set(some)
    assert 40 <= len(of_all) <= 75


@pytest.mark.parametrize("count", [5, 7, 23])
@pytest.mark.parametrize("by", [None, "patient"])
def test_folds_hold_out_each_sample_once_whatever_the_seed(count, by):
    names = NAMES["random"][:count]
    folds = [held(names, {"folds": 5, "fold": fold, "by": by}, seed=fold) for fold in range(5)]
    assert sorted(name for fold in folds for name in fold) == sorted(names)


@pytest.mark.parametrize("numbers", [range(10), range(1, 11), range(0, 4000, 10)])
def test_numbered_groups_fill_the_folds_evenly(numbers):
    names = [f"p{number}" for number in numbers]
    assert {len(held(names, {"folds": 5, "fold": fold, "by": "patient"})) for fold in range(5)} == {len(names) // 5}


def test_the_seed_chooses_the_groups_of_a_fraction():
    val = {"fraction": 0.2, "by": "patient"}
    assert held(NAMES["numbered"], val, 0) != held(NAMES["numbered"], val, 1)


def test_files_keep_their_side_when_they_move_and_grow():
    def days(folder, count):
        for day in range(count):
            write(f"{folder}/day_{day}.h5", day=[day])
        return set(listed(folder, split="val", val={"fraction": 0.3, "by": "file"})["day"])

    assert days("old", 10) == days("elsewhere/new", 25) & set(range(10))


@pytest.mark.parametrize("val", [{"folds": 1}, {"folds": 5, "fold": 5}, {"fold": 0}, {"folds": 5, "last": 0.1}])
def test_folds_that_make_no_sense_are_refused(val):
    with pytest.raises(TrainkitError, match=r"two or more folds|data\.val\.last=null"):
        held("abcdef", val)


class Notes(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), {True: set(), False: set()}

    def forward(self, id):
        self.seen[self.training] |= set(id.tolist())
        return self.weight * 0


def noted(count, *words):
    model = Notes()
    trainkit.run(*words, model=model, train=text("id\n" + "".join(f"{n * n}\n" for n in range(count)), f"{count}.csv"))
    return model.seen


@pytest.mark.parametrize(
    ("count", "val"), [(3, "{fraction:0.01,by:id}"), (5, "{folds:5,fold:1,by:id}"), (40, "0.3"), (40, "{folds:3}")]
)
def test_extending_keeps_each_side_even_with_another_seed(count, val):
    first = noted(count, f"data.val={val}", "hydra.run.dir=first")
    second = noted(60, f"data.val={val}", "checkpoint.extend=first", "seed=5", "hydra.run.dir=second")
    assert first[True] <= second[True] and first[False] <= second[False] and not second[True] & second[False]
    assert noted(60, "from_run=second", "command=evaluate")[False] == second[False]


def test_holding_out_what_was_trained_on_is_refused():
    noted(20, "data.val={folds:4,fold:0,by:id}", "hydra.run.dir=run", "data.train=20.csv")
    for words in (["checkpoint.extend=run"], ["command=evaluate"]):
        assert "trained on" in refusal("from_run=run", "data.val.fold=1", *words, model=Notes())


def test_extending_a_run_of_the_earlier_release_keeps_its_groups():
    shutil.copytree(ROOT / "tests/fixtures/07a5150/groups", ".", symlinks=True, dirs_exist_ok=True)
    old = pd.read_csv("data.csv")
    pd.concat([old, old.assign(patient=old.patient.astype(str) + "b")]).to_csv("grown.csv", index=False)

    def held_out(run):
        """The weights stay the same, so the score tells which groups it is of."""
        return trainkit.run(f"from_run={run}", "command=evaluate", "data.train=data.csv")["metrics"]["val/loss"]

    trainkit.run(
        "from_run=run", "checkpoint.extend=run", "data.train=grown.csv", "optimizer.lr=0", "hydra.run.dir=more"
    )
    assert held_out("more") == held_out("run")
    trainkit.run("from_run=run", "checkpoint.weights=run", "optimizer.lr=0", "seed=3", "hydra.run.dir=new")
    assert held_out("new") == held_out("run")
    Path("grown.csv").replace("data.csv")
    assert "did not note the groups" in refusal("from_run=run", "checkpoint.extend=run")


def engines(path, rows):
    return text("engine,heat\n" + "".join(f"e{heat // 100},{heat}\n" for heat in rows), path)


@pytest.mark.parametrize("rows", [[100, 101, 102, 200, 201], [100, 200, 101, 201, 102]], ids=["apart", "in turn"])
def test_windows_stay_inside_a_series_in_every_split(rows):
    path, window = engines("all.csv", rows), {"length": 2, "by": "engine"}
    for split in ("train", "test"):
        assert listed(path, {"x": "heat"}, split, window=window, test=path)["x"] == [[100, 101], [101, 102], [200, 201]]


def test_a_holdouts_groups_bound_the_windows_of_a_test_file_that_has_them():
    options = {"window": {"length": 2}, "val": {"fraction": 0.5, "by": "engine"}}
    train = engines("train.csv", [100, 101, 200, 201])
    assert listed(train, {"x": "heat"}, "test", test=engines("t.csv", [700, 701, 800]), **options)["x"] == [[700, 701]]
    assert listed(train, {"x": "heat"}, "test", test=text("heat\n1\n2\n", "t.csv"), **options)["x"] == [[1, 2]]


def test_series_go_on_across_files_but_not_into_the_held_out_end():
    for day in range(1, 13):
        engines(f"days/{day}.csv", [100 + day, 200 + day])
    options = {"window": {"length": 3, "by": "engine", "across_files": True}, "val": {"last": 0.25}}
    assert listed("days", {"x": "heat"}, "val", **options)["x"] == [[110, 111, 112], [210, 211, 212]]
    expected = [[first, first + 1, first + 2] for first in (*range(101, 108), *range(201, 208))]
    assert listed("days", {"x": "heat"}, **options)["x"] == expected


def days(path, first, count=2):
    time = pd.date_range(f"2020-01-{first:02}", periods=count)
    xr.Dataset({"day": ("time", time.day)}, {"time": time}).to_netcdf(path)


@pytest.mark.parametrize("count", [1, 2])
def test_no_window_reaches_over_a_missing_file(count):
    for number in (0, 1, 3, 4):
        days(f"{number}.nc", 1 + number * count, count)
    found = listed("*.nc", {"day": "day"}, window={"length": 2, "across_files": True})["day"]
    assert found == [[day, day + 1] for day in (*range(1, 2 * count), *range(1 + 3 * count, 5 * count))]


@pytest.mark.parametrize("options", [{"window": {"length": 2, "across_files": True}}, {"val": {"last": 0.5}}])
def test_files_out_of_the_order_of_time_are_refused(options):
    days("early.nc", 1)
    days("after.nc", 3)
    with pytest.raises(TrainkitError, match=r"order of time.*early\.nc"):
        read("*.nc", {"day": "day"}, **options)


def series(path, time):
    xr.Dataset({"n": ("time", np.arange(len(time)))}, {"time": pd.DatetimeIndex(time)}).to_netcdf(path)
    return path


@pytest.mark.parametrize("unit", ["6h", "D", "MS"])
def test_no_window_reaches_over_a_gap_inside_a_file(unit):
    path = series("a.nc", pd.date_range("2020", periods=8, freq=unit).delete(3))
    assert listed(path, {"n": "n"}, window={"length": 3})["n"] == [[0, 1, 2], [3, 4, 5], [4, 5, 6]]


def test_an_irregular_series_has_no_gaps():
    path = series("a.nc", pd.bdate_range("2020", periods=9))
    assert listed(path, {"n": "n"}, window={"length": 9, "irregular": True})["n"] == [list(range(9))]


@pytest.mark.parametrize("across_files", [False, True])
def test_files_with_different_time_steps_are_refused(across_files):
    series("a.nc", pd.date_range("2020-01-01", periods=3))
    series("b.nc", pd.date_range("2020-01-04", periods=3, freq="6h"))
    with pytest.raises(TrainkitError, match=r"6:00:00 in .*b\.nc, but 1 day in .*a\.nc"):
        read("*.nc", {"n": "n"}, window={"length": 2, "across_files": across_files})


def test_a_model_refuses_another_time_step_than_it_was_trained_on():
    words = "data.window.length=2", "data.fields={x:{key:n,dtype:float32},y:{key:n,dtype:float32}}", "task.target=y"
    model, daily = torch.nn.Linear(2, 2), series("a.nc", pd.date_range("2020", periods=4))
    trainkit.run(*words, "task.loss=torch.nn.MSELoss", f"data.train={daily}", "hydra.run.dir=run", model=model)
    hourly = series("b.nc", pd.date_range("2020", periods=4, freq="h"))
    assert "1 day in the data that" in refusal("from_run=run", "command=evaluate", f"data.val={hourly}", model=model)


def test_a_fold_of_a_series_is_one_stretch():
    found = listed(write(t=np.arange(9)), split="val", window={"length": 2}, val={"folds": 3, "fold": 1})
    assert found["t"] == [[3, 4], [4, 5]]


def test_a_datasets_groups_get_the_folds_of_a_files():
    names, val = NAMES["random"][:30], {"folds": 3, "fold": 2, "by": "patient"}
    opened = Splits(
        parse({"data": {"val": val}}).data, 0, given={"train": torch.utils.data.StackDataset(patient=names)}
    )
    assert set(concatenated(opened.get("val").batches(0, 0, 0, 1))["patient"]) == held(names, val)
