"""What a run shows and records: the log, the plan, metrics and TensorBoard."""
