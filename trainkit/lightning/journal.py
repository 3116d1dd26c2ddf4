"""`self.log`: values of a step and of an epoch, combined over micro-batches and processes as for one whole batch."""

import copy
import dataclasses
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.base.world import World
from trainkit.errors import TrainkitError
from trainkit.internals import torchmetrics

_REDUCTIONS = {"mean": "mean", "avg": "mean", "sum": "sum", "max": "max", "min": "min"}
_UNREAD = 1000  # values that may wait on their devices


@dataclass
class _Tally:
    reduction: str
    entries: list[Any] = field(default_factory=list)  # pairs of a value and its weight
    batch: int = 0  # for the value of a step: which one

    def add(self, value: Tensor | float, weight: float) -> None:
        self.entries.append((value, weight))
        if len(self.entries) > _UNREAD:
            self.fold()

    def fold(self) -> "_Tally":
        values, weights = [float(value) for value, _ in self.entries], [weight for _, weight in self.entries]
        if self.reduction == "mean":
            value = sum(value * weight for value, weight in zip(values, weights, strict=True)) / sum(weights)
        else:
            value = {"sum": sum, "max": max, "min": min}[self.reduction](values)  # type: ignore[operator]
        self.entries = [(value, sum(weights))]
        return self


@dataclass
class _Epoch:
    tallies: dict[str, _Tally] = field(default_factory=dict)
    metrics: dict[str, tuple[str, bool]] = field(default_factory=dict)  # its path, and whether to compute it


class Journal:
    def __init__(self, model: nn.Module, world: World, latest: dict[str, Tensor]) -> None:
        """`latest` is kept current, as Lightning keeps `callback_metrics`."""
        self._model, self._world, self._latest = model, world, latest
        self.stage, self.batch = "train", 0
        self.rows: int | None = None  # of the running batch, if any
        self.unwritten: set[str] = set()  # those with logger=False
        self._steps: dict[str, dict[str, _Tally]] = {}  # this and the next are by stage
        self._epochs: dict[str, _Epoch] = {}
        self._forked: dict[str, str] = {}
        self._paths: dict[int, str] = {}
        self._computed: list[Any] = []

    def log(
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
            self.unwritten |= {of_step, of_epoch}
        self._forked[of_step] = self._forked[of_epoch] = name
        epoch = self._epochs.setdefault(self.stage, _Epoch())
        if torchmetrics.is_metric(value):
            epoch.metrics[of_epoch] = self._path_of(name, value), on_epoch
            value, on_epoch = torchmetrics.batch_value(value) if on_step else None, False
        if value is None or self.rows == 0:
            return
        value, reduction, weight = _scalar(name, value), _reduction(name, reduce_fx), batch_size or self.rows or 1
        if on_step:
            steps = self._steps.setdefault(self.stage, {})
            if of_step not in steps or steps[of_step].batch != self.batch:
                steps[of_step] = _Tally(reduction, batch=self.batch)
            steps[of_step].add(value, weight)
            self._latest[of_step] = self._latest[name] = torch.as_tensor(value)
        if on_epoch:
            epoch.tallies.setdefault(of_epoch, _Tally(reduction)).add(value, weight)

    def _path_of(self, name: str, metric: Any) -> str:
        if id(metric) not in self._paths:
            self._paths = {id(each): path for path, each in torchmetrics.metrics_in(self._model).items()}
        if id(metric) not in self._paths:
            raise TrainkitError(f"self.log({name!r}) is given a metric that is no part of the module. Make it one.")
        return self._paths[id(metric)]

    def read_step(self, stage: str, keep: bool = False) -> dict[str, float]:
        """The last value of each name since the last reading. Every process calls this, and the next."""
        tallies = self._steps.get(stage, {}) if keep else self._steps.pop(stage, {})
        return self._noted({name: each.entries[0][0] for name, each in self._joined(tallies).items()})

    def read_epoch(self, stage: str) -> dict[str, float]:
        """What was logged since the last reading. Its metrics are not reset until `reset_metrics`."""
        epoch = self._epoch_of_all(self._epochs.pop(stage, _Epoch()))
        values = {name: each.entries[0][0] for name, each in epoch.tallies.items()}
        for name, (path, on_epoch) in epoch.metrics.items():
            metric: Any = self._model.get_submodule(path)
            self._computed.append(metric)
            if on_epoch:
                values[name] = float(_scalar(name, metric.compute()))
        return self._noted(values)

    def reset_metrics(self) -> None:
        while self._computed:
            self._computed.pop().reset()

    def _noted(self, values: dict[str, float]) -> dict[str, float]:
        for name, value in values.items():
            self._latest[name] = self._latest[self._forked.get(name, name)] = torch.tensor(value)
        return values

    def _epoch_of_all(self, own: _Epoch) -> _Epoch:
        metrics = dict(item for each in self._world.gather(own.metrics) for item in each.items())
        return _Epoch(self._joined(own.tallies), metrics)

    def _joined(self, own: dict[str, _Tally]) -> dict[str, _Tally]:
        joined: dict[str, _Tally] = {}
        for tallies in self._world.gather({name: copy.copy(each).fold() for name, each in own.items()}):
            for name, tally in tallies.items():
                if name not in joined or joined[name].batch < tally.batch:
                    joined[name] = tally
                elif joined[name].batch == tally.batch:
                    joined[name].entries += tally.entries
        return {name: each.fold() for name, each in joined.items()}

    def state_dict(self) -> dict[str, Any]:
        epoch = dataclasses.asdict(self._epoch_of_all(self._epochs.get("train", _Epoch())))
        return epoch | {"forked": self._forked, "latest": {name: float(each) for name, each in self._latest.items()}}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        tallies = {name: _Tally(**each) for name, each in saved["tallies"].items() if self._world.rank == 0}
        self._epochs["train"], self._forked = _Epoch(tallies, saved["metrics"]), saved["forked"]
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
