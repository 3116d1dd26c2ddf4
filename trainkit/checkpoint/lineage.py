"""Which runs a checkpoint descends from. Each start of training draws a name, and adds it to those it began with."""

import uuid

from trainkit.checkpoint.reader import Checkpoint
from trainkit.checkpoint.weights import Weights


def after(start: Weights | None) -> list[str]:
    """The lineage of training that begins now, from these weights."""
    return [*(start.state["lineage"] if isinstance(start, Checkpoint) else []), uuid.uuid4().hex[:16]]


def descends_from(checkpoint: Checkpoint, earlier: Checkpoint) -> bool:
    *ancestors, own = checkpoint.state["lineage"]
    other = earlier.state["lineage"][-1]
    return other in ancestors or (other == own and earlier.step <= checkpoint.step)
