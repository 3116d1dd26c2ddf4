"""Telling the user's code from torch's and ours, in a stack of calls."""

import os
import sysconfig

import torch

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_PYTHON = sysconfig.get_path("stdlib") + os.sep


def is_ours(filename: str) -> bool:
    return filename.startswith(_OURS) and not is_users(filename)


def is_users(filename: str) -> bool:
    """Recipes and libraries of models count as the user's."""
    if filename.startswith((_OURS, _TORCH)):
        return filename.startswith(f"{_OURS}recipes{os.sep}")
    return not filename.startswith(_PYTHON) or "site-packages" in filename
