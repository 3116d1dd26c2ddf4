"""Click models with 128-wide tables on Zipf ids, beside stock sparse modules with SGD, their cheapest update."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import torch
import torch.nn.functional as F
from gpu_common import Comparison, by_hand, with_trainkit

from trainkit.recipes.recsys.model import Tower
from trainkit.recipes.recsys.zipf import zipf_ids
from trainkit.tables.cache import slot_bytes

WIDTH, NUMBERS = 128, 13
# The number of distinct values in each categorical column of Kaggle's Criteo data.
CRITEO = (
    *(1460, 583, 10_131_227, 2_202_608, 305, 24, 12_517, 633, 3, 93_145, 5683, 8_351_593, 3194),
    *(27, 14_992, 5_461_306, 10, 5652, 2173, 4, 7_046_547, 18, 15, 286_181, 105, 142_572),
)


@dataclass(frozen=True)
class Clicks:
    card: str
    rows: tuple[int, ...]
    bag: int
    hidden: tuple[int, ...]
    batch: int
    warm_up: int  # long enough to fill the cache
    steps: int

    @property
    def fields(self) -> dict[str, int]:
        return {f"c{index}": rows for index, rows in enumerate(self.rows)}

    @functools.cached_property
    def file(self) -> Path:
        path, generator = Path(f"clicks-{len(self.rows)}-{self.bag}.h5"), np.random.default_rng(0)
        samples = self.batch * (self.warm_up + self.steps)
        with h5py.File(path, "w") as file:
            for name, rows in self.fields.items():
                file[name] = zipf_ids(generator, rows, samples * self.bag).reshape(samples, self.bag)
            file["numbers"] = generator.standard_normal((samples, NUMBERS), np.float32)
            file["label"] = generator.integers(2, size=samples).astype(np.float32)
        return path

    def ours(self, *words: str) -> float:
        categories = ",".join(f"{name}:{rows}" for name, rows in self.fields.items())
        fields = ",".join(f"{name}:{name}" for name in (*self.fields, "numbers", "label"))
        return with_trainkit(
            *("recipe=recsys_large", "simulate={}", "trainer.precision=bf16", "trainer.monitor=val/loss"),
            *(f"model.categories={{{categories}}}", f"model.hidden={list(self.hidden)}", f"model.dim={WIDTH}"),
            *(f"data.train={self.file}", "data.val=null", f"data.fields={{{fields}}}", f"data.batch_size={self.batch}"),
            *words,
            card=self.card,
            warm_up=self.warm_up,
            steps=self.steps,
        )

    def stock(self, home: str) -> float:
        card = self.card
        weights = {name: torch.full((rows, WIDTH), 0.01, device=home) for name, rows in self.fields.items()}
        tables = {
            name: torch.nn.EmbeddingBag.from_pretrained(weight, freeze=False, mode="sum", sparse=True)
            for name, weight in weights.items()
        }
        tower = Tower(len(tables), WIDTH, NUMBERS, self.hidden).to(card)
        optimizers = torch.optim.SGD([each.weight for each in tables.values()]), torch.optim.Adam(tower.parameters())
        with h5py.File(self.file) as file:
            columns = {name: torch.from_numpy(file[name][:]).pin_memory().split(self.batch) for name in file}

        def step(index: int) -> None:
            def field(name: str, device: str) -> torch.Tensor:
                return columns[name][index].to(device, non_blocking=True)

            with torch.autocast(torch.device(card).type, torch.bfloat16):
                vectors = torch.stack([table(field(name, home)).to(card) for name, table in tables.items()], 1)
                logits = tower(vectors, [field("numbers", card)])
                loss = F.binary_cross_entropy_with_logits(logits, field("label", card))
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

        return by_hand(step, card, min(self.warm_up, 10), self.steps)

    def comparison(self, work: str, targets: tuple[str, str, str] = ("", "", "")) -> Comparison:
        cache = sum(self.rows) * slot_bytes("rowwise_adagrad", WIDTH) // 20
        sides = {
            "offloaded, 5% cache": lambda: self.ours("offload.embeddings=weights", f"tables.cache={cache}"),
            "on the card": self.ours,
            "on the CPU": lambda: self.ours("placement.embeddings=cpu"),
            "stock on the card": lambda: self.stock(self.card),
            "stock on the CPU": lambda: self.stock("cpu"),
        }
        ratios = [
            ("offloaded, 5% cache", "on the card", targets[0]),
            ("offloaded, 5% cache", "stock on the CPU", targets[1]),
            ("on the card", "stock on the card", targets[2]),
            ("on the CPU", "stock on the CPU", ""),
        ]
        return Comparison(work, sides, ratios)


def comparisons(card: str, tiny: bool) -> Iterator[Comparison]:
    def clicks(rows: tuple[int, ...], bag: int, hidden: tuple[int, ...]) -> Clicks:
        if tiny:
            return Clicks(card, tuple(min(each, 500) for each in rows[:3]), bag, (8,), batch=16, warm_up=1, steps=1)
        return Clicks(card, rows, bag, hidden, batch=8192, warm_up=100, steps=50)

    yield clicks(CRITEO, 1, (1024, 1024, 512, 256)).comparison("26 Criteo-sized tables", ("0.8", "5", "1.5"))
    yield clicks((24_000_000,), 1, (256,)).comparison("24M rows, single ids")
    yield clicks((24_000_000,), 20, (256,)).comparison("24M rows, bags of 20")
