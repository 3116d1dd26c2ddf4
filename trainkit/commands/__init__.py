"""One module for each value of `command`. Its `run(session)` returns the summary."""
