"""Data parallelism: what may be split, DataParallel, DDP, and the processes that run it."""
