"""Formats that trainkit does not read: each is named, with the line that converts it."""

import os
from collections.abc import Iterable

from trainkit.data.storage import storage_of
from trainkit.errors import TrainkitError

_TO_NETCDF = "xarray.open_dataset({path!r}).to_netcdf('new.nc', format='NETCDF4')"
_OLD_MATLAB = "a MATLAB file from before version 7.3", "load({path!r}); save('new.mat', '-v7.3') in MATLAB"
_BY_SIGNATURE = {
    (b"CDF\x01", b"CDF\x02", b"CDF\x05"): ("a classic netCDF-3 file", _TO_NETCDF),
    (b"\x0e\x03\x13\x01",): ("an HDF4 file", "h4toh5 {path} new.h5"),
    (b"MATLAB 5.0 MAT-file",): _OLD_MATLAB,
    (b"ARROW1\0",): ("an Arrow or Feather file", "pandas.read_feather({path!r}).to_parquet('new.parquet')"),
    (b"\x93NUMPY",): ("a NumPy file", "h5py.File('new.h5', 'w')['x'] = numpy.load({path!r})"),
}
_BY_SUFFIX = {".mat": _OLD_MATLAB, ".xlsx": ("a workbook", "pandas.read_excel({path!r}).to_parquet('new.parquet')")}
_ZARR = "a Zarr store", "xarray.open_zarr({path!r}).to_netcdf('new.nc'), or anndata's read_zarr and write_h5ad"
_ZARR_MARKS = "zarr.json", ".zgroup", ".zarray"


def refuse_file(path: str, start: bytes) -> None:
    """Raise if a file that is not HDF5 is of another known format. `start` is its first bytes."""
    for signatures, known in _BY_SIGNATURE.items():
        if start.startswith(signatures):
            raise _refusal(path, *known)
    if start.startswith(b"PK\x03\x04") and ".zarr" in os.path.basename(path):
        raise _refusal(path, *_ZARR)
    is_damaged_hdf5 = not start or start.startswith((b"MATLAB 7.3", b"\x89HDF"))
    if (suffix := os.path.splitext(path)[1].lower()) in _BY_SUFFIX and not is_damaged_hdf5:
        raise _refusal(path, *_BY_SUFFIX[suffix])


def refuse_zarr(folders: Iterable[str]) -> None:
    for folder in folders:
        if any(storage_of(folder).state(os.path.join(folder, mark)) for mark in _ZARR_MARKS):
            raise _refusal(folder, *_ZARR)


def _refusal(path: str, what: str, line: str) -> TrainkitError:
    return TrainkitError(
        f"{path} is {what}, which trainkit does not read. Convert it with {line.format(path=path)}, "
        "or set data.reader to a function that reads it."
    )
