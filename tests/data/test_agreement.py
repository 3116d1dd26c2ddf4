"""Files that disagree with each other or with the training data, and formats that are not read, are named."""

import anndata
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.io
import xarray as xr
from reading import listed, parquet, read, text, write
from support import refusal
from torch import nn

import trainkit
from trainkit import TrainkitError


def month(start="2020-01-01", units="K"):
    heat = ("time", "lat", "lon"), np.arange(8.0).reshape(2, 2, 2), {"units": units}
    return xr.Dataset({"heat": heat}, {"time": pd.date_range(start, periods=2), "lat": [10.1, 20.1], "lon": [0, 1]})


OTHERS = {
    "units: it has degC": lambda data: data.assign(heat=data.heat.assign_attrs(units="degC")),
    "coordinate lat": lambda data: data.sortby("lat", ascending=False),
    "coordinate lon": lambda data: data.assign_coords(lon=[0, 2]),
    "dimensions: it has lon, lat": lambda data: data.transpose("time", "lon", "lat"),
}


@pytest.mark.parametrize("difference", OTHERS)
@pytest.mark.parametrize("layout", ["rows", "files"])
def test_a_file_that_differs_from_the_others_is_named(difference, layout):
    month().to_netcdf("a.nc")
    OTHERS[difference](month("2020-01-03")).to_netcdf("b.nc")
    cause = difference.partition(":")[0] if layout == "files" else difference
    with pytest.raises(TrainkitError, match=rf"heat in b\.nc differs in its {cause}.*a\.nc"):
        read("*.nc", {"x": "heat"}, layout=layout, on_error="skip")
    assert len(read("*.nc", {"x": {"key": "heat", "may_differ": ["units", "coordinates"]}})["x"]) == 4


def test_coordinates_may_be_stored_in_another_precision():
    month().to_netcdf("a.nc")
    month("2020-01-03").to_netcdf("b.nc", encoding={"lat": {"dtype": "f4"}, "lon": {"dtype": "f8"}})
    assert len(read("*.nc", {"x": "heat"})["x"]) == 4


def test_tiles_for_patches_may_lie_anywhere_but_not_be_flipped():
    month().to_netcdf("a.nc")
    month().assign_coords(lat=[50, 60]).to_netcdf("b.nc")
    assert len(read("*.nc", {"x": "heat"}, patch={"size": [2, 2]})["x"]) == 4
    month().assign_coords(lat=[60, 50]).to_netcdf("b.nc")
    with pytest.raises(TrainkitError, match="direction lat"):
        read("*.nc", {"x": "heat"}, patch={"size": [2, 2]})


def cells(path, genes):
    anndata.AnnData(np.ones((2, 3), "f4"), var=pd.DataFrame(index=list(genes))).write_h5ad(path)
    return path


@pytest.mark.parametrize("is_converted", [False, True])
def test_a_trained_model_checks_the_genes_that_it_scores(is_converted):
    train, fields = cells("train.h5ad", "ABC"), "data.fields={x:X,y:X}"
    if is_converted:
        trainkit.run("command=convert", fields, f"data.train={train}", f"output={(train := 'converted.h5')}")
    run = trainkit.run(fields, "task.target=y", "task.loss=torch.nn.MSELoss", model=nn.Linear(3, 3), train=train)
    words = f"from_run={run['folder']}", "command=predict", "output=out.h5"
    told = refusal(*words, "data.test=" + cells("new.h5ad", "ACB"), model=nn.Linear(3, 3))
    assert "X in new.h5ad differs in its genes" in told and "trained on" in told
    assert trainkit.run(*words, "data.test=" + cells("new.h5ad", "ABC"), model=nn.Linear(3, 3))["samples"] == 2


def test_a_trained_model_counts_time_from_the_origin_of_its_training_data():
    month("2020-01-01").to_netcdf("train.nc")
    month("2020-01-11").to_netcdf("new.nc", encoding={"time": {"units": "hours since 1900-01-01"}})
    words = "data.fields={x:{key:[time],dtype:float32},y:{key:[time]}}", "task.target=y", "task.loss=torch.nn.L1Loss"
    run = trainkit.run(*words, model=nn.PReLU(), train="train.nc")
    trainkit.run(f"from_run={run['folder']}", "command=predict", "output=out.csv", "data.test=new.nc", model=nn.PReLU())
    assert pd.read_csv("out.csv")["output"].tolist() == [10, 11]


def test_calendars_must_agree():
    for name, calendar in ("a.nc", "standard"), ("b.nc", "360_day"):
        xr.Dataset(coords={"time": xr.date_range("2000", periods=2, calendar=calendar)}).to_netcdf(name)
    with pytest.raises(TrainkitError, match=r"b\.nc.*360_day"):
        read("*.nc")


def test_a_default_fill_value_is_missing_only_in_netcdf():
    assert listed(write(x=np.uint16([1, 65535])))["x"] == [1, 65535]
    with netCDF4.Dataset("a.nc", "w") as file:
        file.createVariable("x", "u2", [file.createDimension("row", 2)])[0] = 1
    with pytest.raises(TrainkitError, match=r"a\.nc, row 1: x has a missing value"):
        read("a.nc")


def test_a_missing_id_is_the_same_in_all_files():
    for name, mark in ("a.h5", -1), ("b.h5", -99):
        with h5py.File(write(name, id=[5, mark]), "a") as file:
            file["id"].attrs["_FillValue"] = mark
    assert listed("*.h5", {"id": {"category": True}})["id"] == [0, 1, 0, 1]


FOREIGN = {
    "classic netCDF-3.*to_netcdf": ("a.nc", lambda path: month().to_netcdf(path, format="NETCDF3_CLASSIC")),
    "netCDF-3": ("a.cdf", lambda path: month().to_netcdf(path, format="NETCDF3_64BIT")),
    "MATLAB.*-v7.3": ("a.mat", lambda path: scipy.io.savemat(path, {"x": np.ones(3)})),
    "MATLAB": ("a.mat", lambda path: scipy.io.savemat(path, {"x": np.ones(3)}, format="4")),
    "store is a Zarr.*open_zarr": ("store", lambda path: month().to_zarr(path, consolidated=False)),
    "store is a Zarr": ("store", lambda path: month().to_zarr(path, zarr_format=2)),
    "Feather": ("a.feather", lambda path: pd.DataFrame({"x": [1]}).to_feather(path)),
    r"binary.*bytes\.hex": ("a.parquet", lambda path: parquet(path, x=[b"\xff"])),
    r"struct.*flatten": ("a.parquet", lambda path: parquet(path, x=[{"a": 1}])),
    "tensor.*h5py": (
        "a.parquet",
        lambda path: parquet(path, x=pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 2, 2)))),
    ),
}


@pytest.mark.parametrize("told", FOREIGN)
def test_a_format_that_is_not_read_is_named_with_its_conversion(told):
    path, save = FOREIGN[told]
    save(path)
    with pytest.raises(TrainkitError, match=told):
        read(path, on_error="skip")


def test_a_file_that_is_named_is_never_passed_over():
    with pytest.raises(TrainkitError, match=r"names table\.csv"):
        read([write(x=[1.0]), text("x\n2\n")])
    assert listed([text("x\n2\n"), text("x\n3\n", "more.txt")])["x"] == [2, 3]
