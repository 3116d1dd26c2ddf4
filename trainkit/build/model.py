"""Making the model, doing surgery on it, and checking what came out."""

import logging
from typing import Any

from torch import nn

from trainkit.base import randomness
from trainkit.config.paths import select_all
from trainkit.config.schema import Config
from trainkit.config.targets import Targets, call
from trainkit.errors import TrainkitError, listing
from trainkit.plan.inventory import Inventory, take_inventory
from trainkit.tables import setup
from trainkit.tables.construct import Construction
from trainkit.tables.forward import Stock

log = logging.getLogger(__name__)


def build_model(
    config: Config, targets: Targets, given: nn.Module | None, neighbours: int
) -> tuple[Inventory, dict[str, Stock]]:
    """The model on the host, and its tables. `neighbours` processes are doing the same on this machine."""
    if given is None and config.model is None:
        raise TrainkitError(
            "There is no model. Choose a recipe, as in recipe=recsys (--help lists them), or set model._target_."
        )
    hollow = config.command == "plan"
    construction = Construction(config.tables.init_scale is not None and not hollow, 0 if hollow else neighbours)
    randomness.seed_all(config.seed)
    with construction.watching(config.tables.modules != [] and not hollow):
        model = _module(targets.create(config.model or {}, "model") if given is None else given, "model")
        for index, spec in enumerate(config.transforms):
            key = f"transforms.{index}"
            changed = call(targets.function(spec, key), key, model)
            model = model if changed is None else _module(changed, key)
    tables = setup.find(model, config.tables.modules)
    construction.finish([module.weight for module in tables.values()])

    named: dict[str, Any] = dict(
        [*model.named_modules(remove_duplicate=False), *model.named_parameters(remove_duplicate=False)]
    )
    for path in select_all(config.trainer.freeze, named, "trainer.freeze"):
        named[path].requires_grad_(False)
    return audited(model), tables


def audited(model: nn.Module) -> Inventory:
    inventory = take_inventory(model)
    if inventory.hidden:
        log.warning(
            f"Modules are hidden in plain lists or other containers: {listing(inventory.hidden)}. "
            "They will not be placed, trained or saved. "
            "Use nn.ModuleList or nn.ModuleDict, and keep a module on the host with placement.<path>=cpu."
        )
    return inventory


def _module(made: object, key: str) -> nn.Module:
    if not isinstance(made, nn.Module):
        raise TrainkitError(f"{key} gave a {type(made).__name__}. It must give a torch.nn.Module.")
    return made
