"""YAML files, however an editor saved them."""

import logging
import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainkit.charset import GUESSED, encoding_of
from trainkit.errors import TrainkitError, one_line

log = logging.getLogger(__name__)


def read_yaml(path: Path) -> str:
    raw = path.read_bytes()
    if not (encoding := encoding_of(raw)):
        raise TrainkitError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    text = raw.decode(encoding).removeprefix("\ufeff")
    if encoding == GUESSED and not re.sub(r"(?m)(^|\s)#.*", "", text).isascii():
        log.warning(f"{path} is not UTF-8, and is read as Windows-1252. If that is wrong, save it as UTF-8.")
    return text


def load_yaml(path: Path) -> tuple[Any, str]:
    """Returns a file's config and its text."""
    text = read_yaml(path)
    try:
        return OmegaConf.create(text), text
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        reason = re.sub(r'in "<[a-z ]+>", ', "at ", one_line(error))
        raise TrainkitError(
            f"{path} is not valid YAML: {reason}. "
            "Indent with spaces, and put single quotes around globs and paths with backslashes."
        ) from None
