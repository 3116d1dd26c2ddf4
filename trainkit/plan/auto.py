"""`auto`: one accelerator if training fits there, else as few as it takes, cut between blocks."""

from collections.abc import Iterator, Mapping

import torch
from torch import nn

from trainkit.base.devices import CPU
from trainkit.config.paths import parent, within
from trainkit.errors import size
from trainkit.plan.assign import Choice
from trainkit.plan.costs import Costs

_LOADS = (0.5, 0.6, 0.7, 0.8, 0.9, 0.96)  # of a device's memory; the lowest that works balances best
NO_ACCELERATOR = "auto: no accelerator"
Choices = dict[str, Choice]


def complete(choices: Mapping[str, Choice], accelerators: tuple[torch.device, ...], costs: Costs) -> Choices:
    """Decide for every module that the map left to `auto`."""
    decided = {path: choice for path, choice in choices.items() if choice.device is not None}
    if len(decided) == len(choices) or not accelerators:
        return {path: decided.get(path, Choice(CPU, NO_ACCELERATOR)) for path in choices}
    planner = _Planner(costs, accelerators)
    result = planner.solve(decided)
    return {path: result[path] for path in choices}


class _Planner:
    def __init__(self, costs: Costs, accelerators: tuple[torch.device, ...]) -> None:
        self.costs, self.inventory, self.accelerators = costs, costs.inventory, accelerators
        self.room = min(costs.capacity(device) or float("inf") for device in accelerators)

    def solve(self, decided: Choices) -> Choices:
        tables = [
            path
            for path, module in self.inventory.modules.items()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and path not in decided
        ]
        tables.sort(key=lambda path: -self.inventory.sizes[path][1])
        while tables and self.costs.training_bytes(tables[:1]) > self.room * _LOADS[-1]:
            decided = self._to_host(decided, tables.pop(0), "more than a device holds")
        while True:
            whole = self._placed(
                decided, list(self.inventory.modules), self.accelerators[0], "training fits on one device"
            )
            if self._fits(whole, _LOADS[-1]):
                return whole
            for count in range(2, len(self.accelerators) + 1):
                if self._fill(decided, self.accelerators[:count], _LOADS[-1]):
                    attempts = (self._fill(decided, self.accelerators[:count], load) for load in _LOADS)
                    return next(filter(None, attempts))
            if not tables:
                return self._fill(decided, (*self.accelerators, CPU), _LOADS[-1]) or whole
            decided = self._to_host(decided, tables.pop(0), "which the devices cannot spare")

    def _to_host(self, decided: Choices, table: str, why: str) -> Choices:
        return self._placed(
            decided, [table], CPU, f"this table trains in {size(self.costs.training_bytes([table]))}, {why}"
        )

    def _fill(self, decided: Choices, devices: tuple[torch.device, ...], load: float) -> Choices | None:
        """Fill the devices in turn, with blocks in the order that they run."""
        remaining = list(devices)
        for block in self._blocks(""):
            while remaining:
                reason = "too large for one device, so split between blocks"
                trial = self._placed(
                    decided, block, remaining[0], "no room on any accelerator" if remaining[0] == CPU else reason
                )
                if self._fits(trial, load):
                    decided = trial
                    break
                del remaining[0]
            else:
                return None
        return decided

    def _blocks(self, path: str) -> Iterator[list[str]]:
        """Groups of modules to keep on one device: the layers of a stack, unless even one is too large."""
        modules = self.inventory.modules
        subtree = [each for each in modules if within(each, path)]
        is_layer = bool(path) and isinstance(modules[parent(path)], nn.ModuleList)
        has_stack = any(isinstance(modules[each], nn.ModuleList | nn.Sequential) for each in subtree)
        is_large = self.costs.training_bytes(subtree) > self.room / (2 if is_layer else 8)
        if len(subtree) == 1 or not (is_large or not path or (has_stack and not is_layer)):
            yield subtree
            return
        yield [path]
        order = self.costs.trace.order if self.costs.trace else []
        children = [each for each in subtree[1:] if parent(each) == path]
        starts = {
            child: next((i for i, each in enumerate(order) if within(each, child)), len(order)) for child in children
        }
        for child in sorted(children, key=starts.__getitem__):
            yield from self._blocks(child)

    def _placed(self, decided: Choices, paths: list[str], device: torch.device, reason: str) -> Choices:
        added = {path: Choice(device, f"auto: {reason}") for path in paths if path not in decided}
        for bonded, why in self.inventory.bonds:
            if leader := next((path for path in bonded if path in added), None):
                added = dict.fromkeys(bonded, Choice(device, f"auto: it and {leader} {why}")) | added
        return added | decided

    def _fits(self, decided: Choices, load: float) -> bool:
        memory = self.costs.estimate({path: choice.device or CPU for path, choice in decided.items()}).memory
        return all(memory[device].peak <= self.room * load for device in self.accelerators if device in memory)
