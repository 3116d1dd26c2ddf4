"""`setup`, and the loaders of a LightningDataModule or of the module itself."""

import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainkit.base import randomness
from trainkit.base.world import World
from trainkit.config.schema import Config
from trainkit.config.targets import Targets
from trainkit.data.splits import Splits
from trainkit.errors import TrainkitError
from trainkit.lightning import hooks
from trainkit.lightning.callbacks import Listeners
from trainkit.lightning.trainer import LoaderTrainerProxy, TrainerProxy

log = logging.getLogger(__name__)


def set_up_datamodule(config: Config, world: World, folder: Path, splits: Splits, cleanup: contextlib.ExitStack) -> Any:
    """The DataModule, if there is one. It is seeded, so a random split is the same in all processes and commands."""
    if not (datamodule := _make_datamodule(config, splits)):
        return None
    cleanup.callback(setattr, datamodule, "trainer", datamodule.trainer)
    datamodule.trainer = LoaderTrainerProxy(TrainerProxy(None, config, world, folder, splits, datamodule))
    _prepare(datamodule, world)
    with randomness.seeded(splits.draw.seed, 1):
        for stage in _stages(datamodule, config):
            hooks.call(datamodule.setup, stage)
            cleanup.callback(hooks.call, datamodule.teardown, stage)
        _take_loaders(datamodule, config, splits)
    return datamodule


def _make_datamodule(config: Config, splits: Splits) -> Any:
    if hooks.is_datamodule(splits.given.get("train")):
        return splits.given.pop("train")
    if not config.data.module or config.command in ("export", "convert"):
        return None
    with randomness.seeded(splits.draw.seed):
        made = Targets().create(config.data.module, "data.module")
    if not hooks.is_datamodule(made):
        raise TrainkitError(
            f"data.module gave a {type(made).__name__}, not a LightningDataModule. A Dataset or a DataLoader goes to "
            "data.train."
        )
    return made


def set_up_module(
    trainer: TrainerProxy,
    listeners: Listeners,
    config: Config,
    world: World,
    splits: Splits,
    cleanup: contextlib.ExitStack,
) -> None:
    model, first_stage = trainer.model, trainer.stage
    _prepare(model, world)
    trainer.is_probed = config.command in ("plan", "check")  # or else these hooks may use the loggers and the ranks
    for stage in _stages(model, config):
        if config.command == "evaluate":
            trainer.stage = "test" if stage == "test" else "val"
        cleanup.callback(hooks.call, model.teardown, stage)
        cleanup.callback(listeners.call_callbacks, "teardown", trainer.state.fn)
        listeners.call_callbacks("setup", trainer.state.fn)
        hooks.call(model.setup, stage)
    trainer.is_probed, trainer.stage = True, first_stage
    model.configure_model()
    if "configure_sharded_model" in hooks.overridden(model):
        model.configure_sharded_model()
    if not trainer.datamodule:
        model.trainer = LoaderTrainerProxy(trainer)
        with randomness.seeded(splits.draw.seed, 1):
            _take_loaders(model, config, splits)
        model.trainer = trainer
    for name in _loader_hooks(model, config) if config.command != "predict" else ():
        if splits.has(name) and hooks.STEPS[name] not in hooks.overridden(model):
            _drop_split(name, model, splits)
    if config.command == "train":
        splits.rows("train").asks_past_the_end = False  # Lightning stops at the loader's length


def _drop_split(name: str, model: Any, splits: Splits) -> None:
    lack = f"{type(model).__name__} has no {hooks.STEPS[name]}"
    if name == "train" or name not in splits.offered:
        raise TrainkitError(f"There is data.{name}, but {lack}. Write that method, or remove data.{name}.")
    log.warning(f"{lack}, so {name}_dataloader is not used.")
    del splits.given[name]


def _prepare(holder: Any, world: World) -> None:
    is_first = (world.local_rank if holder.prepare_data_per_node else world.rank) == 0
    with randomness.preserved():
        world.together(lambda: is_first and holder.prepare_data() and None)


def _loader_hooks(holder: Any, config: Config) -> dict[str, str]:
    """The name of the loader method for each split that the command reads."""
    if config.command == "predict":
        return {"test": "predict_dataloader" if "predict_dataloader" in hooks.overridden(holder) else "test_dataloader"}
    names = {"evaluate": ("val", "test"), "export": ()}.get(config.command, ("train", "val"))
    return {name: f"{name}_dataloader" for name in names}


def _stages(holder: Any, config: Config) -> list[str]:
    """The stages that the command calls `setup` for. Validation counts as "fit", where most modules make its data."""
    own, stages = hooks.overridden(holder), ["fit"]
    if config.command == "predict":
        stages = ["test" if "test_dataloader" in own and "predict_dataloader" not in own else "predict"]
    elif config.command == "evaluate" and own & {"test_dataloader", "test_step"}:
        stages = ["fit"] * bool(own & {"val_dataloader", "validation_step"}) + ["test"]
    return stages


def _take_loaders(holder: Any, config: Config, splits: Splits) -> None:
    for name, hook in _loader_hooks(holder, config).items():
        where = f"{type(holder).__name__}.{hook}"
        if hook not in hooks.overridden(holder):
            continue
        if splits.has(name):
            log.info(f"data.{name} is set, so {where} is not used.")
            continue
        loader = getattr(holder, hook)()
        loaders = list(loader) if isinstance(loader, list | tuple) else [loader] * (loader is not None)
        if len(loaders) > 1 or isinstance(loader, Mapping) or type(loader).__name__ == "CombinedLoader":
            raise TrainkitError(
                f"{where} gives several loaders, and trainkit takes one. Join their datasets, with ConcatDataset or "
                "StackDataset, or score each with a command=evaluate of its own."
            )
        if loaders:
            splits.given[name] = loaders[0]
            splits.offered.add(name)
