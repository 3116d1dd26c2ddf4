"""tables.dtype=bf16 beside float32: memory and step time of a large table, and the quality of two recipes.

The argument is the table's rows. The default, 24,000,000, needs 14 GB of memory. Further ones choose parts.
"""

import functools
import gc
import statistics
import sys

import numpy as np
import torch
from common import in_new_process, interleaved, quietly, ratios, report, scratch, seconds, with_tuned_malloc
from recsys_step import BAG, BATCH, ours, write_clicks
from tables import WIDTH
from tables import ours as table_step

from trainkit.recipes.recsys.zipf import zipf_ids

TYPES = {"float32": "tables.dtype=null", "bf16": "tables.dtype=bf16"}


def show(name: str, times: dict[str, list[float]]) -> None:
    detail = ", ".join(f"{side} {statistics.median(each) * 1e3:.1f} ms" for side, each in times.items())
    report(f"bf16 tables/speed beside float32, {name}", ratios(*times.values()), ">= 1.2", detail)


def memory(rows: int) -> None:
    """The peak of a whole run, with its checkpoint."""
    words = "recipe=recsys_large", f"model.categories.item={rows}", "trainer.max_steps=50"
    peaks = {}
    for name, dtype in TYPES.items():
        with scratch():
            peaks[name] = in_new_process(*words, dtype, folder="run")["peak_bytes"]["cpu"]
    detail = ", ".join(f"{name} {each / 1e9:.2f} GB" for name, each in peaks.items())
    report("bf16 tables/peak memory over float32's", peaks["bf16"] / peaks["float32"], "<= 0.56", detail)


def kernels(rows: int) -> None:
    """Lookup, backward and update. The tables take turns in memory."""
    generator, grad = np.random.default_rng(0), torch.randn(BATCH, WIDTH)
    draws = {
        "uniform": functools.partial(generator.integers, 0, rows, BATCH * BAG),
        "Zipf": functools.partial(zipf_ids, generator, rows, BATCH * BAG),
    }
    times = {kind: {name: [] for name in TYPES} for kind in draws}
    for name, dtype in [("float32", None), ("bf16", "bf16")] * 3:
        with table_step("rowwise_adagrad", rows, dtype) as (step, weight):
            for kind, draw in draws.items():
                batches = [torch.from_numpy(draw()).view(BATCH, BAG) for _ in range(20)]
                times[kind][name].append(
                    statistics.median(seconds(functools.partial(step, ids, grad)) for ids in batches)
                )
        del step, weight
        gc.collect()
    for kind in draws:
        show(f"the table's step, {kind} ids", times[kind])


def whole_step(rows: int) -> None:
    write_clicks(rows)
    sides = {name: functools.partial(ours, rows, None, dtype) for name, dtype in TYPES.items()}
    show("the whole recsys step", interleaved(sides, 3, 0))


def quality(rows: int) -> None:
    for recipe, metric in (("recsys", "val/auc"), ("retrieval", "val/recall")):
        full, half = (
            [quietly(f"recipe={recipe}", dtype, f"seed={seed}")["metrics"][metric] for seed in range(3)]
            for dtype in TYPES.values()
        )
        lost = [one - other for one, other in zip(full, half, strict=True)]
        report(f"bf16 tables/{metric} lost by {recipe}", lost, "<= 0.002", f"of {statistics.median(full):.4f}")


if __name__ == "__main__":
    with_tuned_malloc()
    for part in sys.argv[2:] or ["memory", "kernels", "whole_step", "quality"]:
        with scratch():
            globals()[part](int(sys.argv[1]) if sys.argv[1:] else 24_000_000)
