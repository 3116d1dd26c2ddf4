"""Memory and speed under `parallel.shard`.

The arguments are the model's size in millions of parameters (100), then any of `memory`, `pretrained` and `speed`.
"""

import contextlib
import gc
import json
import os
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from common import ratios, report, scratch, seconds
from torch import nn

import trainkit

LAYERS, BATCH, TURNS = 24, 16, 9
TINY = 8  # the width of a first run, which loads all code
BYTES_IN_TRAINING = 16  # for each parameter: itself, its gradient and AdamW's two moments
MEMORY_TARGETS = {2: "<= 0.60", 4: "<= 0.33"}


def tower(width: int) -> nn.Module:
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(LAYERS)))


def rows(width: int) -> torch.utils.data.TensorDataset:
    x = torch.randn((TURNS + 1) * BATCH, width, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(x, x.tanh())


def save_llama(width: int) -> int:
    """In bfloat16 and several files, with a tied head, as on the hub. Returns its number of parameters."""
    from transformers import LlamaConfig, LlamaForCausalLM, logging

    logging.disable_progress_bar()
    sizes = {"hidden_size": (narrow := max(1, round(width / 32)) * 8), "intermediate_size": 4 * narrow}
    config = LlamaConfig(
        vocab_size=256, num_hidden_layers=LAYERS, num_attention_heads=4, tie_word_embeddings=True, **sizes
    )
    model = LlamaForCausalLM(config).bfloat16()
    model.save_pretrained(f"llama-{width}", max_shard_size="50MB")
    return model.num_parameters()


def tokens() -> list[dict[str, torch.Tensor]]:
    return [dict.fromkeys(("input_ids", "labels"), torch.arange(4) + start) for start in range(16)]


def of_tower(width: int) -> tuple[str, ...]:
    made = f"model={{_target_:sharding.tower,width:{width}}}", f"data.train={{_target_:sharding.rows,width:{width}}}"
    return *made, "task.loss=torch.nn.MSELoss", f"data.batch_size={BATCH}"


def of_llama(width: int) -> tuple[str, ...]:
    model = f"model={{_target_:trainkit.recipes.lora.model.load,name:llama-{width},dtype:float32}}"
    return model, "data.train={_target_:sharding.tokens}", "data.batch_size=4"


def with_lora(width: int) -> tuple[str, ...]:
    return *of_llama(width), "transforms=[{_target_:trainkit.recipes.lora.model.adapt,r:2}]"


def train(folder: str, *words: str) -> None:
    trainkit.run(
        *("placement=cpu", "parallel.mode=ddp"),
        *("parallel.shard=auto", f"hydra.run.dir={folder}", "checkpoint.load=auto", "checkpoint.keep=1", *words),
    )
    gc.collect()


def memory(field: str, process: str = "self") -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{process}/status").read_text())[0])


def life(job: Callable[[int], tuple[str, ...]], width: int) -> None:
    """Building, training, saving and a resume."""
    train(f"{job.__name__}-{width}", *job(width), "trainer.max_steps=3", "checkpoint.every=2")
    train(f"{job.__name__}-{width}", *job(width), "trainer.max_steps=4")


def measure_memory(width: int) -> None:
    """In each process: the kernel's high-water mark."""
    life(of_tower, TINY)
    Path("/proc/self/clear_refs").write_text("5")
    base = memory("VmRSS")
    life(of_tower, width)
    Path(f"peak-tower-{os.environ['RANK']}").write_text(str(memory("VmHWM") - base))


@contextlib.contextmanager
def private_peak(name: str) -> Iterator[None]:
    """Samples this process and its probes. The kernel's mark would count the cache of the files that they read."""
    base, samples, done = memory("RssAnon"), [], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            for process in ("self", *Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()):
                with contextlib.suppress(OSError, IndexError):  # it has ended
                    samples.append(memory("RssAnon", process))

    threading.Thread(target=watch, daemon=True).start()
    yield
    done.set()
    Path(f"peak-{name}-{os.environ['RANK']}").write_text(str(max(samples) - base))


def measure_pretrained(width: int) -> None:
    for name, job in (("lora", with_lora), ("all", of_llama)):
        life(job, TINY)
        with private_peak(name):
            life(job, width)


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
    """A callback that gives the hand-written loop a step after each of the trainer's, and times both."""

    def __init__(self, width: int) -> None:
        self.peer, self.times, self.start = hand_written(width), [], time.perf_counter()

    def on_step(self, run: Any) -> None:
        ours = time.perf_counter() - self.start
        self.times.append((ours, seconds(lambda: next(self.peer))))
        self.start = time.perf_counter()

    def on_end(self, run: Any) -> None:
        self.peer.close()
        if run.rank == 0:
            Path("times.json").write_text(json.dumps(self.times[1:]))  # the first turn allocates


def measure_speed(width: int) -> None:
    """Both sides run in the same processes, so both have the allocator setting that sharding makes on CPUs."""
    turns = f"callbacks.turns={{_target_:sharding.Turns,width:{width}}}"
    train("run", *of_tower(width), turns)


def in_processes(count: int, function: str, width: int) -> None:
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    command = *torchrun, f"--nproc-per-node={count}", __file__, function, str(width)
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)


def report_peak(name: str, title: str, whole: int, target: str) -> None:
    peak = max(int(each.read_text()) for each in Path().glob(f"peak-{name}-*"))
    report(f"sharding/{title}", peak / whole, target, f"{peak / 1e6:.0f} of {whole / 1e6:.0f} MB")


def compare_memory(width: int) -> None:
    state = BYTES_IN_TRAINING * LAYERS * width * (width + 1)
    for count, target in MEMORY_TARGETS.items():
        with scratch():
            in_processes(count, "measure_memory", width)
            report_peak("tower", f"peak over the whole state, {count} processes", state, target)


def compare_pretrained(width: int) -> None:
    for count, target in MEMORY_TARGETS.items():
        with scratch():
            save_llama(TINY)
            size, processes = save_llama(width), f"{count} processes"
            in_processes(count, "measure_pretrained", width)
            report_peak("all", f"pretrained, peak over the whole state, {processes}", BYTES_IN_TRAINING * size, target)
            report_peak("lora", f"pretrained with LoRA, peak over the weights, {processes}", 4 * size, "< 1")


def compare_speed(width: int) -> None:
    with scratch():
        in_processes(2, "measure_speed", width)
        ours, peer = zip(*json.loads(Path("times.json").read_text()), strict=True)
    detail = f"hand-written {statistics.median(peer) * 1e3:.0f} ms"
    report("sharding/step time over a hand-written FSDP2 loop's", ratios(ours, peer), "<= 1.05", detail)


def main(millions: str = "100", *parts: str) -> None:
    for part in parts or ("memory", "pretrained", "speed"):
        globals()[f"compare_{part}"](round((float(millions) * 1e6 / LAYERS) ** 0.5))


if __name__ == "__main__":
    if "RANK" in os.environ:
        globals()[sys.argv[1]](int(sys.argv[2]))
    else:
        main(*sys.argv[1:])
