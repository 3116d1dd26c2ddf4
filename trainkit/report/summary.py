"""What a command returns, and writes to summary.json."""

from typing import Any, TypedDict


class BestRecord(TypedDict):
    metric: str
    mode: str
    value: float
    step: int
    checkpoint: str | None


class Summary(TypedDict, total=False):
    """The contents of summary.json. Each command gives the entries that apply to it."""

    folder: str
    steps: int
    samples: int
    metrics: dict[str, float]
    best: BestRecord | None
    samples_per_second: float
    simulated_seconds: float
    processes: int
    peak_bytes: dict[str, int]
    transfers: dict[str, int]
    skipped: list[dict[str, Any]]
    checkpoint: str | None  # that was scored
    output: str
    fits: bool
    differences: dict[str, float]
