"""The whole recsys step through trainkit.run: beside the same model on FBGEMM, and on a table ten times as long."""

import statistics
import time

import h5py
import numpy as np
import torch
from common import interleaved, quietly, ratios, report, scratch, with_tuned_malloc
from peers import FbgemmBag

from trainkit.recipes.recsys.model import ClickModel
from trainkit.recipes.recsys.zipf import zipf_ids

BATCH, BAG, STEPS = 8192, 20, 40


class Done(Exception):
    """Ends a run before its checkpoint, which is not being timed."""


class Timer:
    def on_step(self, run) -> None:
        if run.step == 5:
            self.start = time.perf_counter()
        if run.step == STEPS:
            raise Done((time.perf_counter() - self.start) / (STEPS - 5))


def write_clicks(rows: int) -> str:
    generator, count = np.random.default_rng(0), BATCH * STEPS
    with h5py.File(f"{rows}.h5", "w") as file:
        file["item"] = zipf_ids(generator, rows, count * BAG).reshape(count, BAG)
        file["numbers"] = generator.random((count, 4), np.float32)
        file["label"] = generator.integers(2, size=count).astype("f4")
    return f"{rows}.h5"


def ours(rows: int) -> float:
    words = (
        "recipe=recsys_large",
        "simulate.devices=0",
        "placement=cpu",
        f"model.categories.item={rows}",
        "model.hidden=[64]",
    )
    try:
        quietly(*words, f"data.train={rows}.h5", "data.val=null", "callbacks.timer=__main__.Timer")
    except Done as done:
        return done.args[0]
    raise AssertionError("the run was too short")


def on_fbgemm(table: FbgemmBag, path: str) -> float:
    with h5py.File(path) as file:
        batches = list(
            zip(*(torch.from_numpy(file[name][:]).split(BATCH) for name in ("item", "numbers", "label")), strict=True)
        )
    model = ClickModel({"item": 1}, 4, 128, [64])
    model.embeddings.item = table
    optimizer = torch.optim.Adam(model.tower.parameters())
    for step, (item, numbers, label) in enumerate(batches):
        if step == 5:
            start = time.perf_counter()
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(model(item=item, numbers=numbers), label).backward()
        optimizer.step()
    return (time.perf_counter() - start) / (STEPS - 5)


def show(name: str, times: dict[str, list[float]], target: str) -> None:
    report(
        name,
        ratios(*times.values()),
        target,
        ", ".join(f"{side} {statistics.median(each) * 1e3:.1f} ms" for side, each in times.items()),
    )


if __name__ == "__main__":
    with_tuned_malloc()
    with scratch():
        paths = {rows: write_clicks(rows) for rows in (2_400_000, 4_000_000, 24_000_000)}
        peer = FbgemmBag(4_000_000, 128, "rowwise_adagrad", 0.02)
        for threads in (1, 2):
            torch.set_num_threads(threads)
            sides = {"FBGEMM": lambda: on_fbgemm(peer, paths[4_000_000]), "ours": lambda: ours(4_000_000)}
            show(f"recsys step/speed beside FBGEMM, {threads} threads", interleaved(sides, 3), ">= 1.4")
        peer = None
        show(
            "recsys step/time on 24M rows over 2.4M",
            interleaved({"24M": lambda: ours(24_000_000), "2.4M": lambda: ours(2_400_000)}, 3, 0),
            "<= 1.3",
        )
