"""The memory and traffic of a training step under a given layout."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from trainkit.base.devices import CPU
from trainkit.base.nested import nbytes
from trainkit.config.paths import lineage
from trainkit.plan.activity import Activity, Devices, Timeline
from trainkit.plan.inventory import Inventory
from trainkit.plan.plan import DeviceMemory, Estimate
from trainkit.plan.trace import HOST, Site, Trace

Layout = Mapping[str, torch.device]  # modules that it leaves out cost nothing
Replicas = Mapping[str, Devices]


@dataclass(frozen=True)
class OptimizerCost:
    state: float = 2.0  # copies of each parameter
    takes_roots: bool = True  # Adam and its kin make temporary square roots of their state


class _Held(NamedTuple):
    """The bytes of one module's own tensors, in one process."""

    weights: float
    state: float
    trained: int  # of parameters with dense gradients
    largest: int  # of those


@dataclass(frozen=True)
class Costs:
    inventory: Inventory
    capacity: Callable[[torch.device], int | None]
    trace: Trace | None = None  # without one, activations are left out
    optimizer: OptimizerCost = OptimizerCost()
    tables: Mapping[str, float] = field(default_factory=dict)  # path -> state per byte of weight
    processes: int = 1
    overhead: int = 0  # host memory that is not the model's

    def estimate(self, layout: Layout, replicas: Replicas | None = None) -> Estimate:
        spread: dict[str, Devices] = {path: (device,) for path, device in layout.items()}
        own: dict[torch.device, list[str]] = defaultdict(list, {CPU: []})
        copied: dict[torch.device, list[str]] = defaultdict(list)
        for path, device in layout.items():
            own[device].append(path)
        for path, devices in (replicas or {}).items():
            subtree = self.inventory.tree.subtree(path)
            spread |= dict.fromkeys(subtree, devices)
            for device in devices[1:]:
                copied[device] += subtree
        timelines, copies = self._activity.under(self._where(spread | {HOST[1]: (CPU,)}))
        memory = {each: self._memory(each, own[each], copied[each], timelines[each]) for each in [*(own | copied)]}
        return Estimate(memory, len(copies), sum(copies))

    def training_bytes(self, paths: Collection[str]) -> int:
        """What these modules hold throughout training."""
        held = self._memory(CPU, paths, [], np.zeros((2, 1)))
        return held.parameters + held.gradients + held.optimizer

    def lasting_bytes(self, paths: Collection[str]) -> float:
        """Their weights and optimizer state: the least that they need."""
        return sum(self._held[path].weights + self._held[path].state for path in paths)

    @functools.cached_property
    def _held(self) -> dict[str, _Held]:
        held = {}
        for path, own in self.inventory.tensors.items():
            weights = sum(map(nbytes, own))
            if path in self.tables:
                held[path] = _Held(weights / self.processes, weights * self.tables[path] / self.processes, 0, 0)
            else:
                trained = [nbytes(each) for each in own if isinstance(each, nn.Parameter) and each.requires_grad]
                held[path] = _Held(weights, self.optimizer.state * sum(trained), sum(trained), max(trained, default=0))
        return held

    def _memory(self, device: torch.device, own: Collection[str], copied: list[str], time: Timeline) -> DeviceMemory:
        held = [self._held[path] for path in own]
        weights, state = sum(each.weights for each in held), sum(each.state for each in held)
        trained, largest = sum(each.trained for each in held), max((each.largest for each in held), default=0)
        # The CPU updates one parameter at a time, and accelerators all at once.
        scratch = self.optimizer.takes_roots * (2 * largest if device == CPU else trained)
        replica = sum(self._held[path].weights for path in copied)
        buckets = trained * (self.processes > 1)
        gradients = int(time[1].max()) if self.trace else trained
        passing = max(replica + time.sum(0).max() + buckets, gradients + scratch)
        return DeviceMemory(
            parameters=int(weights + replica),
            gradients=gradients,
            optimizer=int(state + scratch),
            activations=int(time[0].max()),
            peak=int(weights + state + passing + (self.overhead if device == CPU else 0)),
            capacity=self.capacity(device),
        )

    @functools.cached_property
    def _activity(self) -> Activity:
        return Activity(self.trace or Trace())

    @functools.cached_property
    def _holders_below(self) -> dict[str, list[str]]:
        below = defaultdict(list)
        for path in self.inventory.holders:
            for ancestor in lineage(path):
                below[ancestor].append(path)
        return below

    def _where(self, spread: Replicas) -> Callable[[Site], Devices]:
        """Code in a module that is all on one device runs there. Other code follows the data."""

        @functools.cache
        def places(path: str) -> set[Devices]:
            return {spread.get(each, ()) for each in self._holders_below[path]}

        return lambda site: next(iter(places(site[0]))) if len(places(site[0])) == 1 else spread.get(site[1], ())
