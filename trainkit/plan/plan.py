"""The plan: every decision about a model's layout, frozen before anything acts on it."""

import functools
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from trainkit.base.devices import CPU

# How the gradients of a module's copies become one: by DataParallel; between processes during or after the
# backward pass; or not at all, because each process holds rows of its own.
Reduction = Literal["none", "replicas", "overlapped", "after backward", "sharded"]
Offloaded = Literal["weights", "optimizer"]  # what is kept in host memory; gradients and state go with the weights
_PARALLEL_MODES = {"replicas": "dp", "overlapped": "ddp", "after backward": "ddp"}


@dataclass(frozen=True)
class Parallelism:
    reduction: Reduction = "none"
    reason: str = ""
    replicas: tuple[torch.device, ...] = ()  # DataParallel's devices, the module's own first

    @property
    def mode(self) -> str:
        """The parallel mode, in the words that the plan shows."""
        return _PARALLEL_MODES.get(self.reduction, self.reduction)


@dataclass(frozen=True)
class ModulePlan:
    compute: torch.device
    storage: torch.device  # of its weights
    reason: str
    parameters: int  # of the whole subtree, ties counted once
    bytes: int
    named: bool = False  # a placement key matches this very module
    parallel: Parallelism = Parallelism()
    offload: Offloaded | None = None
    has_replica: bool = False  # it or a module in it, of a parameter that is tied to one on another device


@dataclass(frozen=True)
class DeviceMemory:
    parameters: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    peak: int = 0  # less than the sum: activations are freed while gradients are made
    capacity: int | None = None
    cache: int = 0  # of offloaded tables' rows
    registered: int = 0  # host memory that cards use in place
    in_transit: int = 0  # offloaded weights' gradients, on their way to the host

    @property
    def fits(self) -> bool:
        return self.capacity is None or self.peak <= self.capacity


@dataclass(frozen=True)
class Stage:
    """A device's part in a pipeline."""

    in_flight: int  # micro-batches whose activations it holds at once
    idle: float  # share of the passes' time, if the host never waits


@dataclass(frozen=True)
class Estimate:
    memory: dict[torch.device, DeviceMemory] = field(default_factory=dict)
    copies: int = 0  # between devices, per step
    copied_bytes: int = 0
    offloaded_bytes: int = 0  # that cross for `offload` in a step, if no row is in the cache
    stages: dict[torch.device, Stage] = field(default_factory=dict)  # of the cards, under a pipeline
    host_waits: tuple[str, ...] = ()  # under a pipeline: what makes the host wait for a card


@dataclass(frozen=True)
class Plan:
    modules: dict[str, ModulePlan]
    estimate: Estimate
    chosen: dict[str, str] = field(default_factory=dict)  # the whole map, if `auto` had a choice to make
    advice: tuple[str, ...] = ()

    @functools.cached_property
    def devices(self) -> list[torch.device]:
        computing = (module.compute for module in self.modules.values())
        replicating = (card for module in self.modules.values() for card in module.parallel.replicas)
        return list(dict.fromkeys([CPU, *computing, *replicating]))

    def to_json(self) -> dict[str, Any]:
        memory = {str(device): use for device, use in self.estimate.memory.items()}
        traffic = {"copies": self.estimate.copies, "bytes": self.estimate.copied_bytes}
        offloaded = self.estimate.offloaded_bytes
        return {
            "modules": {
                path: {
                    "device": str(module.compute),
                    **({"offload": module.offload} if module.offload else {}),
                    "parallel": module.parallel.mode,
                    "reason": "; ".join(filter(None, [module.reason, module.parallel.reason])),
                    "parameters": module.parameters,
                    "bytes": module.bytes,
                }
                for path, module in self.modules.items()
            },
            "peak_bytes": {device: use.peak for device, use in memory.items()},
            "memory": {device: vars(use) | {"fits": use.fits} for device, use in memory.items()},
            "traffic_per_step": traffic | ({"offloaded_bytes": offloaded} if offloaded else {}),
            "advice": list(self.advice),
        } | self._pipeline_json()

    def _pipeline_json(self) -> dict[str, Any]:
        stages = {str(card): vars(stage) for card, stage in self.estimate.stages.items()}
        return {"pipeline": {"stages": stages, "host_waits": list(self.estimate.host_waits)}} if stages else {}
