"""The whole recsys step: beside FBGEMM and a stock sparse table, and at ten times the rows (14 GB of memory)."""

import functools
import statistics
import sys
import time

import h5py
import numpy as np
import torch
from common import interleaved, ratios, report, scratch, step_ends, with_tuned_malloc

from trainkit.recipes.recsys.model import ClickModel
from trainkit.recipes.recsys.zipf import zipf_ids

BATCH, BAG, STEPS, WARM_UP = 8192, 20, 40, 5


def write_clicks(rows: int) -> str:
    generator, count = np.random.default_rng(0), BATCH * STEPS
    with h5py.File(f"{rows}.h5", "w") as file:
        file["item"] = zipf_ids(generator, rows, count * BAG).reshape(count, BAG)
        file["numbers"] = generator.random((count, 4), np.float32)
        file["label"] = generator.integers(2, size=count).astype("f4")
    return f"{rows}.h5"


def ours(rows: int, threads: int | None = None, *words: str) -> float:
    """Each run has a process of its own, so that no two tables are ever in memory together."""
    model = f"model.categories.item={rows}", "model.hidden=[64]", "simulate.devices=0", "placement=cpu", *words
    ends = step_ends(STEPS, "recipe=recsys_large", *model, f"data.train={rows}.h5", "data.val=null", threads=threads)
    return (ends[-1] - ends[WARM_UP - 1]) / (STEPS - WARM_UP)


def by_hand(table: torch.nn.Module, table_optimizers: list[torch.optim.Optimizer], path: str) -> float:
    with h5py.File(path) as file:
        batches = list(
            zip(*(torch.from_numpy(file[name][:]).split(BATCH) for name in ("item", "numbers", "label")), strict=True)
        )
    model = ClickModel({"item": 1}, 4, 128, [64])
    model.embeddings.item = table
    optimizers = [torch.optim.Adam(model.tower.parameters()), *table_optimizers]
    for step, (item, numbers, label) in enumerate(batches):
        if step == WARM_UP:
            start = time.perf_counter()
        torch.nn.functional.binary_cross_entropy_with_logits(model(item=item, numbers=numbers), label).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return (time.perf_counter() - start) / (STEPS - WARM_UP)


def show(name: str, times: dict[str, list[float]], target: str) -> None:
    report(
        name,
        ratios(*times.values()),
        target,
        ", ".join(f"{side} {statistics.median(each) * 1e3:.1f} ms" for side, each in times.items()),
    )


def beside_peers(rows: int = 4_000_000) -> None:
    from peers import FbgemmBag  # here, since other benchmarks use this one without FBGEMM

    stock, path = torch.nn.EmbeddingBag(rows, 128, mode="sum", sparse=True), write_clicks(rows)
    peers = {
        "FBGEMM": functools.partial(by_hand, FbgemmBag(rows, 128, "rowwise_adagrad", 0.02), [], path),
        "a stock sparse table": functools.partial(by_hand, stock, [torch.optim.Adagrad(stock.parameters())], path),
    }
    for threads in (1, 2):
        torch.set_num_threads(threads)
        times = interleaved(peers | {"ours": functools.partial(ours, rows, threads)})
        for peer, target in zip(peers, (">= 1.4", ""), strict=True):
            show(
                f"recsys step/speed beside {peer}, {threads} threads",
                {each: times[each] for each in (peer, "ours")},
                target,
            )


def ten_times_the_rows() -> None:
    for rows in (24_000_000, 2_400_000):
        write_clicks(rows)
    sides = {"24M": lambda: ours(24_000_000), "2.4M": lambda: ours(2_400_000)}
    show("recsys step/time on 24M rows over 2.4M", interleaved(sides, 3, 0), "<= 1.3")


if __name__ == "__main__":
    with_tuned_malloc()
    for name in sys.argv[1:] or ["ten_times_the_rows", "beside_peers"]:
        with scratch():
            globals()[name]()
