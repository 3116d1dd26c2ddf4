"""Torch's private interfaces that placement and pipelining need, under plain names."""

from typing import Any

from torch import nn


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """The module's own parameters by name. Any tensor can be put in one's place here."""
    return module._parameters
