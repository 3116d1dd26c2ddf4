"""The stages of a pipeline, and how well they will overlap."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

import torch

from trainkit.base.devices import CPU
from trainkit.config.paths import label
from trainkit.plan.activity import Devices
from trainkit.plan.plan import Stage
from trainkit.plan.trace import Site, Trace

_NO_MODULE = "<none>"  # with it, a site has a place only if its module is all on one device
Flow = tuple[torch.device, torch.device]  # values go from the first to the second, and their gradients come back


def lags_of(devices: Collection[torch.device], flows: Collection[Flow]) -> dict[torch.device, int]:
    """For each device, the number of stages after it. Its backward pass runs that many micro-batches behind."""
    later = _downstream(devices, flows)

    @functools.cache
    def lag(device: torch.device) -> int:
        return max((1 + lag(other) for other in later[device] if device not in later[other]), default=0)

    return {device: lag(device) for device in devices}


def _downstream(devices: Collection[torch.device], flows: Collection[Flow]) -> dict[torch.device, set[torch.device]]:
    """The devices that each one's values reach. Two that reach each other are one stage."""
    reached = {device: {device} for device in devices}
    for _ in devices:
        for source, destination in flows:
            reached[source] |= reached[destination]
    return reached


def estimate(
    trace: Trace, where: Callable[[Site], Devices], micro_batches: int
) -> tuple[dict[torch.device, Stage], tuple[str, ...]]:
    """Each device's stage under a layout, and what in the forward pass makes the host wait for a card."""
    work: dict[torch.device, float] = defaultdict(float, {CPU: 0})
    for site, seconds in trace.seconds.items():
        for device in where(site):
            work[device] += seconds
    flows, waits = set(), []
    for producer, consumer in sorted(trace.flows):
        for source, destination in itertools.product(where(producer), where(consumer)):
            if destination == CPU and not where((consumer[0], _NO_MODULE)):
                continue  # a parent's own code, which the router runs on the card
            if source in work and destination in work:
                flows.add((source, destination))
            if source != CPU and destination == CPU:
                waits.append(f"{label(consumer[1])} is on the cpu, and needs a result of {source}")
    waits += [f"{line} reads a value on {card}" for site, line in trace.reads for card in where(site) if card != CPU]
    return _stages(work, flows, micro_batches), tuple(dict.fromkeys(waits))


def _stages(
    work: Mapping[torch.device, float], flows: Collection[Flow], micro_batches: int
) -> dict[torch.device, Stage]:
    """`work` is each device's time for a micro-batch. The first takes all of it, and each other the slowest stage's."""
    later, lags = _downstream(work, flows), lags_of(work, flows)
    cards = {device: seconds for device, seconds in work.items() if device != CPU}
    slowest = max(
        (sum(cards.get(other, 0) for other in later[card] if card in later[other]) for card in cards), default=0
    )
    step = sum(cards.values()) + (micro_batches - 1) * slowest
    return {
        device: Stage(min(micro_batches, lags[device] + 1), 1 - micro_batches * cards.get(device, 0) / (step or 1))
        for device in work
    }
