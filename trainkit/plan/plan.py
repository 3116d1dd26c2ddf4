"""The plan: every decision about a model's layout, frozen before anything acts on it."""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from trainkit.base.devices import CPU

Parallel = Literal["none", "dp", "ddp", "sharded"]


@dataclass(frozen=True)
class ModulePlan:
    device: torch.device
    reason: str
    parameters: int  # of the whole subtree, ties counted once
    bytes: int
    named: bool = False  # a placement key matches this very module
    parallel: Parallel = "none"
    parallel_reason: str = ""


@dataclass(frozen=True)
class DeviceMemory:
    parameters: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    peak: int = 0  # less than the sum: activations are freed while gradients are made
    capacity: int | None = None

    @property
    def fits(self) -> bool:
        return self.capacity is None or self.peak <= self.capacity


@dataclass(frozen=True)
class Estimate:
    memory: dict[torch.device, DeviceMemory] = field(default_factory=dict)
    copies: int = 0  # between devices, per step
    copied_bytes: int = 0


@dataclass(frozen=True)
class Plan:
    modules: dict[str, ModulePlan]
    estimate: Estimate
    chosen: dict[str, str] = field(default_factory=dict)  # the whole map, if `auto` had a choice to make
    replicas: dict[str, tuple[torch.device, ...]] = field(default_factory=dict)  # DataParallel's devices
    advice: tuple[str, ...] = ()

    @property
    def devices(self) -> list[torch.device]:
        used = [CPU, *(module.device for module in self.modules.values())]
        return list(dict.fromkeys([*used, *(each for group in self.replicas.values() for each in group)]))

    def to_json(self) -> dict[str, Any]:
        memory = {str(device): each for device, each in self.estimate.memory.items()}
        return {
            "modules": {
                path: {
                    "device": str(module.device),
                    "parallel": module.parallel,
                    "reason": "; ".join(filter(None, [module.reason, module.parallel_reason])),
                    "parameters": module.parameters,
                    "bytes": module.bytes,
                }
                for path, module in self.modules.items()
            },
            "peak_bytes": {device: each.peak for device, each in memory.items()},
            "memory": {device: vars(each) | {"fits": each.fits} for device, each in memory.items()},
            "traffic_per_step": {"copies": self.estimate.copies, "bytes": self.estimate.copied_bytes},
            "advice": list(self.advice),
        }
