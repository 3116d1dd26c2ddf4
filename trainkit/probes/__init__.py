"""Test runs of the model before training. Each runs in a child process, so it leaves no mark."""
