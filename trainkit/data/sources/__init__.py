"""Where batches come from: files, Datasets, DataLoaders and streams."""
