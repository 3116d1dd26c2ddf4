"""Sources of batches: HDF5, tables and torch Datasets, in an order that depends only on the seed."""
