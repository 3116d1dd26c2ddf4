"""`auto`: one accelerator if training fits there, else as few as it takes. A pipeline gets all, with equal work."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import nn

from trainkit.base.devices import CPU
from trainkit.config.paths import lineage, parent
from trainkit.errors import size
from trainkit.plan.assign import Choice
from trainkit.plan.costs import Costs

_LOADS = (0.5, 0.6, 0.7, 0.8, 0.9, 0.96)  # of a device's memory; the lowest that works balances best
_SPLIT = "too large for one device, so split between blocks"
_BISECTIONS = 12
Choices = dict[str, Choice]
InFlight = Mapping[torch.device, int] | None


def complete(
    choices: Mapping[str, Choice], accelerators: tuple[torch.device, ...], room: float, costs: Costs
) -> Choices:
    """Decide for every module that the map left to `auto`. Each accelerator has `room` bytes."""
    decided = {path: choice for path, choice in choices.items() if choice.device is not None}
    if len(decided) == len(choices) or not accelerators:
        on_host = Choice(CPU, "auto: no accelerator", by="lack of accelerators")
        return {path: decided.get(path, on_host) for path in choices}
    result = _Planner(costs, accelerators, room).solve(decided)
    return {path: result[path] for path in choices}


class _Planner:
    def __init__(self, costs: Costs, accelerators: tuple[torch.device, ...], room: float) -> None:
        self.costs, self.inventory, self.accelerators, self.room = costs, costs.inventory, accelerators, room
        self._is_pipelined = costs.passes.is_pipelined and len(accelerators) > 1

    def solve(self, decided: Choices) -> Choices:
        tables = [
            path
            for path, module in self.inventory.modules.items()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and path not in decided
        ]
        tables = [path for path in tables if path not in self.costs.offload]
        tables.sort(key=lambda path: -self.inventory.sizes[path][1])
        while tables and self.costs.training_bytes(tables[:1]) > self.room * _LOADS[-1]:
            decided = self._to_host(decided, tables.pop(0), "more than a device holds")
        while True:
            if self._is_pipelined and (balanced := self._balance(decided)):
                return balanced
            on_first = Choice(self.accelerators[0], "auto: training fits on one device", by="auto")
            whole = self._placed(decided, self.inventory.modules, on_first)
            if self._fits(whole, _LOADS[-1]):
                return whole
            for count in range(2, len(self.accelerators) + 1):
                if tightest := self._fill(decided, self.accelerators[:count], _LOADS[-1]):
                    attempts = (self._fill(decided, self.accelerators[:count], load) for load in _LOADS[:-1])
                    return next(filter(None, attempts), tightest)
            if not tables:
                return self._fill(decided, (*self.accelerators, CPU), _LOADS[-1]) or whole
            decided = self._to_host(decided, tables.pop(0), "which the devices cannot spare")

    def _balance(self, decided: Choices) -> Choices | None:
        """Cut the blocks into stages that fit their cards, so that the slowest is as quick as it can be."""
        too_little, enough = 0.0, self.costs.work(self.inventory.modules) * (1 + 1e-9)
        best = self._stages(decided, enough)
        for _ in range(_BISECTIONS if best else 0):
            limit = (too_little + enough) / 2
            if stages := self._stages(decided, limit):
                best, enough = stages, limit
            else:
                too_little = limit
        return best

    def _stages(self, decided: Choices, limit: float) -> Choices | None:
        """Give each card in turn as many blocks as fit in its memory and in `limit` of work."""
        blocks = [[path for path in block if path not in decided] for block in self._blocks]
        for place, card in enumerate(self.accelerators):
            choice = Choice(card, "auto: a stage of the pipeline, balanced by work", by="auto")
            in_flight = {card: min(len(self.accelerators) - place, self.costs.passes.micro_batches)}
            given = self.costs.work([path for path, earlier in decided.items() if earlier.device == card])
            count = bisect.bisect_right(list(itertools.accumulate(map(self.costs.work, blocks))), limit - given)
            if not self._fits(self._placed(decided, _joined(blocks[:count]), choice), _LOADS[-1], in_flight):
                count = self._most_that_fit(decided, blocks[:count], choice, _LOADS[-1], in_flight)
            decided, blocks = self._placed(decided, _joined(blocks[:count]), choice), blocks[count:]
        return None if _joined(blocks) else decided

    def _to_host(self, decided: Choices, table: str, why: str) -> Choices:
        reason = f"auto: this table trains in {size(self.costs.training_bytes([table]))}, {why}"
        return self._placed(decided, [table], Choice(CPU, reason, by="auto"))

    def _fill(self, decided: Choices, devices: tuple[torch.device, ...], load: float) -> Choices | None:
        """Fill the devices in turn, with blocks in the order that they run."""
        undecided = [path for path in self.inventory.modules if path not in decided]
        if CPU not in devices and self.costs.lasting_bytes(undecided) > len(devices) * self.room * load:
            return None
        blocks = self._blocks
        for device in devices:
            choice = Choice(device, f"auto: {_SPLIT}", by="auto")
            if device == CPU:
                choice = Choice(CPU, "auto: no room on any accelerator", by="lack of room")
            count = self._most_that_fit(decided, blocks, choice, load)
            decided, blocks = self._placed(decided, _joined(blocks[:count]), choice), blocks[count:]
            if not blocks:
                return decided
        return None

    def _most_that_fit(
        self, decided: Choices, blocks: list[list[str]], choice: Choice, load: float, in_flight: InFlight = None
    ) -> int:
        def overflows(count: int) -> bool:
            return not self._fits(self._placed(decided, _joined(blocks[:count]), choice), load, in_flight)

        return bisect.bisect_left(range(1, len(blocks) + 1), True, key=overflows)

    @functools.cached_property
    def _blocks(self) -> list[list[str]]:
        order = self.costs.trace.order if self.costs.trace else []
        starts = {ancestor: index for index, path in reversed(list(enumerate(order))) for ancestor in lineage(path)}
        return list(self._blocks_of("", starts))

    def _blocks_of(self, path: str, starts: Mapping[str, int]) -> Iterator[list[str]]:
        """Groups of modules to keep on one device: the layers of a stack, unless even one is too large."""
        modules, subtree = self.inventory.modules, self.inventory.tree.subtree(path)
        stacks = (nn.ModuleList, nn.Sequential) if self._is_pipelined else nn.ModuleList
        is_layer = bool(path) and isinstance(modules[parent(path)], stacks)
        has_stack = any(isinstance(modules[inner], nn.ModuleList | nn.Sequential) for inner in subtree)
        is_large = self.costs.training_bytes(subtree) > self.room / (2 if is_layer else 8)
        if self._is_pipelined:
            stage = self.costs.work(modules) / len(self.accelerators)
            is_large |= self.costs.work(subtree) > stage / (1 if is_layer else 2)
        if len(subtree) == 1 or not (is_large or not path or (has_stack and not is_layer)):
            yield subtree
            return
        yield [path]
        for child in sorted(self.inventory.tree.children[path], key=lambda child: starts.get(child, len(modules))):
            yield from self._blocks_of(child, starts)

    @functools.cached_property
    def _bonds(self) -> list[tuple[list[str], str]]:
        """A replica costs memory, so only a pipeline puts ties apart, and only those that can have one."""

        def can_part(path: str) -> bool:
            return self._is_pipelined and path not in self.costs.tables and self.costs.offload.get(path) != "weights"

        ties = [(paths, "are tied") for paths in self.inventory.ties.values() if not can_part(paths[0])]
        return [*self.inventory.bonds, *ties]

    def _placed(self, decided: Choices, paths: Iterable[str], choice: Choice) -> Choices:
        added = {path: choice for path in paths if path not in decided}
        for bonded, why in self._bonds:
            if leader := next((path for path in bonded if path in added), None):
                for path in bonded:
                    added.setdefault(path, Choice(choice.device, f"auto: it and {leader} {why}", by="auto"))
        return added | decided

    def _fits(self, decided: Choices, load: float, in_flight: InFlight = None) -> bool:
        if self.room == math.inf:
            return True
        layout = {path: choice.device or CPU for path, choice in decided.items()}
        memory = self.costs.estimate(layout, in_flight=in_flight).memory
        return all(memory[device].peak <= self.room * load for device in self.accelerators if device in memory)


def _joined(blocks: list[list[str]]) -> list[str]:
    return [path for block in blocks for path in block]
