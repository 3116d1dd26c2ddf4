"""What the GPU benchmarks share: timing the steps of trainkit and of a hand-written loop in the same way."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from common import quietly


@dataclass(frozen=True)
class Comparison:
    """Ways of doing one job. Each side returns its seconds per step."""

    work: str
    sides: dict[str, Callable[[], float]]
    ratios: list[tuple[str, str, str]]  # the speed of one side over that of another, and the target for it


def now(card: str) -> float:
    torch.get_device_module(card).synchronize(card)
    return time.perf_counter()


def by_hand(step: Callable[[int], None], card: str, warm_up: int, steps: int) -> float:
    for index in range(warm_up):
        step(index)
    start = now(card)
    for index in range(warm_up, warm_up + steps):
        step(index)
    return (now(card) - start) / steps


class _Timed(Exception):
    """Ends a run before it would save a checkpoint."""


class Stopwatch:
    def __init__(self, card: str, warm_up: int, steps: int) -> None:
        self.card, self.warm_up, self.steps = card, warm_up, steps

    def on_step(self, run: Any) -> None:
        if run.step == self.warm_up:
            self.start = now(self.card)
        elif run.step == self.warm_up + self.steps:
            raise _Timed((now(self.card) - self.start) / self.steps)


def with_trainkit(*words: str, card: str, warm_up: int, steps: int, **objects: Any) -> float:
    watch = f"callbacks.watch={{_target_:gpu_common.Stopwatch,card:'{card}',warm_up:{warm_up},steps:{steps}}}"
    try:
        quietly(f"placement={card}", "data.shuffle=false", watch, *words, **objects)
    except _Timed as timed:
        return timed.args[0]
    raise RuntimeError("The data ended before the last step.")


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
