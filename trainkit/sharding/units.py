"""Deciding which modules are gathered as one, and which of their parameters are divided. Nothing moves here."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from trainkit.base.wrappers import has_forward
from trainkit.config.paths import label, lineage, within
from trainkit.errors import TrainkitError, listing
from trainkit.internals.pytorch import storage_key
from trainkit.plan.inventory import Inventory


class Unit(NamedTuple):
    path: str
    parameters: list[nn.Parameter]  # without those of the units inside it


def choose_units(inventory: Inventory, wanted: Literal["auto"] | list[str], others: Collection[Tensor]) -> list[Unit]:
    """Inner units come before those that hold them. `others`, such as tables, are not divided this way."""
    named = _blocks(inventory, "") if wanted == "auto" else inventory.tree.select_all(wanted, "parallel.shard")
    called = [path for each in named for path in _called(inventory, each)]
    paths = {inventory.modules[path]: path for path in reversed(called)}
    members: dict[str, list[nn.Parameter]] = {path: [] for path in reversed(paths.values())}
    for parameter, holders in _divisible(inventory, others).items():
        if (owner := _owner(inventory, holders, paths)) is not None:
            members[owner].append(parameter)
        elif wanted != "auto" and any(within(holder, path) for holder in holders for path in members):
            raise TrainkitError(
                f"parallel.shard: {listing(holders)} share a weight, but are not gathered together. Name one "
                "module that holds them all ('' is the model), or none. parallel.shard=auto replicates such a weight."
            )
    units = [Unit(path, own) for path, parameters in members.items() if (own := _of_one_type(parameters))]
    if not units:
        found = (
            "finds no list of blocks with weights in this model" if wanted == "auto" else "names no weights to divide"
        )
        raise TrainkitError(
            f"parallel.shard {found}. Name modules with parameters, as in 'parallel.shard=[encoder.*]'."
        )
    return sorted(units, key=lambda unit: -len(list(lineage(unit.path))))


def _blocks(inventory: Inventory, path: str) -> list[str]:
    """The items of the outermost lists of modules. A Sequential counts as one if its items' kinds repeat."""
    module, children = inventory.modules[path], inventory.tree.children[path]
    weighty = [each for each in children if inventory.sizes[each][0]]
    kinds = Counter(type(inventory.modules[each]) for each in weighty)
    if isinstance(module, nn.ModuleList) or (isinstance(module, nn.Sequential) and len(kinds) < len(weighty)):
        return weighty
    return [block for child in weighty for block in _blocks(inventory, child)]


def _called(inventory: Inventory, path: str) -> list[str]:
    """Weights are gathered when their module is called, so a container without a forward stands for its items."""
    module = inventory.modules[path]
    if isinstance(module, torch.jit.ScriptModule):
        return []
    if has_forward(module):
        return [path]
    return [each for child in inventory.tree.children[path] for each in _called(inventory, child)]


def _divisible(inventory: Inventory, others: Collection[Tensor]) -> dict[nn.Parameter, list[str]]:
    """The parameters that `fully_shard` can take, each with the modules that hold it. The others are replicated."""
    stored = {id(each) for each in inventory.model.state_dict(keep_vars=True).values()} - set(map(id, others))
    sharers = Counter(storage_key(each) for own in inventory.tensors.values() for each in own)
    holders: dict[nn.Parameter, list[str]] = {}
    unfit = set()
    for path, module in inventory.modules.items():
        for parameter in module.parameters(recurse=False):
            holders.setdefault(parameter, []).append(path)
            if isinstance(module, nn.RNNBase | torch.jit.ScriptModule) or getattr(module, "sparse", False) is True:
                unfit.add(parameter)

    def is_plain(each: Tensor) -> bool:
        is_dense = type(each) is nn.Parameter and each.layout == torch.strided and each.is_floating_point()
        return is_dense and each.dim() > 0 and each.numel() > 0 and each.is_contiguous()

    return {
        each: paths
        for each, paths in holders.items()
        if id(each) in stored and each not in unfit and is_plain(each) and sharers[storage_key(each)] == 1
    }


def _owner(inventory: Inventory, holders: list[str], units: Mapping[nn.Module, str]) -> str | None:
    """The innermost unit above the holders, if it is the same for all."""
    lineages = ([inventory.modules[path] for path in lineage(holder)] for holder in holders)
    owners = {next((units[module] for module in each if module in units), None) for each in lineages}
    return owners.pop() if len(owners) == 1 else None


def _of_one_type(parameters: list[nn.Parameter]) -> list[nn.Parameter]:
    """A unit's gradients travel as one tensor, so trained parameters of another dtype than most stay replicated."""
    counts: Counter[torch.dtype] = Counter()
    for each in parameters:
        counts[each.dtype] += each.numel() * each.requires_grad
    main = max(counts, key=counts.__getitem__, default=None)
    return [each for each in parameters if each.dtype == main or not each.requires_grad]


def holders_of(inventory: Inventory, units: Sequence[Unit]) -> list[str]:
    """The modules that have a divided parameter of their own."""
    divided = {each for unit in units for each in unit.parameters}
    return [
        path for path, module in inventory.modules.items() if divided.intersection(module.parameters(recurse=False))
    ]


def device_of(inventory: Inventory, units: Sequence[Unit], layout: Mapping[str, torch.device]) -> torch.device:
    homes = {layout[path]: path for unit in units for path in inventory.holders_within(unit.path)}
    if len(homes) > 1:
        found = listing(f"{label(path)} is on {device}" for device, path in homes.items())
        raise TrainkitError(
            f"parallel.shard needs its modules on one device in each process, but {found}. Place them together, or "
            "name only those of one device. More processes leave each less to hold."
        )
    return next(iter(homes))
