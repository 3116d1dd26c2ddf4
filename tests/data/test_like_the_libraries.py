"""Random files, written by xarray, anndata and pyarrow, give the model what those libraries read back."""

import datetime
import decimal
import uuid
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import scipy.sparse
import xarray as xr
from reading import listed, read, splits, write

FILL = -7


def random_variable(draw, shape):
    """Values, and a way to store them that differs from file to file."""
    values = draw.normal(280, 10, shape)
    values[draw.random(shape) < 0.1] = np.nan
    number = draw.choice([np.float32, np.float64])
    packing = {"scale_factor": number(draw.uniform(0.01, 0.02)), "add_offset": number(draw.uniform(250, 290))}
    encodings = [
        {"dtype": "f8"},
        {"dtype": "f4", "_FillValue": 1e20},
        {"dtype": "f4", "_FillValue": None, "missing_value": np.float32(-9999)},
        {"dtype": "i2", "_FillValue": -32767, **packing},
        {"dtype": "i4", "_FillValue": -1000000, "zlib": True, **packing},
    ]
    return values, encodings[draw.integers(len(encodings))]


@pytest.mark.parametrize("seed", range(12))
def test_netcdf_is_what_xarray_reads(seed):
    draw, start, paths = np.random.default_rng(seed), pd.Timestamp("1999-12-25"), []
    for number in (2, 9, 10):
        rows = draw.integers(1, 6)
        time = pd.date_range(start, periods=rows, freq=str(draw.choice(["D", "6h", "90min"])))
        start, (heat, encoding) = time[-1] + pd.Timedelta("1D"), random_variable(draw, (rows, 2, 3))
        variables = {
            "heat": (("time", "lat", "lon"), heat, {"units": "K"}),
            "count": ("time", draw.integers(2**60, 2**61, rows)),
            "lead": ("time", pd.to_timedelta(draw.integers(1, 9, rows), "Dhs"[draw.integers(3)])),
            "site": ("time", draw.choice(["Oslo", "Zürich", "Ny"], rows)),
            "is_wet": ("time", draw.random(rows) < 0.5),
        }
        encodings = {
            "heat": encoding,
            "count": {"_FillValue": -1},
            "site": {"dtype": "S1"} if draw.random() < 0.5 else {},
        }
        paths.append(f"part_{number}.nc")
        xr.Dataset(variables, {"time": time, "lat": [1.5, 0.5], "lon": [0, 1, 2]}).to_netcdf(
            paths[-1], encoding=encodings
        )
    parts = [xr.load_dataset(path, decode_timedelta=True) for path in paths]
    expected, exact = xr.concat(parts, "time"), {"dtype": "float64"}
    fields = {
        "heat": {"fill": FILL},
        "count": "count",
        "site": "site",
        "is_wet": "is_wet",
        "time": exact,
        "lead": exact,
    }
    found = read("part_*.nc", fields)

    assert np.array_equal(found["heat"], expected.heat.fillna(FILL).astype("f4"))
    counts = [xr.load_dataset(path, mask_and_scale=False, decode_timedelta=False)["count"] for path in paths]
    assert found["count"].tolist() == np.concatenate(counts).tolist()  # xarray would round them for their fill value
    assert found["site"] == expected.site.values.tolist()
    assert found["is_wet"].tolist() == expected.is_wet.values.tolist()
    first = xr.load_dataset(paths[0], decode_times=False, decode_timedelta=False)
    for name, origin in (("time", expected.time.values[0]), ("lead", np.timedelta64(0, "s"))):
        unit = pd.Timedelta(1, first[name].units.split()[0])
        np.testing.assert_allclose(found[name], (expected[name].values - origin) / unit, rtol=1e-14)


@pytest.mark.parametrize("seed", range(6))
def test_h5ad_is_what_anndata_reads(seed):
    draw, paths = np.random.default_rng(seed), ["a.h5ad", "b.h5ad"]
    for path in paths:
        rows = draw.integers(3, 9)
        counts, gaps = scipy.sparse.random(rows, 5, 0.4, "csr", "f4", draw), draw.random((3, rows)) < 0.3
        columns = {
            "dose": pd.Categorical(draw.choice([50, 10, 2**40], rows), draw.permutation([50, 10, 2**40])),
            "level": pd.Categorical(np.where(gaps[0], np.nan, draw.choice([0.5, 2.5], rows)), [2.5, 0.5]),
            "kind": pd.Categorical(draw.choice(["T", "B", "NK"], rows), draw.permutation(["T", "B", "NK"])),
            "age": pd.arrays.IntegerArray(draw.integers(2**59, 2**60, rows), gaps[1]),
            "is_ill": pd.arrays.BooleanArray(draw.random(rows) < 0.5, gaps[2]),
        }
        cells = pd.DataFrame(columns, [f"{path}{row}" for row in range(rows)])
        anndata.AnnData(counts if draw.random() < 0.5 else counts.toarray(), cells).write_h5ad(path)
    expected = anndata.concat([anndata.read_h5ad(path) for path in paths])
    fields = {name: {"key": f"obs/{name}", "fill": FILL} for name in ("dose", "level", "age", "is_ill")}
    found = listed(paths, fields | {"x": "X", "kind": "obs/kind"})

    assert found.pop("x") == expected.to_df().to_numpy().tolist()
    assert found == {name: [FILL if pd.isna(each) else each for each in expected.obs[name]] for name in found}


@pytest.mark.parametrize("seed", range(8))
def test_parquet_is_what_pyarrow_reads(seed):
    draw, paths = np.random.default_rng(seed), ["a.parquet", "b.parquet"]
    for path in paths:
        rows, unit = draw.integers(3, 9), draw.choice(["ms", "us", "ns"])
        millis, gaps = draw.integers(0, 4, rows) * 500, draw.random(rows) < 0.3
        instants = pa.array(1_700_000_000_000 + millis, pa.timestamp("ms", "UTC"))
        columns = {
            "count": pa.array(draw.integers(2**60, 2**61, rows), draw.choice(["int64", "uint64"]), gaps),
            "dose": pa.array(draw.choice([50, 10], rows)).dictionary_encode(),
            "price": pa.array(
                [decimal.Decimal(int(each)) / 4 for each in millis + 1], pa.decimal128(9, draw.integers(2, 5))
            ),
            "wait": pa.array(millis, pa.duration("ms")).cast(pa.duration(unit)),
            "when": instants.cast(pa.timestamp(unit, draw.choice(["UTC", "Asia/Tokyo"]))),
            "vector": pa.FixedShapeTensorArray.from_numpy_ndarray(draw.random((rows, 3), "f4")),
            "key": pa.array([uuid.UUID(int=int(each) << 100).bytes for each in millis], pa.uuid()),
        }
        pyarrow.parquet.write_table(pa.table(columns), path, row_group_size=4)
    rows = [row for path in paths for row in pyarrow.parquet.read_table(path).to_pylist()]
    fields = {name: name for name in columns} | {
        "count": {"fill": FILL, "dtype": "int64"},
        "when": {"dtype": "float64"},
    }
    found = listed(paths, fields)

    assert found["count"] == [row["count"] or FILL for row in rows]
    for name, meant in (("dose", int), ("price", float), ("key", str), ("vector", list)):
        assert found[name] == [meant(row[name]) for row in rows]
    assert found["wait"] == [row["wait"] / datetime.timedelta(seconds=1) for row in rows]
    assert found["when"] == [row["when"].timestamp() for row in rows]
    encoding = splits(paths, {name: {"category": True} for name in ("price", "wait", "when", "key")}).fitted()
    assert encoding.vocab("") == {name: len({row[name] for row in rows}) + 1 for name in encoding.coders}


def test_windows_over_packed_months_are_those_of_open_mfdataset():
    draw, time = np.random.default_rng(0), pd.date_range("2020-01-01", "2020-12-31", freq="5D")
    year = xr.Dataset({"t2m": (("time", "lat"), draw.normal(280, 5, (len(time), 3)))}, {"time": time, "lat": [3, 2, 1]})
    Path("months").mkdir()
    for month, days in year.groupby("time.month"):
        packing = {"dtype": "i2", "scale_factor": 0.002 * month, "add_offset": 275.0 + month, "_FillValue": -32767}
        days.to_netcdf(f"months/{month}.nc", encoding={"t2m": packing})
    with xr.open_mfdataset("months/*.nc") as joined:
        expected = np.lib.stride_tricks.sliding_window_view(joined.t2m.values, 9, 0).transpose(0, 2, 1)
    found = read("months", {"x": "t2m"}, window={"length": 9, "across_files": True})
    assert np.array_equal(found["x"], expected.astype("f4"))


def test_marks_that_were_saved_in_another_type_than_their_variable():
    """Climate archives have these: a missing value in float64, and a valid range in the unpacked units."""
    packing = {"scale_factor": 0.01, "add_offset": 300.0, "valid_range": [150.0, 400.0]}
    with h5py.File(write(rain=np.float32([1, 1e20]), heat=np.int16([-1000, 500])), "a") as file:
        file["rain"].attrs["missing_value"] = 1e20
        file["heat"].attrs.update(packing)
    assert listed("data.h5", {"rain": {"fill": 0}, "heat": {"fill": 0}}) == {"rain": [1, 0], "heat": [290, 305]}


def test_times_of_a_calendar_without_leap_days():
    Path("years").mkdir()
    for year in (2003, 2004, 2005):
        time = xr.date_range(f"{year}-03-01", periods=2, calendar="noleap", use_cftime=True)
        xr.Dataset(coords={"time": time}).to_netcdf(f"years/{year}.nc")
    assert listed("years")["time"] == [0, 1, 365, 366, 730, 731]
