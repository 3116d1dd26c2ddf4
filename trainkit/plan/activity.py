"""A trace as arrays, so that its activations can be costed quickly under one layout after another."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch

from trainkit.plan.trace import Site, Trace

Devices = tuple[torch.device, ...]  # one, or DataParallel's; none for a module that has no place yet
Timeline = np.ndarray  # bytes at each moment: a row of activations, and a row of gradients


class Activity:
    def __init__(self, trace: Trace) -> None:
        numbers: dict[Site, int] = defaultdict(lambda: len(numbers))
        blocks = [
            (numbers[block.owner], block.bytes, block.born, block.died or trace.end + 1, block.is_gradient)
            for block in trace.blocks
        ]
        reads = [
            (index, numbers[reader], time, count)
            for index, block in enumerate(trace.blocks)
            for reader, (time, count) in block.readers.items()
        ]
        self._owners, self._bytes, self._born, self._died, self._kinds = np.array(blocks, np.int64).reshape(-1, 5).T
        self._reads = np.array(reads, np.int64).reshape(-1, 4)
        self._sites, self._moments = list(numbers), trace.end + 2

    def under(self, where: Callable[[Site], Devices]) -> tuple[dict[torch.device, Timeline], list[int]]:
        """Each device's timeline, and the size of each copy between devices."""
        groups: dict[Devices, int] = defaultdict(lambda: len(groups), {(): 0})
        places = np.array([groups[where(site)] for site in self._sites], np.int64)
        homes = places[self._owners]
        changes = np.zeros((len(groups), 2, self._moments))
        np.add.at(changes, (homes, self._kinds, self._born), self._bytes.astype(float))
        np.add.at(changes, (homes, self._kinds, self._died), -self._bytes.astype(float))

        copies: dict[tuple[int, int], tuple[int, int]] = {}  # by block and place: the first time, and the bytes
        readers = places[self._reads[:, 1]]
        for block, site, time, count in self._reads[(readers != 0) & (readers != homes[self._reads[:, 0]])].tolist():
            first, total = copies.get((block, places[site]), (time, 0))
            copies[block, places[site]] = first, min(total + count, int(self._bytes[block]))
        for (block, place), (time, count) in copies.items():
            changes[place, 0, [time, self._died[block]]] += count, -count

        timelines: dict[torch.device, Timeline] = defaultdict(lambda: np.zeros((2, self._moments)))
        for devices, timeline in zip(groups, changes.cumsum(axis=2), strict=True):
            for device in devices:  # replicas share the rows, and each has all the gradients
                timelines[device] += timeline / [[len(devices)], [1]]
        return timelines, [count for _, count in copies.values()]
