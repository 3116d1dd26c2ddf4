"""From the placement map to a device for each module that it decides."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch

from trainkit.base.devices import Machine
from trainkit.config.paths import label
from trainkit.errors import TrainkitError
from trainkit.plan.inventory import Inventory


@dataclass(frozen=True)
class Choice:
    device: torch.device | None  # None leaves it to auto
    reason: str
    named: bool = False  # a placement key matches this very module
    by: Literal["map", "auto", "lack of accelerators", "lack of room"] = "map"


def assign(inventory: Inventory, placement: Mapping[str, str], machine: Machine) -> dict[str, Choice]:
    names = {"default": "auto", **placement}
    devices = {
        key: None if name == "auto" else machine.resolve(name, f"placement.{key}") for key, name in names.items()
    }
    deciding = inventory.tree.deciding([key for key in names if key != "default"], "placement")

    choices = {}
    for path in inventory.modules:
        match, (key, *rivals) = deciding.get(path, (None, ["default"]))
        for rival in rivals:
            if devices[rival] != devices[key]:
                raise TrainkitError(
                    f"placement.{key}={names[key]} and placement.{rival}={names[rival]} both match {path}, "
                    f"and disagree. Narrow one of them, or settle it with placement.{path}."
                )
        choices[path] = Choice(devices[key], f"placement.{key}={names[key]}", named=match == path)

    for paths, why in inventory.bonds:
        decided = [path for path in paths if choices[path].device is not None]
        for path in paths if decided else ():
            first, choice = choices[decided[0]], choices[path]
            if choice.device is None:
                choices[path] = Choice(first.device, f"it and {label(decided[0])} {why}")
            elif choice.device != first.device:
                raise TrainkitError(
                    f"{label(decided[0])} and {path} {why}, but {first.reason} and {choice.reason} put them apart. "
                    f"Give them one device, for example with placement.{path}={first.device}."
                )
    for paths in inventory.ties.values():  # these may be put apart, but auto follows a module that was placed
        decided = [path for path in paths if choices[path].device is not None]
        for path in set(paths) - set(decided) if decided else ():
            choices[path] = Choice(choices[decided[0]].device, f"it is tied to {label(decided[0])}")
    return choices
