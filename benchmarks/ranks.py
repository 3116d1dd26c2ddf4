"""DDP on one machine: memory for each rank, one copy of a table, and speed."""

import itertools

from common import in_new_process, interleaved, ratios, report, scratch

FOLDERS = (f"run{number}" for number in itertools.count())
VOLUMES = (
    "recipe=volumes",
    "data.train.side=64",
    "data.train.samples=128",
    "data.val=null",
    "data.batch_size=32",
    "trainer.epochs=3",
)
TABLE = ("recipe=recsys_large", "placement=cpu", "simulate.devices=0", "data.train.samples=100000", "data.val=null")


def run(processes: int, *words: str) -> dict:
    return in_new_process(
        *words, "parallel.mode=ddp", f"parallel.processes={processes}", folder=next(FOLDERS), threads=1
    )


if __name__ == "__main__":
    with scratch():
        two, four = (run(count, *VOLUMES, f"data.batch_size={8 * count}")["peak_bytes"]["cpu"] for count in (2, 4))
        report(
            "ranks/private memory of a rank on volumes, 4 over 2",
            four / two,
            "0.9 to 1.1",
            f"{two / 1e6:.0f} MB with 2; 8 rows a rank",
        )
        base, full = (
            run(2, *TABLE, f"model.categories.item={rows}")["peak_bytes"]["cpu"] for rows in (1000, 8_000_000)
        )
        report(
            "ranks/memory of 2 ranks beyond their base, over a 4 GB table",
            2 * (full - base) / (8_000_000 * 128 * 4),
            "< 1.15",
        )
        speeds = interleaved(
            {count: lambda count=count: run(count, *VOLUMES)["samples_per_second"] for count in (2, 1)}, 7, 0
        )
        report("ranks/speed of 2 one-thread ranks over 1, on volumes", ratios(*speeds.values()), ">= 1.7")
