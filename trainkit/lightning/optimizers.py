"""`configure_optimizers`, in each of its forms."""

import contextlib
import copy
import functools
import logging
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainkit.engine.dense import DenseOptimizer
from trainkit.engine.schedules import Schedule
from trainkit.errors import TrainkitError
from trainkit.lightning.trainer import SchedulerConfig, TrainerProxy
from trainkit.offload.state import making_optimizer

log = logging.getLogger(__name__)


def configure(trainer: TrainerProxy) -> None:
    """Fill `trainer.optimizers` and `trainer.lr_scheduler_configs`."""
    made = trainer.model.configure_optimizers()
    entries = list(made) if isinstance(made, list | tuple) else [made]
    if len(entries) == 2 and isinstance(entries[0], list | tuple):
        optimizers, schedulers = list(entries[0]), entries[1] if isinstance(entries[1], list | tuple) else entries[1:]
    else:
        optimizers = [each.get("optimizer") if isinstance(each, Mapping) else each for each in entries]
        schedulers = [_with_monitor(each) for each in entries if isinstance(each, Mapping) and each.get("lr_scheduler")]
    if not optimizers or not all(hasattr(each, "param_groups") for each in optimizers):
        raise TrainkitError(
            f"configure_optimizers gave {type(made).__name__}, in no form that Lightning takes. Return an optimizer, "
            "a mapping with `optimizer` and `lr_scheduler`, a list of either, or two lists."
        )
    if len(optimizers) > 1 and trainer.model.automatic_optimization:
        raise TrainkitError(
            "configure_optimizers gave several optimizers, which Lightning allows only with manual optimization. "
            "Set self.automatic_optimization = False, or remove the method and use the key `optimizers`."
        )
    trainer.optimizers = optimizers
    trainer.lr_scheduler_configs = [
        _scheduler_config(each, trainer.model.automatic_optimization) for each in schedulers
    ]


def _with_monitor(entry: Mapping[str, Any]) -> dict[str, Any]:
    given = entry["lr_scheduler"]
    if unknown := sorted(entry.keys() - {"optimizer", "lr_scheduler", "monitor"}):
        log.warning(f"configure_optimizers: {unknown[0]} has no effect beside `optimizer`. Put it under lr_scheduler.")
    return {"monitor": entry.get("monitor")} | (dict(given) if isinstance(given, Mapping) else {"scheduler": given})


def _scheduler_config(given: Any, is_automatic: bool) -> SchedulerConfig:
    options = given if isinstance(given, Mapping) else {"scheduler": given}
    if unknown := sorted(options.keys() - SchedulerConfig.__annotations__.keys()):
        log.warning(f"configure_optimizers: a scheduler's config has no key {unknown[0]}, so that has no effect.")
    config = SchedulerConfig(options.get("scheduler"))
    vars(config).update({key: options[key] for key in options if key not in unknown})
    config.reduce_on_plateau |= isinstance(config.scheduler, ReduceLROnPlateau)
    lacks_monitor = is_automatic and config.reduce_on_plateau and not config.monitor
    if not hasattr(config.scheduler, "optimizer") or config.interval not in ("step", "epoch") or lacks_monitor:
        raise TrainkitError(
            "configure_optimizers: a scheduler's config needs a `scheduler`, an `interval` of step or epoch, and for "
            "a plateau a `monitor`. Correct it."
        )
    return config


def own_optimizers(trainer: TrainerProxy, tables: Collection[Tensor]) -> dict[str, DenseOptimizer]:
    """The module's optimizers, without `tables`. The first is named "", and the others by their numbers."""
    names: dict[Any, str] = {each: name for name, each in trainer.model.named_parameters()}
    trainer.lengths_read = {}
    with making_optimizer(names), _one_row_each(tables):
        configure(trainer)
    for table in tables:
        log.info(f"{names[table]} is a table, so tables.optimizer trains it, in place of the module's own optimizer.")
    dense = {}
    for index, optimizer in enumerate(trainer.optimizers):
        for group in optimizer.param_groups:
            if "param_names" in group:
                group["param_names"] = [
                    n for n, p in zip(group["param_names"], group["params"], strict=True) if p not in tables
                ]
            group["params"][:] = [each for each in group["params"] if each not in tables]
        for table in tables:
            optimizer.state.pop(table, None)
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        if not all(each in names for each in parameters):
            raise TrainkitError(
                "configure_optimizers trains a tensor that is no parameter of the module, so it could be neither "
                "placed nor saved. Make it an nn.Parameter of the module, in __init__ or setup."
            )
        name, groups = str(index or ""), ["default", *map(str, range(1, len(optimizer.param_groups)))]
        schedule = functools.partial(_ModuleSchedule, trainer=trainer)
        dense[name] = DenseOptimizer(
            {names[p]: p for p in parameters}, optimizer, groups, type(optimizer), schedule, name
        )
    return dense


@contextlib.contextmanager
def _one_row_each(tables: Collection[Tensor]) -> Iterator[None]:
    """Shrink the tables for the block, since some optimizers allocate state as soon as they are made."""
    with contextlib.ExitStack() as stack:
        for table in tables:
            stack.callback(setattr, table, "data", table.data)
            table.data = table.new_empty(1, *table.shape[1:])
        yield


class _ModuleSchedule(Schedule):
    """The module's schedulers of one optimizer. They are stepped at their own intervals, not by `advance`."""

    def __init__(self, optimizer: Any, trainer: TrainerProxy) -> None:
        inside = [optimizer, *vars(optimizer).values()]
        configs = trainer.lr_scheduler_configs
        self._all = [each.scheduler for each in configs if any(each.scheduler.optimizer is own for own in inside)]
        self.scheduler, self.on_plateau = next(iter(self._all), None), False
        is_counted = hasattr(self.scheduler, "last_epoch") and not isinstance(self.scheduler, ReduceLROnPlateau)
        self.can_be_replayed = len(self._all) == 1 and is_counted
        self.configured = {"scheduler": copy.deepcopy(self.state_dict()), "spec": dict(trainer.lengths_read)}

    @property
    def steps(self) -> int:  # type: ignore[override]
        return self.scheduler.last_epoch if self.can_be_replayed else 0

    def advance(self) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        states = (each.state_dict() for each in self._all)
        return {"all": [{key: value for key, value in each.items() if not callable(value)} for each in states]}

    def changes_since(self, then: dict[str, Any]) -> list[str]:
        is_same = all(repr(then[key]) == repr(now) for key, now in self.configured.items())
        return [] if is_same or not self._all else ["the module's scheduler, or the length of the run that it reads"]

    def replay(self, steps: int) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the optimizer has not stepped
            for _ in range(steps):
                self.scheduler.step()

    def restore(self, state: dict[str, Any], steps: int, then: dict[str, Any]) -> None:
        firsts = then["scheduler"].get("all", []), self.configured["scheduler"]["all"]
        for scheduler, saved, old, new in zip(self._all, state.get("all", []), *firsts, strict=False):
            scheduler.load_state_dict(saved | {key: new[key] for key in new if repr(old.get(key)) != repr(new[key])})


class OptimizerProxy:
    """An optimizer as the module gets it, whose `step` goes through trainkit's."""

    def __init__(self, optimizer: Any, update: Callable[[Callable[[], Any] | None], Any]) -> None:
        vars(self).update(optimizer=optimizer, _update=update)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return self._update(closure)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.optimizer)  # for isinstance

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["optimizer"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.optimizer, name, value)
