"""`self.log`: values of a step and of an epoch, combined over micro-batches and processes as for one whole batch."""

import contextlib
import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainkit.base.world import World
from trainkit.engine.accumulator import Accumulator, Tally
from trainkit.errors import TrainkitError, listing
from trainkit.internals import pytorch, torchmetrics
from trainkit.lightning.split import SplitBatch
from trainkit.lightning.trainer import TrainerProxy

_REDUCTIONS = {"mean": "mean", "avg": "mean", "sum": "sum", "max": "max", "min": "min"}


@dataclass
class _Epoch:
    values: Accumulator = field(default_factory=Accumulator)
    metrics: dict[str, tuple[str, bool]] = field(default_factory=dict)  # its path, and whether to compute it


class _Entry(NamedTuple):
    """A call of `self.log`."""

    name: str
    of_step: str | None  # its name among the step's values, if it is one
    of_epoch: str | None
    reduction: str


class ModuleLog:
    def __init__(self, trainer: TrainerProxy, world: World, monitor: str) -> None:
        """It keeps the trainer's `callback_metrics` current."""
        self._model, self._world, self._latest, self.monitor = trainer.model, world, trainer.callback_metrics, monitor
        self._trainer, self.stage, self.batch, self.split = trainer, "train", 0, SplitBatch(trainer.model, world)
        self.scores_alike = False  # outside their batches, all processes then log the same of a score, so one counts
        self.kept_by_parts: list[str] = []  # attributes that each part changes, and the epoch's end reads
        self.must_be_exact: set[str] = set()  # the names that decide something
        self.rows: int | None = None  # of the running batch, if any
        self._unwritten: set[str] = set()  # those with logger=False
        self._steps: dict[str, Accumulator] = {}  # this and the next are by stage
        self._epochs: dict[str, _Epoch] = {}
        self._forked: dict[str, str] = {}  # from a name with _step or _epoch to the plain one
        self._paths: dict[int, str] = {}
        self._computed: list[Any] = []
        self.origins: dict[str, Any] | None = None  # in a probe: each name's metric, or None

    def add(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        batch_size: int | None = None,
        **_: Any,  # about processes and graphs: values are always combined, and detached
    ) -> None:
        is_step = self.stage == "train" and self.rows is not None
        on_step, on_epoch = is_step if on_step is None else on_step, not is_step if on_epoch is None else on_epoch
        name = f"logged/{name}" if name in ("step", "epoch") else name  # each line of metrics.jsonl has its own
        of_step, of_epoch = (f"{name}_step", f"{name}_epoch") if on_step and on_epoch else (name, name)
        if logger is False:
            self._unwritten |= {of_step, of_epoch}
        self._forked[of_step] = self._forked[of_epoch] = name
        if self.origins is not None:
            self.origins |= dict.fromkeys((name, of_epoch), self._origin_of(value))
        epoch = self._epochs.setdefault(self.stage, _Epoch())
        if torchmetrics.is_metric(value):
            epoch.metrics[of_epoch] = self._path_of(name, value), on_epoch
            value, on_epoch = torchmetrics.batch_value(value) if on_step else None, False
        if value is None or self.rows == 0:
            return
        with pytorch.without_modes() if type(value) is Tensor else contextlib.nullcontext():  # which would only slow it
            number = _scalar(name, value)
        entry = _Entry(name, of_step if on_step else None, of_epoch if on_epoch else None, _reduction(name, reduce_fx))
        if on_step:
            self._latest[of_step] = self._latest[name] = number if isinstance(number, Tensor) else torch.tensor(number)
        if self.split.is_in_part:
            self.split.add(entry, value if isinstance(value, Tensor) else number, entry.reduction, batch_size)
        elif self.kept_by_parts and self.stage == "train" and self.rows is None and self._is_decisive(name, value):
            raise TrainkitError(
                f"{name} is monitored, and a hook logs it. But training_step runs on parts of a batch, so what it "
                f"keeps in {listing(self.kept_by_parts)} is not the whole batch's. Log it in training_step, with "
                "on_epoch=True, or log a torchmetrics metric."
            )
        elif not (self.scores_alike and self.stage != "train" and self.rows is None and self._world.rank):
            self._record(entry, number, batch_size or self.rows or 1, self.batch)

    def _is_decisive(self, name: str, value: Any) -> bool:
        return name in self.must_be_exact and self._origin_of(value) is None

    def _record(self, entry: _Entry, value: Tensor | float, weight: float, batch: int) -> None:
        if entry.of_step:
            steps = self._steps.setdefault(self.stage, Accumulator())
            steps.tallies.pop(entry.of_step, None)  # as in Lightning, a step's last value counts
            steps.add(entry.of_step, value, weight, entry.reduction, batch)
        if entry.of_epoch:
            self._epochs.setdefault(self.stage, _Epoch()).values.add(entry.of_epoch, value, weight, entry.reduction)

    def settle(self) -> dict[Any, float]:
        """Log the whole batch's values for those of its parts, and return `split`'s others. Every process must."""
        others = {}
        for entry, batch, value, size, is_exact in self.split.settle(self._trainer.batch_size_of(self.stage)):
            if not isinstance(entry, _Entry):
                others[entry] = value
                continue
            if not is_exact and self.must_be_exact & {entry.name, entry.of_step, entry.of_epoch}:
                raise TrainkitError(
                    f"{entry.name} is monitored, but its value for a whole batch does not follow from those that "
                    "self.log is given for the batch's parts. Log a mean or sum as a tensor, or a torchmetrics metric. "
                    "If it is a mean all the same, give its count as batch_size."
                )
            if entry.of_step:
                self._latest[entry.of_step] = self._latest[entry.name] = torch.tensor(value)
            if self._world.rank == 0:
                self._record(entry, value, size, batch)
        return others

    def _origin_of(self, value: Any) -> Any:
        metrics = torchmetrics.metrics_in(self._model).values()
        return next((each for each in metrics if each is value or torchmetrics.has_returned(each, value)), None)

    def _path_of(self, name: str, metric: Any) -> str:
        if id(metric) not in self._paths:
            self._paths = {id(each): path for path, each in torchmetrics.metrics_in(self._model).items()}
        if id(metric) not in self._paths:
            raise TrainkitError(f"self.log({name!r}) is given a metric that is no part of the module. Make it one.")
        return self._paths[id(metric)]

    def read_step(self, stage: str, keep: bool = False) -> dict[str, float]:
        """The last value of each name since the last reading. Every process calls this, and the next."""
        logged = self._steps.get(stage) if keep else self._steps.pop(stage, None)
        return self._set_latest((logged or Accumulator()).read(self._world), is_news=self.rows is not None)

    def read_epoch(self, stage: str) -> dict[str, float]:
        """What was logged since the last reading. Its metrics are not reset until `reset_metrics`."""
        epoch = self._epochs.pop(stage, _Epoch())
        values = epoch.values.read(self._world)
        for name, (path, on_epoch) in self._gathered_metrics(epoch).items():
            metric: Any = self._model.get_submodule(path)
            self._computed.append(metric)
            if on_epoch:
                values[name] = float(_scalar(name, metric.compute()))
        return self._set_latest(values)

    def reset_metrics(self) -> None:
        while self._computed:
            self._computed.pop().reset()

    def _set_latest(self, values: dict[str, float], is_news: bool = True) -> dict[str, float]:
        """A name that is logged for both steps and epochs has the value of whichever ended last."""
        for name, value in values.items():
            self._latest[name] = torch.tensor(value)
            if is_news:
                self._latest[self._forked.get(name, name)] = self._latest[name]
        return values

    def to_write(self, values: dict[str, float]) -> dict[str, float]:
        """The values without those that have logger=False, unless the trainer monitors them."""
        return {name: each for name, each in values.items() if name not in self._unwritten or name == self.monitor}

    def for_loggers(self, values: dict[str, float]) -> dict[str, float]:
        return {name: each for name, each in values.items() if name not in self._unwritten}

    def _gathered_metrics(self, epoch: _Epoch) -> dict[str, tuple[str, bool]]:
        return dict(item for each in self._world.gather(epoch.metrics) for item in each.items())

    def state_dict(self) -> dict[str, Any]:
        epoch = self._epochs.get("train", _Epoch())
        return {
            "tallies": {name: dataclasses.asdict(each) for name, each in epoch.values.gathered(self._world).items()},
            "metrics": self._gathered_metrics(epoch),
            "forked": self._forked,
            "latest": {name: float(each) for name, each in self._latest.items()},
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._epochs["train"], self._forked = _Epoch(metrics=saved["metrics"]), saved["forked"]
        if self._world.rank == 0:  # they were saved as those of all processes together
            self._epochs["train"].values.tallies = {name: Tally(**each) for name, each in saved["tallies"].items()}
        self._latest |= {name: torch.tensor(each) for name, each in saved["latest"].items()}


def _scalar(name: str, value: Any) -> Tensor | float:
    try:
        return value.detach().clone().view(()) if isinstance(value, Tensor) else float(value)
    except (TypeError, ValueError, RuntimeError):
        raise TrainkitError(f"self.log({name!r}) is not given one number. Log its mean, or use log_dict.") from None


def _reduction(name: str, given: Any) -> str:
    if (kind := str(getattr(given, "__name__", given)).lower()) not in _REDUCTIONS:
        raise TrainkitError(f"self.log({name!r}): reduce_fx is {kind}. Give mean, sum, max or min, or log a metric.")
    return _REDUCTIONS[kind]
