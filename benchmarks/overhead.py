"""What the trainer itself costs, beside bare PyTorch: in each step, and before the first."""

import gc
import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import h5py
import small
import torch
from common import HERE, interleaved, quietly, ratios, report, scratch, seconds, step_ends, with_tuned_malloc
from torch.utils.data import DataLoader

WORDS = "model=small.model", "task.loss=torch.nn.MSELoss"
TARGETS = {"HDF5": "<= 1.02", "a Dataset": "<= 1.03"}
TURN = 50  # steps, one of which is logged


class Turns:
    """A callback that lets the bare loop take as many steps after each turn of the trainer's, and times both."""

    bare: Iterator[None]
    times: ClassVar[list[tuple[float, float]]] = []

    def on_start(self, run: Any) -> None:
        gc.freeze()  # or a full collection, as long as a turn, falls on one side by chance
        self.start = time.perf_counter()

    def on_log(self, run: Any, values: dict[str, float]) -> None:
        ours = time.perf_counter() - self.start
        self.times.append((ours, seconds(lambda: list(itertools.islice(Turns.bare, TURN)))))
        self.start = time.perf_counter()


def step_ratio(batches: Iterable[Any], *words: str, **given: Any) -> tuple[float, float]:
    """The time of all our turns over all of the bare loop's, and the seconds of a bare step."""
    Turns.bare = small.bare_loop(batches)
    Turns.times.clear()
    quietly(*WORDS, *words, f"trainer.log_every={TURN}", "callbacks.turns=__main__.Turns", **given)
    ours, bare = map(sum, zip(*Turns.times[1:], strict=True))
    return ours / bare, bare / TURN / len(Turns.times[1:])


def our_start() -> float:
    return step_ends(1, *WORDS, "data.train={_target_:small.data,steps:1}")[0]


def bare_start() -> float:
    start = time.time()
    return float(subprocess.check_output([sys.executable, HERE / "small.py"])) - start


def steps() -> None:
    x, y = small.data(1000).tensors
    with h5py.File("rows.h5", "w") as file:
        file.update(x=x.numpy(), y=y.numpy())
    dataset = small.Samples(x[: 400 * small.BATCH], y)
    paths = {  # the bare loop's batches, and what trainkit is given
        "HDF5": lambda: step_ratio(small.indexed(x, y), "task.target=y", train="rows.h5"),
        "a Dataset": lambda: step_ratio(DataLoader(dataset, small.BATCH, shuffle=True), train=dataset),
    }
    for (name, measure), threads in itertools.product(paths.items(), (1, 2)):
        torch.set_num_threads(threads)
        found, bare = zip(*(measure() for _ in range(7)), strict=True)
        detail = f"bare {statistics.median(bare) * 1e6:.0f} us"
        report(f"overhead/step time over a bare loop's, {name}, {threads} threads", found, TARGETS[name], detail)


def start() -> None:
    times = interleaved({"ours": our_start, "bare": bare_start}, 11)
    detail = f"bare {statistics.median(times['bare']):.1f} s"
    report("overhead/time to the first step over a bare script", ratios(*times.values()), "<= 1.4", detail)


if __name__ == "__main__":
    with_tuned_malloc()
    for part in sys.argv[1:] or ["steps", "start"]:
        with scratch():
            globals()[part]()
