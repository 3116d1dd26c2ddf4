"""HDF5, with netCDF-4 and AnnData."""
