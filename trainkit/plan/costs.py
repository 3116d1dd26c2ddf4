"""The memory and traffic of a training step under a given layout."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trainkit.base.devices import CPU
from trainkit.base.nested import nbytes
from trainkit.config.paths import lineage, within
from trainkit.plan import pipeline
from trainkit.plan.activity import Activity, Devices, Timeline
from trainkit.plan.inventory import Inventory
from trainkit.plan.offload import early_bytes, slice_bytes
from trainkit.plan.plan import DeviceMemory, Estimate, Offloaded, Stage
from trainkit.plan.trace import HOST, Site, Trace

Layout = Mapping[str, torch.device]  # modules that it leaves out cost nothing
Replicas = Mapping[str, Devices]
_ROW_DIGEST = 9  # bytes on the host for each row of a table, by which a checkpoint finds those that changed
_SPARE = 0.9  # of a card; what only makes training faster must fit below this
_SORTED_ID = 100  # bytes that a card needs to sort and sum each id, beside its gradient


@dataclass(frozen=True)
class OptimizerCost:
    state: float = 2.0  # copies of each parameter
    takes_roots: bool = True  # Adam and its kin make temporary square roots of their state
    is_elementwise: bool = True  # so it can update offloaded parameters in slices


@dataclass(frozen=True)
class Passes:
    """How often a step goes over the weights and their gradients."""

    micro_batches: int = 1
    trains: bool = True
    clips: bool = False
    recomputed: Collection[str] = ()
    is_pipelined: bool = False


class _ModuleBytes(NamedTuple):
    """The bytes of one module's own tensors, in one process."""

    weights: float
    state: float
    trained: float  # of parameters with dense gradients
    largest: float  # of those
    parameters: float  # the weights, without buffers
    sharded: float = 0  # the part of `trained` that is a shard


@dataclass(frozen=True)
class Costs:
    """All that is known of a model and its step, to estimate any layout of it."""

    inventory: Inventory
    capacity: Callable[[torch.device], int | None]
    trace: Trace | None = None  # without one, activations are left out
    optimizer: OptimizerCost = OptimizerCost()
    tables: Mapping[str, float] = field(default_factory=dict)  # path -> state per byte of weight
    processes: int = 1
    overhead: int = 0  # host memory that is not the model's
    offload: Mapping[str, Offloaded] = field(default_factory=dict)  # for a module that is on a card
    passes: Passes = Passes()
    units: Sequence[Sequence[Tensor]] = ()  # under parallel.shard: the parameters that are gathered together
    shard_size: int = 1  # the processes that share one copy of them

    def estimate(
        self, layout: Layout, replicas: Replicas | None = None, in_flight: Mapping[torch.device, int] | None = None
    ) -> Estimate:
        """`in_flight` gives the micro-batches that each card of a pipeline holds, if the layout is not whole yet."""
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
        tied: dict[torch.device, set[Tensor]] = defaultdict(set)
        for path, parameters in self.inventory.replicas(layout).items():
            tied[layout[path]].update(parameters)
        where = self._where(spread | {HOST[1]: (CPU,)})
        timelines, copies = self._activity.under(where)
        stages: dict[torch.device, Stage] = {}
        host_waits: tuple[str, ...] = ()
        if self.passes.is_pipelined and self.trace:
            stages, host_waits = pipeline.estimate(self.trace, where, self.passes.micro_batches)
            for device, count in (in_flight or {device: stage.in_flight for device, stage in stages.items()}).items():
                timelines[device][0] += (count - 1) * timelines[device][0, self.trace.end_of_forward]
        memory = {
            device: _with_replicas(self._memory(device, own[device], copied[device], timelines[device]), tied[device])
            for device in [*(own | copied)]
        }
        copies += [nbytes(weight) for weights in tied.values() for weight in weights for _ in ("there", "back")]
        offloaded = [path for path in self.offload if layout.get(path, CPU) != CPU]
        registered = int(sum(map(self._registered, offloaded)))
        host_peak = memory[CPU].peak + registered + self._digest_bytes
        memory[CPU] = replace(memory[CPU], registered=registered, peak=host_peak)
        offloaded_bytes = int(sum(map(self._offload_traffic, offloaded)))
        stages.pop(CPU, None)
        return Estimate(memory, len(copies), sum(copies), offloaded_bytes, stages, host_waits)

    def work(self, paths: Collection[str]) -> float:
        """These modules' own part of a micro-batch's time. Without a trace, their bytes stand in for it."""
        if not (self.trace and self.trace.seconds):
            return sum(self._held[path].weights for path in paths)
        return sum(self._seconds.get(path, 0) for path in paths)

    @functools.cached_property
    def _seconds(self) -> dict[str, float]:
        """A parent's own operators count for the child that they follow, since they run on its device."""
        seconds: dict[str, float] = defaultdict(float)
        for (scope, latest), count in self.trace.seconds.items() if self.trace else ():
            seconds[latest if within(latest, scope) or scope == HOST[0] else scope] += count
        return seconds

    def training_bytes(self, paths: Collection[str]) -> int:
        """What these modules hold throughout training, but for what is offloaded."""
        held = [self._held_on_card[path] for path in paths]
        largest = max((self._held[path].largest for path in paths if path not in self.offload), default=0)
        gradients = 0 if self.trace else sum(share.trained for share in held)
        return int(self.lasting_bytes(paths) + self.optimizer.takes_roots * 2 * largest + gradients)

    def lasting_bytes(self, paths: Collection[str]) -> float:
        """Their weights and optimizer state: the least that they need."""
        return sum(self._held_on_card[path].weights + self._held_on_card[path].state for path in paths)

    @functools.cached_property
    def _held(self) -> dict[str, _ModuleBytes]:
        held = {}
        for path, own in self.inventory.tensors.items():
            weights = sum(map(self._own_bytes, own))
            if path in self.tables:
                weights /= self.processes
                held[path] = _ModuleBytes(weights, weights * self.tables[path], 0, 0, weights)
            else:
                parameters = [tensor for tensor in own if isinstance(tensor, nn.Parameter)]
                trained = [self._own_bytes(weight) for weight in parameters if weight.requires_grad]
                shards = [weight for weight in parameters if weight.requires_grad and weight in self._unit_bytes]
                state, largest = self.optimizer.state * sum(trained), max(trained, default=0)
                held[path] = _ModuleBytes(
                    weights,
                    state,
                    sum(trained),
                    largest,
                    sum(map(nbytes, parameters)),
                    sum(map(self._own_bytes, shards)),
                )
        return held

    def _own_bytes(self, tensor: Tensor) -> float:
        return nbytes(tensor) / self.shard_size if tensor in self._unit_bytes else nbytes(tensor)

    @functools.cached_property
    def _unit_bytes(self) -> dict[Tensor, int]:
        """For each sharded parameter, the whole size of its unit."""
        sizes = [sum(map(nbytes, unit)) for unit in self.units]
        return {weight: size for unit, size in zip(self.units, sizes, strict=True) for weight in unit}

    def _gathered(self, own: Collection[str]) -> int:
        """A unit and the next one are whole at once, each with a buffer for its exchange or its gradient."""
        held = (tensor for path in own for tensor in self.inventory.tensors[path]) if self.units else ()
        return 4 * max((self._unit_bytes.get(tensor, 0) for tensor in held), default=0)

    @functools.cached_property
    def _held_on_card(self) -> dict[str, _ModuleBytes]:
        held = dict(self._held)
        for path, kind in self.offload.items():
            held[path] = own = held[path]._replace(state=0)
            if kind == "weights":
                held[path] = own._replace(weights=own.weights - own.parameters, trained=0)
        return held

    @functools.cached_property
    def _digest_bytes(self) -> int:
        rows = sum(len(weight) for path in self.tables for weight in self.inventory.tensors[path][:1])
        return _ROW_DIGEST * rows // self.processes if self.passes.trains else 0

    def _registered(self, path: str) -> float:
        held = self._held[path]
        return held.state + (held.parameters + held.trained * self.passes.trains) * (self.offload[path] == "weights")

    def _offload_traffic(self, path: str) -> float:
        """The bytes that go between the host and an offloaded module's card in a step, if no row is in the cache."""
        held, passes, with_weights = self._held[path], self.passes, self.offload[path] == "weights"
        if path in self.tables:
            rows = self._looked_up(path)[1]
            return rows * (with_weights + 2 * passes.trains * (with_weights + self.tables[path]))
        if not with_weights:
            return 2 * held.state
        reads = passes.micro_batches * (1 + passes.trains * (1 + (path in passes.recomputed)))
        # A gradient is written, added to, checked and perhaps clipped. The update reads it, and rewrites the weight.
        gradients = (2 * passes.micro_batches - 1) + 1 + 3 * passes.clips + 3
        return reads * held.parameters + passes.trains * gradients * held.trained + 2 * held.state

    def _looked_up(self, path: str, least_element_size: int = 0) -> tuple[int, int]:
        """The ids that a table is given in a step, and the bytes of their rows."""
        count = self.trace.ids[path] * self.passes.micro_batches if self.trace else 0
        weight = next(self.inventory.modules[path].parameters())
        return count, count * weight.shape[1] * max(weight.element_size(), least_element_size)

    def _scratch(self, device: torch.device, own: Collection[str]) -> float:
        """What the update needs in passing. The CPU takes one parameter at a time, and accelerators all at once."""
        optimizer = self.optimizer
        if device == CPU:
            return optimizer.takes_roots * 2 * max((self._held[path].largest for path in own), default=0)
        resident = optimizer.takes_roots * sum(self._held[path].trained for path in own if path not in self.offload)
        looked_up = [self._looked_up(path, 4) for path in own if path in self.tables]  # gradients are float32 or more
        tables = self.passes.trains * sum(_SORTED_ID * count + 2 * rows for count, rows in looked_up)
        return max(resident, self._offloaded_scratch([path for path in own if path in self.offload])) + tables

    def _offloaded_scratch(self, paths: Collection[str]) -> float:
        trained, optimizer = sum(self._held[path].trained for path in paths), self.optimizer
        if not (trained and self.passes.trains):
            return 0
        if not optimizer.is_elementwise:
            return 2 * max(self._held[path].largest for path in paths)
        copied = optimizer.state + 2 * any(self.offload[path] == "weights" for path in paths)
        # One slice arrives, one is updated and one leaves.
        return slice_bytes(trained) * (3 * copied + 2 * optimizer.takes_roots)

    def _memory(self, device: torch.device, own: Collection[str], copied: list[str], time: Timeline) -> DeviceMemory:
        held = [(self._held if device == CPU else self._held_on_card)[path] for path in own]
        weights, state = sum(share.weights for share in held), sum(share.state for share in held)
        trained, scratch = sum(share.trained for share in held), self._scratch(device, own)
        early = 0 if device == CPU else max((self._fetched_early.get(path, 0) for path in own), default=0)
        replica = sum(self._held[path].weights for path in copied)
        sharded = sum(share.sharded for share in held)
        buckets = (trained - sharded) * (self.processes > 1)
        if sharded:  # the trace has whole gradients
            time = time * [[1], [trained / (trained + sharded * (self.shard_size - 1))]]
        gradients = int(time[1].max() if self.trace else trained)
        in_passes = replica + time.sum(0).max() + buckets + early + self._gathered(own)
        in_transit = 0 if device == CPU else self._in_transit(device, own, weights + state + in_passes)
        passing = max(in_passes + in_transit, gradients + scratch)
        return DeviceMemory(
            parameters=int(weights + replica),
            gradients=gradients,
            optimizer=int(state + scratch),
            activations=int(time[0].max()),
            peak=int(weights + state + passing + (self.overhead if device == CPU else 0)),
            capacity=self.capacity(device),
            in_transit=in_transit,
        )

    def _in_transit(self, card: torch.device, own: Collection[str], needed: float) -> int:
        """Room for offloaded weights' gradients on their way to the host, if the card can spare it."""
        trained = sum(self._held[path].trained for path in own if self._fetched_early.get(path))
        spare = (self.capacity(card) or math.inf) * _SPARE - needed
        return int(max(0, min(self._early_limit, trained, spare))) * self.passes.trains

    @functools.cached_property
    def _streamed(self) -> list[str]:
        return [path for path, kind in self.offload.items() if kind == "weights" and path not in self.tables]

    @functools.cached_property
    def _early_limit(self) -> int:
        return early_bytes(sum(self._held[path].parameters for path in self._streamed))

    @functools.cached_property
    def _fetched_early(self) -> dict[str, int]:
        """The trace has the copy of a weight that is in use, but not of the one that is fetched meanwhile."""
        lengths = {path: map(nbytes, self.inventory.tensors[path]) for path in self._streamed}
        return {
            path: max((length for length in own if length <= self._early_limit), default=0)
            for path, own in lengths.items()
        }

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
            return {spread.get(holder, ()) for holder in self._holders_below[path]}

        return lambda site: next(iter(places(site[0]))) if len(places(site[0])) == 1 else spread.get(site[1], ())


def _with_replicas(memory: DeviceMemory, tied: Collection[Tensor]) -> DeviceMemory:
    """Add the replicas of tied parameters that live on other devices, and their gradients."""
    weights, gradients = sum(map(nbytes, tied)), sum(nbytes(weight) for weight in tied if weight.requires_grad)
    return replace(
        memory,
        parameters=memory.parameters + weights,
        gradients=memory.gradients + gradients,
        peak=memory.peak + weights + gradients,
    )
