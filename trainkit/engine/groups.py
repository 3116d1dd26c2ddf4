"""`param_groups`: which optimizer arguments apply to which parameters."""

import logging
from collections.abc import Mapping
from typing import Any

from torch import nn

from trainkit.config.paths import Tree, parent
from trainkit.config.schema import Spec
from trainkit.config.targets import Targets
from trainkit.errors import TrainkitError

log = logging.getLogger(__name__)
Groups = dict[str, dict[str, Any]]  # torch's parameter groups, by pattern; "default" comes first


def make_groups(parameters: Mapping[str, nn.Parameter], tree: Tree, specs: dict[str, Spec], targets: Targets) -> Groups:
    """A pattern names modules, or parameters. The deepest match decides, as in a placement."""
    deciding = tree.deciding(specs, "param_groups")
    groups: Groups = {"default": {"params": []}}
    for pattern, options in specs.items():
        groups[pattern] = {**targets.value(options, f"param_groups.{pattern}"), "params": []}
    for name, parameter in parameters.items():
        pattern, *rivals = deciding[name][1] if name in deciding else ["default"]
        if rival := next((each for each in rivals if specs[each] != specs[pattern]), None):
            raise TrainkitError(
                f"param_groups.{pattern} and param_groups.{rival} both match {parent(name)}, and disagree. Narrow one."
            )
        groups[pattern]["params"].append(parameter)
    for pattern in (pattern for pattern in specs if not groups[pattern]["params"]):
        log.warning(
            f"param_groups.{pattern} has no effect: its parameters are frozen, tables (see tables.lr) or in deeper "
            "groups."
        )
    return groups
