"""What a command reports about the data that it read."""

import logging

from trainkit.base.world import World
from trainkit.data.splits import Splits
from trainkit.report.summary import Summary

log = logging.getLogger(__name__)


def skipped(splits: Splits, world: World) -> Summary:
    """The samples that `data.on_error=skip` left out."""
    records = {key: each for own in world.gather(splits.skipped.records) for key, each in own.items()}
    if records:
        log.warning(f"{len(records)} bad samples or files were left out. summary.json lists them.")
    return {"skipped": [records[key] for key in sorted(records)]} if splits.skipped.allowed else {}
