"""What `predict` writes: labels, the target's units, times, the newest forecast, and results of any length."""

import anndata
import h5py
import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest
import torch
import xarray as xr
from reading import listed, text, write
from support import refusal
from torch import nn

import trainkit

LABELS = "x,y\n" + "1.0,click\n-1.0,skip\n" * 4
BINARY = "data.fields={x:[x],y:{category:true}}", "task.target=y", "task.loss=torch.nn.BCEWithLogitsLoss"


def predicted(model, test, *words):
    trainkit.run("from_run=fit", "command=predict", "output=out.parquet", *words, "data.test=" + test, model=model)
    return pd.read_parquet("out.parquet")


@pytest.mark.parametrize(("positive", "sign"), [("null", -1), ("click", 1), ("skip", -1)])
@pytest.mark.parametrize("loss", ["BCEWithLogitsLoss", "BCELoss"])
def test_a_binary_target_is_predicted_by_name(positive, sign, loss):
    model = nn.Sequential(nn.Linear(1, 1), *[nn.Sigmoid()] * (loss == "BCELoss"))
    words = f"data.fields.y.positive={positive}", f"task.loss=torch.nn.{loss}", "optimizer.lr=1", "trainer.epochs=6"
    trainkit.run(*BINARY, *words, "hydra.run.dir=fit", model=model, train=text(LABELS))
    assert model[0].weight.sign().item() == sign
    assert predicted(model, text("x\n-1.0\n1.0\n", "new.csv"))["label"].tolist() == ["skip", "click"]


@pytest.mark.parametrize(
    ("train", "val", "words", "cause"),
    [
        (LABELS + "1.0,Click\n", LABELS, (), "has 3: 'Click', 'click'"),
        (LABELS, LABELS + "1.0,\n", (), "val.csv, row 8: y holds ''"),
        (LABELS + "1.0,Click\n", LABELS, ("data.augment=test_results.doubled",), "has 3: 'Click', 'click'"),
        ("x,y\n1.0,click\n", LABELS, (), "has 1"),
        (LABELS, LABELS, ("data.fields.y.positive=clicked",), "one of the labels"),
        ("x,y\n1.0,1\n1.0,2\n", "x,y\n1.0,1\n", ("data.fields.y=y",), "y holds 2, but a binary loss"),
    ],
)
def test_a_binary_loss_takes_exactly_two_labels(train, val, words, cause):
    assert cause in refusal(*BINARY, *words, model=nn.Linear(1, 1), train=text(train), val=text(val, "val.csv"))


def test_trained_weights_keep_their_positive_label():
    trainkit.run(*BINARY, "hydra.run.dir=fit", model=nn.Linear(1, 1), train=text(LABELS))
    told = refusal("from_run=fit", "data.fields.y.positive=click", model=nn.Linear(1, 1), train="table.csv")
    assert "trained with skip" in told


class Repeats(nn.Module):
    """Forecasts its last step twice."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))

    def forward(self, past):
        return past[:, [-1, -1]] + 0 * self.weight


def fit_forecast(*words):
    """Returns the data, which is in two files that count time differently."""
    draw, time, axes = np.random.default_rng(0), pd.date_range("2020-01-27", periods=10), ("time", "lat", "lon")
    variables = {"heat": (axes, draw.normal(280, 9, (10, 2, 3))), "push": (axes, draw.normal(1e5, 900, (10, 2, 3)))}
    data = xr.Dataset(variables, {"time": time})
    for month, part in data.groupby("time.month"):
        part.to_netcdf(f"{month}.nc")
    field = "key:[heat,push],standardize:true"
    words = f"data.fields={{past:{{{field},steps:[0,3]}},next:{{{field},steps:[3,5]}}}}", *words
    words += "task.target=next", "task.loss=torch.nn.MSELoss", "hydra.run.dir=fit"
    trainkit.run("data.window={length:5,across_files:true}", *words, model=Repeats(), train="*.nc")
    return data


@pytest.mark.parametrize(("stride", "firsts"), [(1, range(8)), (3, [0, 3, 6, 7])])
def test_forecasts_are_in_the_targets_units_and_reach_the_newest_rows(stride, firsts):
    data = fit_forecast(f"data.window.stride={stride}")
    found = predicted(Repeats(), "*.nc", "predict.keep=[time]")
    assert found["time"].tolist() == list(data.indexes["time"][firsts])
    outputs = np.array([[[np.stack(key) for key in step] for step in row] for row in found["output"]])
    expected = np.stack([data.heat, data.push], 1)[np.add(firsts, 2)]
    np.testing.assert_allclose(outputs, np.stack([expected, expected], 1), rtol=1e-6)


def test_a_held_out_end_is_forecast_from_its_newest_rows_too():
    fit_forecast("data.test={last:0.5}")
    trainkit.run(
        "from_run=fit", "command=predict", "predict.keep=[time]", "output=out.csv", model=Repeats(), train="*.nc"
    )
    assert pd.read_csv("out.csv")["time"].tolist() == [f"2020-02-0{day} 00:00:00" for day in (1, 2, 3)]


def test_an_output_that_cannot_be_put_in_the_targets_units_is_refused():
    path, words = write(x=np.ones((4, 2), "f4"), y=[1.0, 2, 3, 4]), ("task.target=y", "task.loss=test_results.of_first")
    trainkit.run("data.fields={x:x,y:{standardize:true}}", *words, "hydra.run.dir=fit", model=nn.PReLU(), train=path)
    assert "data.fields.y.standardize=false" in refusal(
        "from_run=fit", "command=predict", "output=out.h5", "data.test=" + path, model=nn.PReLU()
    )
    assert predicted(nn.PReLU(), path, "data.fields.y.standardize=false")["output"][0].tolist() == [1, 1]


def of_first(output, target):
    return (output[:, 0] - target).square().mean()


def doubled(batch):
    return {"x": 2 * batch["x"], "y": batch["y"].float()}


def test_a_transform_gets_the_target_if_it_asks_for_it():
    words = "data.fields={x:x,y:y}", "data.transform=test_results.doubled", "task.target=y", "task.loss=torch.nn.L1Loss"
    trainkit.run(*words, "hydra.run.dir=fit", model=nn.PReLU(), train=text("x,y\n1.5,1\n"))
    assert predicted(nn.PReLU(), "table.csv")["output"].tolist() == [3]
    words = "from_run=fit", "command=predict", "output=out.csv"
    assert "data.transform asks for y" in refusal(*words, "data.test=" + text("x\n1.5\n"), model=nn.PReLU())


class Counts(nn.Linear):
    def by_batch(self, x):
        return torch.arange(int(x[0])).expand(len(x), -1)

    def by_row(self, x):
        return [list(range(int(each))) for each in x]


@pytest.mark.parametrize("method", ["by_batch", "by_row"])
@pytest.mark.parametrize("output", ["out.parquet", "out.h5", "out.csv"])
def test_results_may_differ_in_length(output, method):
    lengths = [2, 2, 4, 4, 0, 0, 1] if method == "by_batch" else [2, 0, 4, 4, 1]
    words = "command=predict", "data.batch_size=2", f"predict.method={method}", "predict.keep=[x]", f"output={output}"
    trainkit.run(*words, "data.test=" + write(x=lengths), model=Counts(1, 1))
    if output == "out.h5":
        with h5py.File(output) as file:
            kept, rows = file["x"][()], file["output"][()]
    elif output == "out.csv":
        table = pd.read_csv(output)
        kept, rows = table.pop("x"), [row.dropna() for _, row in table.iterrows()]
    else:
        kept, rows = (column for _, column in pd.read_parquet(output).items())
    assert list(kept) == lengths
    assert [list(row) for row in rows] == [list(range(length)) for length in lengths]


class Scores(nn.Linear):
    def forward(self, x):
        return torch.ones(len(x), int(x[0]), 2)


def test_rows_of_several_axes_come_with_their_shapes():
    words = "command=predict", "data.batch_size=1", f"data.test={write(x=[1, 3])}", "output=out.h5"
    trainkit.run(*words, "task.loss=torch.nn.MSELoss", model=Scores(1, 1))
    with h5py.File("out.h5") as file:
        assert file["output_shapes"][()].tolist() == [[1, 2], [3, 2]]
        assert list(map(len, file["output"])) == [2, 6]


def test_kept_times_of_another_calendar_are_written_as_its_dates():
    time = xr.date_range("2001-02-29 06:00", periods=3, calendar="360_day")
    xr.Dataset({"x": ("time", [1.0, 2, 3])}, {"time": time}).to_netcdf("a.nc")
    words = "command=predict", "data.test=a.nc", "data.fields={x:x}", "predict.keep=[time]", "output=out.csv"
    trainkit.run(*words, "task.loss=torch.nn.MSELoss", model=nn.PReLU())
    assert pd.read_csv("out.csv")["time"].tolist() == list(map(str, time))


def test_kept_columns_stay_beside_their_rows_under_a_transform_in_micro_batches():
    path = text("id,x,y\n" + "".join(f"r{row},{row}.5,0\n" for row in range(7)))
    words = "data.fields={x:x,y:y}", "data.transform=test_results.doubled", "task.target=y", "task.loss=torch.nn.L1Loss"
    trainkit.run(*words, "data.batch_size=4", "hydra.run.dir=fit", model=nn.PReLU(), train=path)
    found = predicted(nn.PReLU(), path, "predict.keep=[id]", "trainer.micro_batches=3")
    assert dict(zip(found["id"], found["output"], strict=True)) == {f"r{row}": 2 * row + 1 for row in range(7)}


@pytest.mark.parametrize("labels", ["-1 1", "-2 -1", "-1 0 1", "0.5 1", "2.5 10.5", "no Yes", "false TRUE", "No yes"])
def test_labels_are_in_the_order_of_their_meaning(labels):
    path = text("y\n" + "\n".join(labels.split()) + "\n")
    assert listed(path, {"y": {"category": True}})["y"] == list(range(len(labels.split())))


def test_kept_anndata_columns_are_unchanged():
    columns = {
        "dose": ([0.5, 10.0, None], "category"),
        "kind": (["u", None, ""], "category"),
        "flag": ([True, None, False], "boolean"),
        "count": ([1, None, 3], "Int32"),
        "note": (["", None, "a"], "string"),
    }
    obs = pd.DataFrame({name: pd.array(*each) for name, each in columns.items()}, index=list("abc"))
    with anndata.settings.override(allow_write_nullable_strings=True):
        anndata.AnnData(np.ones((3, 1), np.float32), obs).write_h5ad("a.h5ad", convert_strings_to_categoricals=False)
    words = "data.fields={x:X,y:X}", "task.target=y", "task.loss=torch.nn.MSELoss", "hydra.run.dir=fit"
    trainkit.run(*words, model=nn.Linear(1, 1), train="a.h5ad")
    predicted(nn.Linear(1, 1), "a.h5ad", f"predict.keep=[{','.join(f'obs/{name}' for name in columns)}]")
    found = pyarrow.parquet.read_table("out.parquet")
    for name, (values, _) in columns.items():
        assert repr(found[f"obs/{name}"].to_pylist()) == repr(values)


def test_a_kept_key_with_several_values_is_named():
    words = "data.fields={x:x,y:x}", "task.target=y", "task.loss=torch.nn.MSELoss", "hydra.run.dir=fit"
    trainkit.run(*words, model=nn.Linear(2, 2), train=(path := write(x=np.ones((3, 2)), box=np.ones((3, 4)))))
    words = "from_run=fit", "command=predict", f"data.test={path}", "predict.keep=[box]", "output=out.csv"
    assert "box has several values" in refusal(*words, model=nn.Linear(2, 2))
