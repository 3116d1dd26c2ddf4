"""The files that `predict`, `export` and `convert` write."""
