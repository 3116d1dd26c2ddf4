"""A step on two processes, beside a hand-written loop on torch's DistributedDataParallel in the same processes."""

import gc
import itertools
import json
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import h5py
import small
import torch
from common import in_new_process, ratios, report, scratch, seconds, with_tuned_malloc
from torch import nn

ROWS = 100 * small.BATCH
MODELS = {  # width, steps in a turn, target
    "8M parameters": (1984, 10, "<= 1.03"),
    "40,000 parameters": (128, 200, "<= 1.1"),
}


def mlp(width: int) -> nn.Module:
    hidden = [layer for _ in range(2) for layer in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), *hidden, nn.Linear(width, 1))


def hand_written(width: int) -> Iterator[None]:
    """Yields after each step, on this process's half of a batch. It logs and checks nothing."""
    model = nn.parallel.DistributedDataParallel(mlp(width), gradient_as_bucket_view=True)
    optimizer, x, y = torch.optim.AdamW(model.parameters()), torch.randn(ROWS, 64), torch.randn(ROWS, 1)
    while True:
        for rows in torch.randperm(ROWS).split(small.BATCH // 2):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x.index_select(0, rows)), y.index_select(0, rows)).backward()
            optimizer.step()
            yield


class Turns:
    """A callback that gives the hand-written loop as many steps after each turn of the trainer's, and times both."""

    def __init__(self, width: int, steps: int) -> None:
        self.peer, self.steps, self.times = hand_written(width), steps, []

    def on_start(self, run: Any) -> None:
        gc.freeze()  # or a full collection, as long as a turn, falls on one side by chance
        self.start = time.perf_counter()

    def on_step(self, run: Any) -> None:
        if run.step % self.steps == 0:
            ours = time.perf_counter() - self.start
            self.times.append((ours, seconds(lambda: list(itertools.islice(self.peer, self.steps)))))
            self.start = time.perf_counter()

    def on_end(self, run: Any) -> None:
        self.peer.close()
        if run.rank == 0:
            (run.folder / "times.json").write_text(json.dumps(self.times[1:]))  # the first turn allocates


def measure(name: str, turns: int) -> None:
    width, steps, target = MODELS[name]
    with h5py.File("rows.h5", "w") as file:
        file.update(x=torch.randn(ROWS, 64).numpy(), y=torch.randn(ROWS, 1).numpy())
    in_new_process(
        *(f"model={{_target_:ddp.mlp,width:{width}}}", "task.loss=torch.nn.MSELoss", "task.target=y"),
        *("data.train=rows.h5", f"data.batch_size={small.BATCH}", "parallel.mode=ddp", "parallel.processes=2"),
        *(
            f"trainer.max_steps={steps * (turns + 1)}",
            f"callbacks.turns={{_target_:ddp.Turns,width:{width},steps:{steps}}}",
        ),
        folder="run",
        threads=1,
    )
    with open("run/times.json") as file:
        ours, peer = zip(*json.load(file), strict=True)
    detail = f"hand-written {statistics.median(peer) / steps * 1e3:.1f} ms"
    report(f"ddp/step time over a hand-written loop's, {name}", ratios(ours, peer), target, detail)


if __name__ == "__main__":
    with_tuned_malloc()
    for name in MODELS:
        with scratch():
            measure(name, turns=int(sys.argv[1]) if sys.argv[1:] else 15)
