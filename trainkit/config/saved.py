"""`from_run`: a run folder's own config, in place of the defaults."""

import copy
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from trainkit.addresses import Address, Missing, is_address
from trainkit.config.edits import Settings
from trainkit.config.yaml_files import load_yaml
from trainkit.errors import TrainkitError

_STARTS = "load", "weights", "extend"
_FORMER_DEFAULTS = {("data", "file_order"): "name"}  # a recorded config spells out the defaults of its day


def settings_of(given: str) -> Settings:
    """A run's settings, without its command, its output and the checkpoint that it started from."""
    path = Address(given, "from_run") if is_address(given) else Path(given).expanduser()
    record = (path.parent.parent if path.parent.name == "checkpoints" else path) / ".hydra" / "config.yaml"
    try:
        settings: Any = OmegaConf.to_container(load_yaml(record)[0])
    except (Missing, FileNotFoundError, NotADirectoryError):
        state = "does not exist" if isinstance(path, Path) and not path.exists() else "has no .hydra/config.yaml"
        raise TrainkitError(
            f"from_run={given} {state}. Give a run folder, or a checkpoint in one, as in <run>/checkpoints/best."
        ) from None
    settings["checkpoint"] = (settings.get("checkpoint") or {}) | dict.fromkeys(_STARTS)
    return settings | {"command": "train", "output": None, "from_run": None}


def with_todays_defaults(recorded: Settings) -> Settings:
    """The settings that a recorded run's own command would give today."""
    settings = copy.deepcopy(recorded)
    for (section, key), former in _FORMER_DEFAULTS.items():
        if settings.get(section, {}).get(key) == former:
            del settings[section][key]
    return settings


def start_from(settings: Settings, given: str) -> None:
    """Resume from that run's checkpoint, unless an override names another start."""
    starts = settings.get("checkpoint")
    if isinstance(starts, dict) and not any(starts.get(each) for each in _STARTS):
        starts["load"] = given
