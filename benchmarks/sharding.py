"""Memory and speed under `parallel.shard`. The argument is the model's size in millions of parameters (100)."""

import gc
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from common import ratios, report, scratch, seconds
from torch import nn

import trainkit

LAYERS, BATCH, STEPS_IN_TURN, TURNS = 24, 16, 2, 6
BYTES_IN_TRAINING = 16  # for each parameter: itself, its gradient and AdamW's two moments
MEMORY_TARGETS = {2: "<= 0.60", 4: "<= 0.33"}


def tower(width: int) -> nn.Module:
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(LAYERS)))


def rows(width: int) -> torch.utils.data.TensorDataset:
    x = torch.randn(8 * BATCH, width, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(x, x.tanh())


def train(width: int, *words: str) -> None:
    trainkit.run(
        *(f"model={{_target_:sharding.tower,width:{width}}}", f"data.train={{_target_:sharding.rows,width:{width}}}"),
        *("task.loss=torch.nn.MSELoss", f"data.batch_size={BATCH}", "placement=cpu", "parallel.mode=ddp"),
        *("parallel.shard=auto", f"hydra.run.dir=run-{width}", "checkpoint.load=auto", "checkpoint.keep=1", *words),
    )
    gc.collect()


def kilobytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure_memory(width: int) -> None:
    """In each process: the kernel's high-water mark through building, training, saving and a resume."""

    def life(width: int) -> None:
        train(width, "trainer.max_steps=3", "checkpoint.every=2")
        train(width, "trainer.max_steps=4")

    life(8)  # which loads all code
    Path("/proc/self/clear_refs").write_text("5")
    base = kilobytes("VmRSS")
    life(width)
    Path(f"peak-{os.environ['RANK']}").write_text(str(1024 * (kilobytes("VmHWM") - base)))


def hand_written(width: int) -> Iterator[None]:
    """Yields after each step, on this process's half of a batch. It logs and checks nothing."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, mesh = tower(width), init_device_mesh("cpu", (2,))
    for unit in (*model, model):
        fully_shard(unit, mesh=mesh)
    optimizer, (x, y) = torch.optim.AdamW(model.parameters()), rows(width)[: BATCH // 2]
    while True:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
        yield


class Turns:
    """A callback that gives the hand-written loop as many steps after each turn of the trainer's, and times both."""

    def __init__(self, width: int) -> None:
        self.peer, self.times, self.start = hand_written(width), [], time.perf_counter()

    def on_step(self, run: Any) -> None:
        if run.step % STEPS_IN_TURN == 0:
            ours = time.perf_counter() - self.start
            self.times.append((ours, seconds(lambda: list(itertools.islice(self.peer, STEPS_IN_TURN)))))
            self.start = time.perf_counter()

    def on_end(self, run: Any) -> None:
        self.peer.close()
        if run.rank == 0:
            Path("times.json").write_text(json.dumps(self.times[1:]))  # the first turn allocates


def measure_speed(width: int) -> None:
    """Both sides run in the same processes, so both have the allocator setting that sharding makes on CPUs."""
    turns = f"callbacks.turns={{_target_:sharding.Turns,width:{width}}}"
    train(width, f"trainer.max_steps={STEPS_IN_TURN * (TURNS + 1)}", turns)


def in_processes(count: int, function: str, width: int) -> None:
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    command = *torchrun, f"--nproc-per-node={count}", __file__, function, str(width)
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)


def main(millions: float) -> None:
    width = round((millions * 1e6 / LAYERS) ** 0.5)
    state = BYTES_IN_TRAINING * LAYERS * width * (width + 1)
    for count, target in MEMORY_TARGETS.items():
        with scratch():
            in_processes(count, "measure_memory", width)
            peak = max(int(each.read_text()) for each in Path().glob("peak-*"))
        detail = f"{peak / 1e6:.0f} of {state / 1e6:.0f} MB"
        report(f"sharding/peak over the whole state, {count} processes", peak / state, target, detail)
    with scratch():
        in_processes(2, "measure_speed", width)
        ours, peer = zip(*json.loads(Path("times.json").read_text()), strict=True)
    detail = f"hand-written {statistics.median(peer) / STEPS_IN_TURN * 1e3:.0f} ms"
    report("sharding/step time over a hand-written FSDP2 loop's", ratios(ours, peer), "<= 1.05", detail)


if __name__ == "__main__":
    if "RANK" in os.environ:
        globals()[sys.argv[1]](int(sys.argv[2]))
    else:
        main(float(sys.argv[1]) if sys.argv[1:] else 100)
