"""SIGKILL training at 200 random moments, half of them during a save. Every run must resume and end bit-identical."""

import contextlib
import glob
import multiprocessing
import os
import random
import socket
import sys
import time
from pathlib import Path

from common import quietly, report, scratch

WORDS = (
    *(
        "recipe=recsys",
        "data.train=clicks.csv",
        "data.val=0.1",
        "data.fields={user:{category:true},item:{category:true},label:label}",
    ),
    *(
        "data.batch_size=16",
        "trainer.epochs=2",
        "trainer.log_every=3",
        "checkpoint.every=8",
        "checkpoint.load=auto",
        "parallel.mode=ddp",
    ),
    *(
        "transforms=[kills.add_dropout]",
        "task.metrics.auc=null",
        "trainer.monitor=val/loss",
        "callbacks.mark=kills.Mark",
    ),
)
CONTEXT = multiprocessing.get_context("forkserver")  # imports torch once, not 300 times
KILLS_PER_RUN = 5


def add_dropout(model):
    import torch

    model.tower.insert(2, torch.nn.Dropout(0.2))


class Mark:
    def on_start(self, run) -> None:
        Path("started").touch()


def rank_main(folder: str, rank: int, size: int, port: int, more: tuple) -> None:
    """A rank as torchrun would start it."""
    import torch

    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    with open(f"{folder}.errors", "a") as errors, contextlib.redirect_stderr(errors):
        quietly(*WORDS, f"hydra.run.dir={folder}", *more)


def start(folder: str, size: int, *more: str) -> list:
    Path("started").unlink(missing_ok=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    ranks = [CONTEXT.Process(target=rank_main, args=(folder, rank, size, port, more)) for rank in range(size)]
    for rank in ranks:
        rank.start()
    return ranks


def finish(folder: str, size: int, *more: str) -> tuple[bytes, str]:
    for rank in start(folder, size, *more):
        rank.join()
        assert rank.exitcode == 0, Path(f"{folder}.errors").read_text()
    assert not glob.glob(f"{folder}/checkpoints/damaged-*")
    quietly("command=export", f"checkpoint.load={folder}", f"output={folder}.safetensors")
    return Path(f"{folder}.safetensors").read_bytes(), Path(folder, "metrics.jsonl").read_text()


def kill(folder: str, size: int, in_a_save: bool, moments: random.Random) -> tuple[bool, bool]:
    """Returns whether the run was still going, and whether it left half a checkpoint."""
    ranks, partial = start(folder, size), f"{folder}/checkpoints/.step-*.partial"
    while ranks[0].is_alive() and not (os.path.exists("started") and (glob.glob(partial) or not in_a_save)):
        time.sleep(0.0003)
    time.sleep(moments.uniform(0, 0.004 if in_a_save else 0.12))
    moments.shuffle(ranks)
    for rank in ranks:
        rank.kill()
    for rank in ranks:
        rank.join()
    return any(rank.exitcode == -9 for rank in ranks), bool(glob.glob(partial))


def prepare(moments: random.Random) -> None:
    modules = "cli", "commands.train", "data.readers.tabular.parse_cache", "tables.kernels", "checkpoint.digests"
    CONTEXT.set_forkserver_preload(["torch._dynamo", "s3fs", *(f"trainkit.{each}" for each in modules)])
    rows = (f"{moments.randrange(50)},{moments.randrange(5000)},{moments.randrange(2)}\n" for _ in range(1500))
    Path("clicks.csv").write_text("user,item,label\n" + "".join(rows))


if __name__ == "__main__":
    wanted, moments = int(sys.argv[1]) if sys.argv[1:] else 200, random.Random(0)
    with scratch():
        prepare(moments)
        for size in (1, 2):
            expected = finish(f"unbroken{size}", size)
            kills = 0
            in_saves = 0
            runs = 0
            identical = 0
            while kills < wanted // 2:
                runs += 1
                for _ in range(min(KILLS_PER_RUN, wanted // 2 - kills)):
                    was_going, was_saving = kill(f"run{size}-{runs}", size, 2 * in_saves <= kills, moments)
                    kills, in_saves = kills + was_going, in_saves + was_saving
                identical += finish(f"run{size}-{runs}", size) == expected
            report(
                f"kills/share of runs that end bit-identical, {size} processes",
                identical / runs,
                "1",
                f"{runs} runs, {kills} kills, {in_saves} during a save",
            )
