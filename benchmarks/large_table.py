"""The full-size run: train, save and resume a 24,000,000 x 128 table. Needs 14 GB of memory and 13 GB of disk."""

import statistics

import torch
from common import in_new_process, interleaved, ratios, report, scratch, seconds, step_ends

ROWS, WIDTH = 24_000_000, 128
RECIPE = "recipe=recsys_large"

if __name__ == "__main__":
    with scratch():
        in_new_process(RECIPE, "command=plan", folder="plan")  # writes the generated ids
        in_new_process(RECIPE, "model.categories.item=1000", "data.train.samples=10000", folder="warm")  # compiles
        sides = {
            "first step": lambda: step_ends(1, RECIPE)[0],
            "constructor": lambda: seconds(lambda: torch.nn.Embedding(ROWS, WIDTH)),
        }
        times = interleaved(sides, 3, 0)
        detail = ", ".join(f"{name} {statistics.median(each):.1f} s" for name, each in times.items())
        report("large table/first step over nn.Embedding's constructor", ratios(*times.values()), "< 0.5", detail)

        for name, word in (("training", "trainer.max_steps=100"), ("resumed", "checkpoint.load=auto")):
            run = in_new_process(RECIPE, word, folder="run")
            report(
                f"large table/peak private memory over the table, {name}",
                run["peak_bytes"]["cpu"] / (ROWS * WIDTH * 4),
                "< 1.15",
                f"sim:0 {run['peak_bytes']['sim:0'] / 1e6:.0f} MB at step {run['steps']}",
            )
