"""What the trainer itself costs, beside bare PyTorch: in each step, and before the first."""

import statistics
import subprocess
import sys
import time

import small
import torch
from common import HERE, interleaved, quietly, ratios, report, scratch, step_ends, with_tuned_malloc

WORDS = "model=small.model", "task.loss=torch.nn.MSELoss"


def our_start() -> float:
    return step_ends(1, *WORDS, "data.train={_target_:small.data,steps:1}")[0]


def bare_start() -> float:
    start = time.time()
    return float(subprocess.check_output([sys.executable, HERE / "small.py"])) - start


if __name__ == "__main__":
    with_tuned_malloc()
    with scratch():
        dataset = small.data(300)
        for threads in (1, 2):
            torch.set_num_threads(threads)
            sides = {
                "ours": lambda: small.BATCH / quietly(*WORDS, train=dataset)["samples_per_second"],
                "bare": lambda: small.bare_loop(dataset),
            }
            times = interleaved(sides, 25)
            detail = f"bare {statistics.median(times['bare']) * 1e6:.0f} us"
            report(
                f"overhead/step time over a bare loop, {threads} threads", ratios(*times.values()), "<= 1.05", detail
            )
        times = interleaved({"ours": our_start, "bare": bare_start}, 11)
        report(
            "overhead/time to the first step over a bare script",
            ratios(*times.values()),
            "<= 1.4",
            f"bare {statistics.median(times['bare']):.1f} s",
        )
