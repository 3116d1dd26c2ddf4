"""The second stage: making the model, applying its transforms, and checking what came out."""

import contextlib
import functools
import logging

from torch import nn

from trainkit.assemble.context import Context
from trainkit.assemble.sharding import make_builder
from trainkit.assemble.vocabularies import match_tensors
from trainkit.base import randomness
from trainkit.checkpoint.reader import Checkpoint
from trainkit.config.changes import changes
from trainkit.config.paths import Tree
from trainkit.config.schema import Config
from trainkit.config.targets import Targets, call
from trainkit.errors import TrainkitError, listing
from trainkit.lightning import setup as lightning
from trainkit.plan.inventory import Inventory, take_inventory
from trainkit.plan.shape_only import ShapeOnly
from trainkit.probes.built import BuiltModel
from trainkit.tables import setup
from trainkit.tables.construct import Construction
from trainkit.tasks.make import make_optimizer_tasks, make_task
from trainkit.tasks.method import Method

log = logging.getLogger(__name__)


def build_model(context: Context, given: nn.Module | None, whole: bool = False) -> BuiltModel:
    """Under `parallel.shard` only the first process has the large weights' values, in a file, unless `whole` is set."""
    config, targets = context.config, context.targets
    if given is None and config.model is None:
        raise TrainkitError(
            "There is no model. Choose a recipe, as in recipe=recsys (--help lists them), or set model._target_."
            + " A model that was given to trainkit.run as an object must be given again." * bool(context.checkpoint)
        )
    if given is None:
        _check_settings(context)
    is_real = config.command != "plan"
    construction = Construction(config.tables.init_scale is not None and is_real, context.hosts.neighbours * is_real)
    builder = make_builder(context) if is_real and not whole else None
    randomness.seed_all(config.seed)
    # A model that its caller owns keeps real values, even if it is only planned for.
    with contextlib.nullcontext() if is_real or given is not None else ShapeOnly():
        with (
            builder.building() if builder else contextlib.nullcontext(),
            construction.watching(config.tables.modules != [] and is_real),
        ):
            model = transformed(config, given, targets)
            own_task = lightning.make_task(
                model,
                config,
                targets,
                context.world,
                context.folder,
                context.splits,
                context.datamodule,
                context.cleanup,
            )
            if builder:
                builder.finish(model)
        tables = setup.find(model, config.tables.modules)
        construction.finish([module.weight for module in tables.values()])
    match_tensors(context, model, functools.partial(transformed, config, None) if given is None else None)
    if config.command != "export":  # which writes the model as it is built
        undo_narrowing = setup.narrow(tables, config.tables, is_real)
        if given is not None:
            context.cleanup.callback(undo_narrowing)

    named: dict[str, nn.Module | nn.Parameter] = dict(model.named_modules(remove_duplicate=False))
    named |= dict(model.named_parameters(remove_duplicate=False))
    for path in Tree(named).select_all(config.trainer.freeze, "trainer.freeze"):
        part = named[path]
        for parameter in part.parameters() if isinstance(part, nn.Module) else [part]:
            context.cleanup.callback(parameter.requires_grad_, parameter.requires_grad)
        part.requires_grad_(False)
    method = config.predict.method if config.command == "predict" else None
    task = Method(method, config.task, model) if method else own_task or make_task(config.task, targets, model)
    optimizer_tasks = (
        make_optimizer_tasks(config, targets, model) if config.command in ("train", "plan", "check") else {}
    )
    in_eval = [module for module in model.modules() if not module.training]
    return BuiltModel(config, audited(model), tables, task, optimizer_tasks, in_eval)


def transformed(config: Config, given: nn.Module | None, targets: Targets) -> nn.Module:
    model = _module(targets.create(config.model or {}, "model") if given is None else given, "model")
    for index, spec in enumerate(config.transforms):
        key = f"transforms.{index}"
        changed = call(targets.function(spec, key), key, model)
        model = model if changed is None else _module(changed, key)
    return model


def _check_settings(context: Context) -> None:
    """Without `from_run`, a setting that differs from the checkpoint's may just have been left out."""
    config = context.config
    if not (edits := changed_settings(context, "model") + changed_settings(context, "transforms")):
        return
    cause = f"The checkpoint's weights were trained with other settings: {listing(edits, 4)}."
    is_used_as_it_is = config.command in ("evaluate", "predict", "export")
    if is_used_as_it_is and not config.from_run and context.splits.encoding.rules.refuses:
        raise TrainkitError(f"{cause} Use from_run=<run folder>, and override what is meant to differ.")
    log.warning(f"{cause} The new ones apply. To keep the run's own, use from_run=<run folder> without overrides.")


def changed_settings(context: Context, key: str) -> list[str]:
    """How a section differs from the checkpoint's config. Many settings change a model but none of its shapes."""
    saved = context.weights.config() if isinstance(context.weights, Checkpoint) else {}
    if not saved.get("model"):  # it was given as an object
        return []
    return changes(saved, {key: getattr(context.config, key)})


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
