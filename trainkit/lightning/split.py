"""What a step logs, returns and gives to metrics while it runs on the parts of a batch, put together afterwards."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from trainkit.base.nested import map_tensors, retuple
from trainkit.base.transfers import PendingScalar
from trainkit.base.world import World
from trainkit.internals import pytorch, torchmetrics
from trainkit.lightning.pooled import Part, pooled
from trainkit.tasks.watch import LossWatch


class Whole(NamedTuple):
    key: Any
    batch: int
    value: float
    size: float  # the sum of the parts' sizes if they gave any, and otherwise the batch's rows
    is_exact: bool


class _Aggregated(NamedTuple):
    """The key of a number that was given to a metric such as MeanMetric."""

    path: str


@dataclass
class _Noted:
    """What a process tells the others."""

    parts: list[tuple[tuple[int, Any, int], Part]] = field(default_factory=list)  # with their batch, key and repeat
    rows: Counter[int] = field(default_factory=Counter)  # by batch
    given_rows: set[str] = field(default_factory=set)  # the metrics that were given more than one number


class SplitBatch:
    def __init__(self, model: nn.Module, world: World) -> None:
        self._model, self._world, self._noted = model, world, _Noted()
        self._metrics: dict[str, Any] = {}
        self._before: dict[str, Any] = {}  # the states of the aggregating ones before the first part
        self.is_in_part, self._batch, self._weight = False, 0, 0.0
        self._seen: Counter[Hashable] = Counter()  # how often the running part has given each key
        self._updates: dict[str, tuple[Any, Any]] = {}  # each metric's last arguments in the running part

    @contextlib.contextmanager
    def following_metrics(self) -> Iterator[None]:
        self._metrics = torchmetrics.metrics_in(self._model)
        with contextlib.ExitStack() as stack:
            for path, metric in self._metrics.items():
                stack.callback(setattr, metric, "update", metric.update)
                metric.update = functools.wraps(metric.update)(functools.partial(self._update, path, metric.update))
            yield

    @contextlib.contextmanager
    def part(self, batch: int, rows: int, weight: float) -> Iterator[None]:
        """Around a step's run on a part. A value that does not show what it is a mean over counts by `weight`."""
        for path, metric in () if self._noted.rows else self._metrics.items():
            if torchmetrics.aggregation(metric):
                self._before[path] = map_tensors(Tensor.clone, torchmetrics.state_of(metric))
        self._noted.rows[batch] += rows
        self.is_in_part, self._batch, self._weight, self._seen = rows > 0, batch, weight, Counter()
        try:
            yield
        finally:
            self.is_in_part, self._updates = False, {}

    def add(self, key: Hashable, value: Tensor | float, reduction: str = "mean", size: Any = None) -> None:
        part = self._of_metric(value) or self._of_number(value, reduction, size)
        self._noted.parts.append(((self._batch, key, self._seen[key]), part._replace(size=_later(size))))
        self._seen[key] += 1

    def _of_number(self, value: Tensor | float, reduction: str, size: Any) -> Part:
        watch = pytorch.running_mode(LossWatch)
        terms = watch.terms_behind(value) if watch else ()
        return _later(Part(value, terms, reduction, self._weight if size is None else size, self._weight))

    def _of_metric(self, value: Tensor | float) -> Part | None:
        """If a metric has just returned the value: its state for this part alone, which others can be added to."""
        for path, (args, kwargs) in self._updates.items():
            if torchmetrics.batch_value(metric := self._metrics[path]) is not value:
                continue
            if given := torchmetrics.aggregated(metric, args, kwargs):
                return self._of_number(*given)
            self.is_in_part = False
            with torchmetrics.emptied(metric) as members:
                metric.update(*args, **kwargs)
                states = list(map(torchmetrics.state_of, members))
            self.is_in_part = True
            return Part(0.0, (), "mean", 0, metric=(path, states))
        return None

    def _update(self, path: str, update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self.is_in_part:
            if given := torchmetrics.aggregated(self._metrics[path], args, kwargs):
                self.add(_Aggregated(path), *given)
            else:
                self._noted.given_rows.add(path)
            self._updates[path] = args, kwargs
        update(*args, **kwargs)

    def settle(self, batch_size: int | None) -> list[Whole]:
        """The values since the last call, in the order that they were given. Every process calls this."""
        own, before, self._noted, self._before = self._noted, self._before, _Noted(), {}
        own.parts = [(key, _on_host(part)) for key, part in own.parts]
        found: dict[tuple[int, Any, int], list[Part]] = {}
        noted, wholes = self._world.gather(own), []
        for key, part in (item for each in noted for item in each.parts):
            found.setdefault(key, []).append(part)
        for (batch, key, _), parts in sorted(found.items(), key=lambda item: item[0][0]):
            size = sum(each.size or 0 for each in parts)
            if batch_size and all(each.size == batch_size for each in parts):  # the setting, and no count of the part's
                size, parts = batch_size, [each._replace(weight=each.default_weight) for each in parts]
            value, is_exact = (self._computed(parts), True) if parts[0].metric else pooled(parts)
            if not isinstance(key, _Aggregated):
                wholes.append(Whole(key, batch, value, size or sum(each.rows[batch] for each in noted), is_exact))
            elif not any(key.path in each.given_rows for each in noted):
                self._aggregate(self._metrics[key.path], before.pop(key.path, None), value, size)
        return wholes

    def _computed(self, parts: list[Part]) -> float:
        paths, states = zip(*(each.metric for each in parts if each.metric), strict=True)
        with torchmetrics.emptied(metric := self._metrics[paths[0]]) as members:
            for member, counted in zip(members, zip(*states, strict=True), strict=True):
                torchmetrics.combine(member, list(counted))
            return float(metric.compute())

    def _aggregate(self, metric: Any, before: Any, value: float, size: float) -> None:
        """Give a metric the whole batch's number once, in place of each part's."""
        if before:
            torchmetrics.restore(metric, before)
        if self._world.rank == 0:
            metric.update(value, *[size] * bool(size))


def _later(value: Any) -> Any:
    """Start single numbers on their way to the host, so that reading them need not wait for the backward pass."""
    with pytorch.without_modes():
        return _mapped(lambda each: PendingScalar(each.detach().reshape(()).clone()), Tensor, value)


def _on_host(part: Part) -> Part:
    return _mapped(PendingScalar.read, PendingScalar, part)._replace(metric=map_tensors(Tensor.cpu, part.metric))


def _mapped(function: Callable[[Any], Any], kind: type, value: Any) -> Any:
    """For nested tuples. It runs for every logged value, where `map_tensors` would be several times as slow."""
    if isinstance(value, tuple) and value:
        return retuple(value, [_mapped(function, kind, each) for each in value])
    return function(value) if isinstance(value, kind) else value
