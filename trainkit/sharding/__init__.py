"""`parallel.shard`: each process holds some rows of a module's weights, gradients and optimizer state."""
