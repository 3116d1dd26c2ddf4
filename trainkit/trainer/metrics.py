"""The torchmetrics of a task, and what each of them is given."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.base.nested import map_tensors, tensors
from trainkit.base.world import World
from trainkit.config.kinds import Key
from trainkit.config.schema import TaskConfig
from trainkit.config.targets import Targets
from trainkit.data.sources.source import Batch, Source
from trainkit.errors import TrainkitError, one_line, suggest
from trainkit.internals import torchmetrics
from trainkit.probes.built import BuiltModel
from trainkit.probes.process import ProbeFailed
from trainkit.tasks.task import Result, pick

_PROBE_ROWS = 2


class Metrics:
    def __init__(self, config: TaskConfig, targets: Targets) -> None:
        self.named: dict[str, Any] = {}  # the members of a collection are <name>/<member>
        self._inputs = config.metric_inputs
        for name in self._inputs.keys() - config.metrics.keys():
            raise TrainkitError(
                f"task.metric_inputs.{name} names no metric. {suggest(name, config.metrics, 'metrics')}"
            )
        for name, spec in config.metrics.items():
            made = targets.create(spec, f"task.metrics.{name}")
            is_collection = isinstance(made, nn.ModuleDict)
            self.named |= {f"{name}/{key}": each for key, each in made.items()} if is_collection else {name: made}
        for name, metric in self.named.items():
            if not hasattr(metric, "metric_state"):
                raise TrainkitError(f"task.metrics.{name} is a {type(metric).__name__}. Give a torchmetrics.Metric.")
            torchmetrics.keep_local(metric)

    def check_in_probe(self, built: BuiltModel, source: Source) -> list[str] | None:
        """Refuse a metric that cannot take its inputs, in a probe. Returns the task's own scalars, if it ran."""

        def work(built: BuiltModel, batches: list[Batch]) -> list[str] | None:
            built.set_mode(training=False)
            for micro_batch in batches[0] if batches else ():
                with torch.no_grad():
                    self.update(result := built.run(micro_batch.fields), micro_batch.fields)
                return list(result.scalars)
            return None

        with contextlib.suppress(ProbeFailed):  # validation will show what is wrong, if anything is
            return built.probe(work, lambda: source.peek(min(_PROBE_ROWS, source.reading.batch_size)))
        return None

    def reset(self) -> None:
        for metric in self.named.values():
            metric.reset()

    def update(self, result: Result, fields: Any) -> None:
        for name, metric in self.named.items():
            arguments = _converted(metric, self._arguments(name, metric, result, fields))
            positional = [arguments.pop(key) for key in list(arguments) if isinstance(key, int)]
            try:
                metric.update(*positional, **arguments)
            except (ValueError, RuntimeError, TypeError, IndexError, KeyError, AttributeError) as error:
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                raise TrainkitError(
                    f"task.metrics.{name} cannot score this output: {one_line(error)}. Check its arguments, and say "
                    f"what to give it under task.metric_inputs.{name.partition('/')[0]}."
                ) from error

    def _arguments(self, name: str, metric: Any, result: Result, fields: Any) -> dict[Any, Any]:
        """The arguments of a metric's `update`, by position or by keyword."""
        group = name if name in self._inputs else name.partition("/")[0]
        if group not in self._inputs and result.output is None:
            raise TrainkitError(
                f"task.metrics.{name} has no output to score. "
                "Return `output` and `target` from task.step, or set task.output or task.metric_inputs."
            )
        if group not in self._inputs:
            return dict(enumerate([result.output] if result.target is None else [result.output, result.target]))
        wanted = self._inputs[group]
        keys: dict[Any, Key] = dict(wanted) if isinstance(wanted, dict) else dict(enumerate(wanted))
        if group != name:  # each member of a collection takes the arguments that it knows
            known = inspect.signature(metric.update).parameters
            keys = {each: key for each, key in keys.items() if isinstance(each, int) or each in known}
        return {each: _find(key, result, fields, f"task.metric_inputs.{group}.{each}") for each, key in keys.items()}

    def compute(self, world: World) -> dict[str, float]:
        return {key: value for name, each in self.named.items() for key, value in computed(name, each, world).items()}


def computed(name: str, metric: Any, world: World) -> dict[str, float]:
    metric.cpu()
    if world.size > 1:
        torchmetrics.merge(metric, world.gather)
    return _flattened(name, metric.compute())


def _find(key: Key, result: Result, fields: Any, setting: str) -> Any:
    """Look a name up in the step's result, and then in the batch. A dot leads into a mapping or a tuple."""
    known: dict[Any, Any] = dict(fields) if isinstance(fields, Mapping) else dict(enumerate(fields))
    own = {"loss": result.loss, "output": result.output, "target": result.target}
    known |= {name: each for name, each in own.items() if each is not None} | dict(result.named)
    first, *rest = [key] if key in known else str(key).split(".")
    found = pick(known, first, setting, "step's result or the batch")
    for step in map(str, rest):
        found = pick(found, int(step) if step.isdecimal() else step, setting, str(first))
    return found


def _converted(metric: Any, arguments: dict[Any, Any]) -> dict[Any, Any]:
    """The arguments on one device, in full precision, and in the shapes and types that torchmetrics wants."""
    device = next((each.device for each in tensors(arguments)), metric.device)
    if metric.device != device:
        metric.to(device)
    halves = torch.float16, torch.bfloat16
    arguments = dict(map_tensors(lambda t: t.to(device, torch.float32 if t.dtype in halves else t.dtype), arguments))
    names = (0, 1) if 0 in arguments else ("preds", "target")
    output, target = (arguments.get(name) for name in names)
    if isinstance(output, Tensor) and isinstance(target, Tensor):
        if output.dim() == target.dim() + 1 and output.shape[-1] == 1:
            output = output.squeeze(-1)
        elif target.dim() == output.dim() + 1 and target.shape[-1] == 1:
            target = target.squeeze(-1)
        wants_integers = type(metric).__module__.startswith(("torchmetrics.classification", "torchmetrics.retrieval"))
        if target.is_floating_point() and wants_integers and not getattr(metric, "allow_non_binary_target", False):
            target = target.long()  # torch's binary losses want floats
        arguments |= dict(zip(names, (output, target), strict=True))
    return arguments


def _flattened(name: str, value: Any) -> dict[str, float]:
    if isinstance(value, Tensor) and value.numel() > 1:
        value = value.flatten().tolist()
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        parts = (_flattened(name if part == "" else f"{name}/{part}", item) for part, item in items)
        return {key: number for each in parts for key, number in each.items()}
    return {name: float(value)}
