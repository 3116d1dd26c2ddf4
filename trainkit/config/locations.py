"""Addresses that a config may not hold. They are refused before anything is written."""

import contextlib
import re
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainkit import redaction
from trainkit.addresses import is_address
from trainkit.errors import TrainkitError

_PATHS = re.compile(r"(from_run|output|export\.since|hydra|checkpoint|data\.(train|val|test|fields|cache))(\.|$)|data$")
_INSTEAD = {
    "hydra.run.dir": "To keep a copy of the run there, set checkpoint.mirror.",
    "hydra.sweep.dir": "To keep a copy of each trial there, set checkpoint.mirror.",
    "data.cache": "Give a local folder.",
}


def refuse_credentials(settings: Any, key: str = "") -> None:
    """The run folder records the config as it was written, so a password in a path would be stored."""
    if isinstance(settings, dict | list):
        for name, each in settings.items() if isinstance(settings, dict) else enumerate(settings):
            refuse_credentials(each, f"{key}.{name}".lstrip("."))
    elif isinstance(settings, str) and _PATHS.match(key):
        literal = re.sub(r"\$\{[^}]*\}", "", settings)
        if redaction.without_credentials(literal) != literal:
            raise TrainkitError(
                f"{key} has credentials in its address, and the run folder would record them. Put them where the "
                "storage's client looks, such as AWS_ACCESS_KEY_ID, or take the address from ${oc.env:NAME}."
            )


def require_local_folders(config: DictConfig) -> None:
    for key, fix in _INSTEAD.items():
        with contextlib.suppress(OmegaConfBaseException):  # it is resolved again, with a better message
            if is_address(value := OmegaConf.select(config, key)):
                raise TrainkitError(f"{key}={value} is an address, but must be a folder on this machine. {fix}")
