"""From the `offload` map to what each module keeps in host memory, and the size of each card's cache."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch

from trainkit.base.devices import CPU
from trainkit.base.transfers import CARDS
from trainkit.config.paths import label
from trainkit.errors import TrainkitError, size
from trainkit.internals.pytorch import storage_key
from trainkit.plan.assign import Choice
from trainkit.plan.inventory import Inventory
from trainkit.plan.plan import DeviceMemory, Offloaded

_AUTO_SHARE = 0.1  # of the rows


@dataclass(frozen=True)
class Offload:
    kind: Offloaded
    pattern: str

    def __str__(self) -> str:
        return f"offload.{self.pattern}={self.kind}"


def resolve(inventory: Inventory, patterns: Mapping[str, Offloaded]) -> dict[str, Offload]:
    """What is offloaded of each module under a pattern. Modules that share a parameter follow each other."""
    offloads = {}
    for path, (_, (pattern, *rivals)) in inventory.tree.deciding(patterns, "offload").items():
        offloads[path] = Offload(patterns[pattern], pattern)
        if rival := next((other for other in rivals if patterns[other] != patterns[pattern]), None):
            raise TrainkitError(
                f"{offloads[path]} and {Offload(patterns[rival], rival)} both match {label(path)}, and disagree. "
                f"Narrow one of them, or settle it with offload.{path}."
            )
    ties = _ties(inventory) if patterns else []
    while untied := [paths for paths in ties if 0 < len(offloads.keys() & paths) < len(paths)]:
        for paths in untied:
            offloads = dict.fromkeys(paths, next(offloads[path] for path in paths if path in offloads)) | offloads
    for first, *others in (paths for paths in ties if paths[0] in offloads):
        if other := next((path for path in others if offloads[path].kind != offloads[first].kind), None):
            raise TrainkitError(
                f"{label(first)} and {other} share a parameter, but {offloads[first]} and {offloads[other]} keep it "
                "in different places. Give both the same."
            )
    return offloads


def _ties(inventory: Inventory) -> list[list[str]]:
    holders: dict[int, dict[str, None]] = defaultdict(dict)
    for path, module in inventory.modules.items():
        for parameter in module.parameters(recurse=False):
            holders[storage_key(parameter)][path] = None
    return [list(paths) for paths in holders.values() if len(paths) > 1]


def check(
    inventory: Inventory,
    patterns: Mapping[str, Offloaded],
    offloads: Mapping[str, Offload],
    choices: Mapping[str, Choice],
) -> None:
    """Refuse a pattern that has no parameters on a card to act on."""
    holders = [path for path in offloads if next(inventory.modules[path].parameters(recurse=False), None) is not None]
    for path in inventory.replicas({path: choice.device or CPU for path, choice in choices.items()}):
        if path in offloads and offloads[path].kind == "weights":
            raise TrainkitError(
                f"{offloads[path]} keeps the weights of {label(path)} in host memory, but it is tied to a module on "
                f"another device ({choices[path].reason}), and would need a replica. Give the tied modules one "
                "device, or offload only their optimizer state."
            )
    for pattern, kind in patterns.items():
        offload, named = Offload(kind, pattern), inventory.tree.select(pattern, "offload")
        inside = {path for top in named for path in inventory.tree.subtree(top)}
        own = [path for path in holders if path in inside and offloads[path].kind == kind]
        away = [path for path in own if choices[path].device != CPU]
        if not own:
            raise TrainkitError(
                f"{offload} has no effect: it names no parameters, or other keys decide for all of them. Remove it."
            )
        if not away:
            raise TrainkitError(
                f"{offload}, but {label(own[0])} is on the CPU ({choices[own[0]].reason}), and only a module that "
                f"computes on a card can be offloaded. Set placement.{own[0] or 'default'}=gpu:0 (with "
                f"simulate.devices=1 if there is no card), or remove the key with offload.{pattern}=null."
            )
        for path in away:
            _check_module(inventory, path, offload, choices[path].device or CPU)


def _check_module(inventory: Inventory, path: str, offload: Offload, device: torch.device) -> None:
    if device.type not in CARDS:
        raise TrainkitError(
            f"{offload}, but {label(path)} is on {device}, and only CUDA cards can use host memory in place. Remove "
            f"the key, or let the module compute on the host with placement.{path or 'default'}=cpu."
        )
    if any(weight.layout != torch.strided for weight in inventory.modules[path].parameters(recurse=False)):
        raise TrainkitError(f"{offload}, but {label(path)} has a sparse parameter. Name only the modules beside it.")


def slice_bytes(offloaded: float) -> int:
    """How much of its offloaded parameters an optimizer updates at once."""
    return int(min(max(offloaded / 64, 8 << 10), 32 << 20))


def early_bytes(offloaded: float) -> int:
    """The largest weight that is fetched while another is in use. A card may have no room for two larger ones."""
    return int(max(offloaded / 16, 32 << 10))


def cache_sizes(
    asked: Literal["auto"] | int, whole: Mapping[torch.device, int], memory: Mapping[torch.device, DeviceMemory]
) -> dict[torch.device, int]:
    """`whole` is what each card would need to cache all of its offloaded rows, and `memory` has no cache yet."""
    if asked not in ("auto", 0) and not whole:
        raise TrainkitError(
            "tables.cache is set, but no float32 or 16-bit table is offloaded, so there is nothing to cache. Name the "
            "table in tables.modules and set offload.<table>=weights, or leave tables.cache out."
        )
    sizes = {}
    for card, length in whole.items():
        capacity = memory[card].capacity
        free = None if capacity is None else max(0, capacity - memory[card].peak)
        if asked == "auto":
            sizes[card] = int(_AUTO_SHARE * length if free is None else min(_AUTO_SHARE * length, free / 2))
        elif free is not None and asked > free:
            raise TrainkitError(
                f"tables.cache is {size(asked)}, which does not fit on {card}: beside the model and its activations, "
                f"{size(free)} of its {size(capacity or 0)} is free. Lower tables.cache, or set it to auto."
            )
        else:
            sizes[card] = min(asked, length)
    return sizes
