"""One module for each value of `command`. Its `run(context)` returns the summary."""
