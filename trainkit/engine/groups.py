"""`optimizers` and `param_groups`: which optimizer takes each parameter, and with which arguments."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from trainkit.config.kinds import Spec
from trainkit.config.paths import Tree, parent
from trainkit.config.schema import OptimizerConfig
from trainkit.config.targets import Targets
from trainkit.errors import TrainkitError

Groups = dict[str, dict[str, Any]]  # torch's parameter groups, by pattern; "default" comes first
Parameters = dict[str, nn.Parameter]


def assign_parameters(
    parameters: Parameters, tables: Collection[Any], tree: Tree, optimizers: Mapping[str, OptimizerConfig]
) -> dict[str, Parameters]:
    """The parameters of each named optimizer, and then, under "", all others."""
    owners: dict[Any, str] = {}
    for name, config in optimizers.items():
        key = f"optimizers.{name}.modules"
        for path in (each for match in tree.select_all(config.modules, key) for each in tree.subtree(match)):
            if not isinstance(parameter := tree.named[path], nn.Parameter):
                continue
            if parameter in tables:
                raise TrainkitError(
                    f"{key} takes in {path}, a table, which tables.optimizer trains by the task's loss. "
                    f"Narrow {key}, or take it out of tables.modules."
                )
            if owners.setdefault(parameter, name) != name:
                raise TrainkitError(f"{key} and optimizers.{owners[parameter]}.modules both take {path}. Narrow one.")
    assigned: dict[str, Parameters] = {name: {} for name in (*optimizers, "")}
    for path, parameter in parameters.items():
        assigned[owners.get(parameter, "")][path] = parameter
    return assigned


def make_groups(
    assigned: Mapping[str, Parameters], tree: Tree, specs: dict[str, Spec], targets: Targets
) -> dict[str, Groups]:
    """Each optimizer's parameter groups. A pattern names modules or parameters, and the deepest match decides."""
    deciding = tree.deciding(specs, "param_groups")
    members: dict[str, dict[str, list[nn.Parameter]]] = {owner: {"default": []} for owner in assigned}
    for owner, name, parameter in ((owner, *item) for owner, own in assigned.items() for item in own.items()):
        pattern, *rivals = deciding[name][1] if name in deciding else ["default"]
        if rival := next((each for each in rivals if specs[each] != specs[pattern]), None):
            raise TrainkitError(
                f"param_groups.{pattern} and param_groups.{rival} both match {parent(name)}, and disagree. Narrow one."
            )
        members[owner].setdefault(pattern, []).append(parameter)
    for pattern in (pattern for pattern in specs if not any(pattern in own for own in members.values())):
        members[""][pattern] = []
    options: dict[str, Any] = {"default": {}}
    options |= {name: targets.value(each, f"param_groups.{name}") for name, each in specs.items()}
    return {
        owner: {pattern: {**options[pattern], "params": own[pattern]} for pattern in options if pattern in own}
        for owner, own in members.items()
    }


def refuse_idle_groups(model: nn.Module, tables: Collection[Any], patterns: Collection[str]) -> None:
    """A group of frozen parameters is not idle, since a callback may unfreeze them."""
    parameters = dict(model.named_parameters())
    deciding = Tree(dict(model.named_modules(remove_duplicate=False)) | parameters).deciding(patterns, "param_groups")
    dense = (name for name, each in parameters.items() if name in deciding and each not in tables)
    for pattern in sorted(set(patterns).difference(*(deciding[name][1] for name in dense))):
        raise TrainkitError(
            f"param_groups.{pattern} has no effect: it names only tables, which follow tables.lr, parameters that a "
            "deeper pattern takes, or no parameters. Remove it."
        )
