"""All that is known of older formats. The reader passes what it finds through here, and the rest sees only today's."""

import json
import math
from typing import Any

import xxhash

from trainkit.checkpoint.manifest import Manifest
from trainkit.config.schema import TrainerConfig


def manifest(stored: Manifest) -> Manifest:
    """Formats 1 and 2 added each rank's first row in the last table to the ids of its changed rows in every table."""
    if stored["format"] < 3 and stored["tables"]:
        last_rows = list(stored["tables"].values())[-1]["shape"][0]
        for table in stored["tables"].values():
            each, extra = divmod(last_rows, len(table["changed"]) or 1)
            for rank, changes in enumerate(table["changed"]):
                changes["shift"] = changes["rows"][0] - (rank * each + min(rank, extra))
    return stored


def state(stored: dict[str, Any], step: int) -> dict[str, Any]:
    """Add the entries of state.json that older releases did not write, with what their absence meant."""
    unsampled = dict.fromkeys(("data.balance", "data.window", "data.patch"))
    stored["resumes_only_with"] = {**unsampled, "optimizers": [], **stored["resumes_only_with"]}
    if "schedule_steps" not in stored["optimizer"]:
        _describe_schedule(stored, step)
    if "lineage" not in stored:  # a run is known by its settings
        stored["lineage"] = [xxhash.xxh3_64_hexdigest(json.dumps(stored["config"]).encode())]
    return {"data": {"order": 1}, "fields": {}, "holds_frozen": False} | stored


def _describe_schedule(stored: dict[str, Any], step: int) -> None:
    optimizer, config, conditions = stored["optimizer"], stored["config"], stored["resumes_only_with"]
    samples = conditions["the number of samples in data.train"]
    steps_in_epoch = samples and math.ceil(samples / conditions["data.batch_size"])
    length = TrainerConfig(config["trainer"]["epochs"], config["trainer"]["max_steps"]).total_steps(steps_in_epoch)
    optimizer["configured"] |= {"spec": config["scheduler"], "total_steps": length}
    optimizer["schedule_steps"] = optimizer["scheduler"].get("last_epoch", step)
