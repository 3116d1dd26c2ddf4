"""The full-size run: train, save and resume a 24,000,000 x 128 table. Needs 14 GB of memory and 13 GB of disk."""

import time
from pathlib import Path

import torch
from common import in_new_process, report, scratch, seconds

ROWS, WIDTH = 24_000_000, 128

if __name__ == "__main__":
    with scratch():
        constructor = seconds(lambda: torch.nn.Embedding(ROWS, WIDTH))
        in_new_process("recipe=recsys_large", "command=plan", folder="plan")  # writes the generated ids
        in_new_process(
            "recipe=recsys_large", "model.categories.item=1000", "data.train.samples=10000", folder="warm"
        )  # compiles
        start = time.time()
        first = in_new_process(
            "recipe=recsys_large", "trainer.max_steps=100", "callbacks.clock=common.Clock", folder="run"
        )
        waited = float(Path("run/first-step").read_text()) - start
        report(
            "large table/first step over nn.Embedding's constructor",
            waited / constructor,
            "< 0.5",
            f"{waited:.1f} s and {constructor:.1f} s",
        )
        resumed = in_new_process("recipe=recsys_large", "checkpoint.load=auto", folder="run")
        for name, run in (("training", first), ("resumed", resumed)):
            detail = f"sim:0 {run['peak_bytes']['sim:0'] / 1e6:.0f} MB at step {run['steps']}"
            report(
                f"large table/peak private memory over the table, {name}",
                run["peak_bytes"]["cpu"] / (ROWS * WIDTH * 4),
                "< 1.15",
                detail,
            )
