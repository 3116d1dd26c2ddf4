"""Reading a checkpoint by its documented format, with the safetensors library alone."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file


def manifest(checkpoint):
    return json.loads(Path(checkpoint, "manifest.json").read_text())


def contents(checkpoint):
    """All weights and optimizer state."""
    checkpoint = Path(checkpoint).resolve()
    listed, state = manifest(checkpoint), load_file(checkpoint / "state.safetensors")
    found = load_file(checkpoint / listed["frozen"]) if "frozen" in listed else {}
    found |= load_file(checkpoint / "model.safetensors")
    found |= {name: each for name, each in state.items() if name.startswith("optimizer")}
    for name, table in listed["tables"].items():
        for key in (f"{name}/{part}" for part in ("weight", *table["state"])):
            found[key] = torch.cat([load_file(checkpoint / shard["file"])[key] for shard in table["whole"]])
            for changes in (load_file(checkpoint / shard["file"]) for shard in table["changed"]):
                found[key][changes[f"{name}/ids"]] = changes[key]
    return found
