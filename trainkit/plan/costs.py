"""The memory and traffic of a training step under a given layout."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn

from trainkit.base.devices import CPU
from trainkit.base.nested import nbytes
from trainkit.config.paths import lineage
from trainkit.plan.inventory import Inventory
from trainkit.plan.plan import DeviceMemory, Estimate
from trainkit.plan.trace import HOST, Site, Trace

Layout = Mapping[str, torch.device]  # modules that it leaves out cost nothing
Replicas = Mapping[str, tuple[torch.device, ...]]


@dataclass(frozen=True)
class OptimizerCost:
    state: float = 2.0  # copies of each parameter
    takes_roots: bool = True  # Adam and its kin make temporary square roots of their state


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
        replicas = replicas or {}
        spread = {
            path: next((replicas[ancestor] for ancestor in lineage(path) if ancestor in replicas), (device,))
            for path, device in layout.items()
        }
        spread[HOST[1]] = (CPU,)
        activity, crossings = self._activity(spread)
        memory = {}
        for device in dict.fromkeys([CPU, *(each for group in spread.values() for each in group)]):
            own = [path for path, place in layout.items() if place == device]
            copied = [path for path in layout if device in spread[path][1:]]
            memory[device] = self._memory(device, own, copied, activity[device])
        return Estimate(memory, len(crossings), sum(crossings))

    def training_bytes(self, paths: Collection[str]) -> int:
        """What these modules hold throughout training."""
        held = self._memory(CPU, paths, [], np.zeros((2, 1)))
        return held.parameters + held.gradients + held.optimizer

    def _memory(
        self, device: torch.device, own: Collection[str], copied: list[str], activity: np.ndarray
    ) -> DeviceMemory:
        weights = state = 0.0
        trained = []
        for path in own:
            held = self.inventory.tensors[path]
            weights += sum(map(nbytes, held)) / (self.processes if path in self.tables else 1)
            if path in self.tables:
                state += sum(map(nbytes, held)) * self.tables[path] / self.processes
            else:
                trained += [nbytes(each) for each in held if isinstance(each, nn.Parameter) and each.requires_grad]
        state += self.optimizer.state * sum(trained)
        # The CPU updates one parameter at a time, and accelerators all at once.
        scratch = self.optimizer.takes_roots * (2 * max(trained, default=0) if device == CPU else sum(trained))
        replica = sum(nbytes(each) for path in copied for each in self.inventory.tensors[path])
        buckets = sum(trained) * (self.processes > 1)
        gradients = int(activity[1].max()) if self.trace else sum(trained)
        passing = max(replica + activity.sum(0).max() + buckets, gradients + scratch)
        return DeviceMemory(
            parameters=int(weights + replica),
            gradients=gradients,
            optimizer=int(state + scratch),
            activations=int(activity[0].max()),
            peak=int(weights + state + passing + (self.overhead if device == CPU else 0)),
            capacity=self.capacity(device),
        )

    def _activity(self, spread: Replicas) -> tuple[dict[torch.device, np.ndarray], list[int]]:
        """Bytes of activations and of gradients over time on each device, and the size of each copy."""
        trace = self.trace or Trace()
        changes: dict[torch.device, np.ndarray] = defaultdict(lambda: np.zeros((2, trace.end + 2)))
        crossings = []

        def live(devices: tuple[torch.device, ...], gradient: bool, count: float, start: int, stop: int) -> None:
            for device in devices:
                each = count if gradient else count / len(devices)
                changes[device][int(gradient), start] += each
                changes[device][int(gradient), stop] -= each

        below: dict[str, set[tuple[torch.device, ...]]] = defaultdict(set)
        for path in self.inventory.holders:
            for ancestor in lineage(path):
                below[ancestor].add(spread.get(path, ()))

        def where(site: Site) -> tuple[torch.device, ...]:
            """Code in a module that is all on one device runs there. Other code follows the data."""
            return next(iter(below[site[0]])) if len(below[site[0]]) == 1 else spread.get(site[1], ())

        for block in trace.blocks:
            home, stop = where(block.owner), block.died or trace.end + 1
            live(home, block.is_gradient, block.bytes, block.born, stop)
            reads: dict[tuple[torch.device, ...], tuple[int, int]] = {}
            for reader, (time, count) in block.readers.items():
                first, total = reads.get(where(reader), (time, 0))
                reads[where(reader)] = first, min(total + count, block.bytes)
            for there, (time, count) in reads.items():
                if there and there != home:
                    live(there, False, count, time, stop)
                    crossings.append(count)
        for change in changes.values():
            np.cumsum(change, axis=1, out=change)
        return changes, crossings
