"""A host table and a tower on a card, beside the loop that people write by hand. `gpu.py sim:0` only rehearses it."""

import sys
import time

import h5py
import torch
import torch.nn.functional as F
from common import interleaved, quietly, ratios, report, scratch, with_tuned_malloc

from trainkit.recipes.recsys.model import Tower
from trainkit.recipes.recsys.zipf import generate

ROWS, BATCH, STEPS = 4_000_000, 8192, 60


def by_hand(device: str) -> float:
    with h5py.File(generate(ROWS, BATCH * STEPS) / "clicks.h5") as file:
        batches = list(
            zip(*(torch.from_numpy(file[name][:]).split(BATCH) for name in ("item", "numbers", "label")), strict=True)
        )
    table = torch.nn.EmbeddingBag(ROWS, 128, mode="sum", sparse=True, _weight=torch.full((ROWS, 128), 0.01))
    tower = Tower(1, 128, 4, [256]).to(device)
    optimizers = torch.optim.Adagrad(table.parameters(), 0.02), torch.optim.Adam(tower.parameters())
    for step, (item, numbers, label) in enumerate(batches):
        if step == 1:
            start = time.perf_counter()
        logits = tower(table(item[:, None]).to(device)[:, None], [numbers.to(device)])
        F.binary_cross_entropy_with_logits(logits, label.to(device)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.get_device_module(device).synchronize()
    return BATCH * (STEPS - 1) / (time.perf_counter() - start)


def ours(device: str) -> float:
    words = (
        "recipe=recsys_large",
        "simulate={}",
        f"placement={{default:{device},embeddings:cpu}}",
        f"model.categories.item={ROWS}",
    )
    return quietly(*words, "tables.optimizer=adagrad", f"data.train.samples={BATCH * STEPS}", "data.val=null")[
        "samples_per_second"
    ]


if __name__ == "__main__":
    with_tuned_malloc()
    card = sys.argv[1] if sys.argv[1:] else "cuda:0"
    if card.startswith("cuda") and not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA card.")
    with scratch():
        speeds = interleaved(
            {"ours": lambda: ours(card), "by hand": lambda: by_hand(card)},
            *((5, 1) if card.startswith("cuda") else (1, 0)),
        )
    if card.startswith("cuda"):
        report(
            "gpu/speed beside a hand-written loop", ratios(*speeds.values()), detail=torch.cuda.get_device_name(card)
        )
    else:
        print("Both sides ran. Times on a simulated device say nothing of a card's, so none is given.")
