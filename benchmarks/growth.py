"""Costs that must not grow faster than the work: `auto` by layers, a save by kept checkpoints, a CSV by columns."""

import itertools
import statistics
import sys
import time

import numpy as np
import small
import torch
from common import interleaved, quietly, ratios, report, scratch, seconds
from torch import nn

from trainkit.config.parse import parse
from trainkit.data.splits import Splits

MSE = "task.loss=torch.nn.MSELoss"


def plan_seconds(layers: int) -> float:
    """Each of eight cards holds a fifth of the model."""
    blocks = (nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Tanh()) for _ in range(layers))
    model, memory = nn.Sequential(*blocks, nn.Linear(64, 1)), layers * 64 * 66 * 4
    words = "command=plan", "simulate.devices=8", f"simulate.memory={memory}", "data.batch_size=8"
    return seconds(lambda: quietly(MSE, *words, model=model, train=small.data(1)))


def auto() -> None:
    times = interleaved({"1,000": lambda: plan_seconds(1000), "100": lambda: plan_seconds(100)}, 3)
    detail = ", ".join(f"{name} layers {statistics.median(each):.2f} s" for name, each in times.items())
    report("growth/auto, 1,000 layers over 100", ratios(*times.values()), "< 15", detail)


class Ends:
    times: list[float] = []  # noqa: RUF012 - the trainer makes the instance

    def on_step(self, run: object) -> None:
        self.times.append(time.perf_counter())


def saves() -> None:
    words = "checkpoint.every=1", "checkpoint.keep=1000", "data.batch_size=1", "callbacks.ends=__main__.Ends"
    found = []
    for _ in range(5):
        Ends.times.clear()
        quietly(MSE, *words, "trainer.max_steps=1000", model=nn.Linear(64, 1), train=small.data(4))
        steps = [after - before for before, after in itertools.pairwise(Ends.times)]
        found.append(statistics.median(steps[-100:]) / statistics.median(steps[:100]))
    report("growth/a save with 900 kept checkpoints over one with few", found, "about 1")


def columns() -> None:
    def opening(count: int) -> float:
        data = {"train": f"{count}.csv", "fields": {"x": {"key": f"g{{1..{count}}}"}}, "cache": False}
        return seconds(lambda: Splits(parse({"data": data}).data, 0).get("train").peek(1))

    for count in (20_000, 2000):
        header = ",".join(f"g{index + 1}" for index in range(count))
        np.savetxt(
            f"{count}.csv", np.random.default_rng(0).random((500, count)), "%.4f", ",", header=header, comments=""
        )
    times = interleaved({"20,000": lambda: opening(20_000), "2,000": lambda: opening(2000)})
    detail = ", ".join(f"{name} columns {statistics.median(each):.2f} s" for name, each in times.items())
    report("growth/a CSV of 500 rows with ten times the columns", ratios(*times.values()), "< 12", detail)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:] or ["auto", "saves", "columns"]:
        with scratch():
            globals()[name]()
