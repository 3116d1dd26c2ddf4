"""netCDF's packed integers and AnnData's sparse matrices, beside those libraries."""

import anndata
import netCDF4
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from reading import read
from support import shared

from trainkit import TrainkitError


@settings(max_examples=80)
@given(
    kind=st.sampled_from(["i1", "u1", "i2", "i4", "f4"]),
    scale=st.sampled_from([None, np.float32(0.1), 0.003]),
    offset=st.sampled_from([None, np.float32(273.15), -5.5]),
    fill=st.sampled_from([None, 7]),
    others=st.sets(st.sampled_from(["_Unsigned", "missing_value", "valid_range", "valid_max"])),
)
def test_unpacking_is_netcdf4s(kind, scale, offset, fill, others):
    stored = np.array([[0, 7, 9], [-127, 100, -32767], [120, -1, 255]]).astype(kind)
    marks = {"_Unsigned": "true", "missing_value": 9, "valid_range": [1, 110], "valid_max": 110}
    with netCDF4.Dataset("packed.nc", "w") as file:
        variable = file.createVariable("t", kind, [file.createDimension(name, 3) for name in "ab"], fill_value=fill)
        variable[:] = stored
        variable.setncatts({name: each for name, each in {"scale_factor": scale, "add_offset": offset}.items() if each})
        variable.setncatts({n: marks[n] if n == "_Unsigned" else np.array(marks[n], kind) for n in others})
    with netCDF4.Dataset("packed.nc") as file:
        expected = np.ma.filled(file["t"][:].astype(np.float32), -999)
    assert np.array_equal(read("packed.nc", {"t": {"unpack": True, "fill": -999}})["t"], expected)


def test_a_missing_value_needs_a_fill_and_patches_unpack_too():
    with netCDF4.Dataset("packed.nc", "w") as file:
        variable = file.createVariable("t", "i2", [file.createDimension(name, 2) for name in "ab"], fill_value=-1)
        variable.scale_factor = 0.5
        variable[:] = np.ma.masked_equal([[1.5, 2], [0, 4]], 0)
    with pytest.raises(TrainkitError, match=r"packed\.nc, row 1.*data\.fields\.t\.fill"):
        read("packed.nc", {"t": {"unpack": True}})
    found = read("packed.nc", {"t": {"unpack": True, "fill": 9}}, layout="files", patch={"size": [2, 2]})
    assert found["t"].tolist() == [[[1.5, 2], [9, 4]]]


@pytest.mark.parametrize("buffer", [20_000, 10**8])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_sparse_matrix_is_anndatas(buffer, compression):
    cells = anndata.AnnData(scipy.sparse.random(300, 50, 0.03, "csr", np.float32, 0))
    cells.obs["row"], cells.obs["kind"] = np.arange(300), np.array(["T", "B", "NK"])[np.arange(300) % 3]
    cells.write_h5ad("cells.h5ad", compression=compression)
    fields = {"x": "X", "row": "obs/row", "kind": {"key": "obs/kind", "category": True}}
    found = read("cells.h5ad", fields, shuffle=True, shuffle_buffer=buffer, batch_size=32)
    rows, expected = found["row"].numpy(), anndata.read_h5ad("cells.h5ad")
    assert sorted(rows) == list(range(300)) and np.array_equal(found["x"], expected.X[rows].toarray())
    assert np.array_equal(found["kind"], expected.obs["kind"].cat.codes.to_numpy()[rows])


def test_other_sparse_matrices():
    anndata.AnnData(scipy.sparse.random(5, 4, 0.5, "csc")).write_h5ad("cells.h5ad")
    with pytest.raises(TrainkitError, match=r"csc_matrix.*tocsr"):
        read("cells.h5ad", {"x": "X"})
    path = shared("hdf5/adata.h5ad")
    assert np.array_equal(read(path, {"x": "X"})["x"], anndata.read_h5ad(path).X.toarray().astype(np.float32))
