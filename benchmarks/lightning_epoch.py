"""An epoch of recsys, beside the same model written the usual way in Lightning."""

import csv
import gzip
import statistics
import time

import lightning
import torch
from common import HERE, interleaved, quietly, ratios, report, scratch, with_tuned_malloc
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.functional.classification import binary_auroc

from trainkit.recipes.recsys.model import ClickModel

CATEGORIES, NUMBERS = ("household", "product", "category"), ("times_bought", "weeks_since", "unit_spend")
scores: dict[str, float] = {}


def load(name: str, vocabularies: dict[str, dict[str, int]]) -> TensorDataset:
    with gzip.open(HERE.parent / f"recipes/recsys/groceries/{name}.csv.gz", "rt") as file:
        rows = list(csv.DictReader(file))
    for column in CATEGORIES:
        vocabularies.setdefault(column, {word: code for code, word in enumerate(sorted({row[column] for row in rows}))})
    ids = torch.tensor(
        [[vocabularies[each].get(row[each], len(vocabularies[each])) for each in CATEGORIES] for row in rows]
    )
    numbers = torch.tensor([[float(row[each]) for each in NUMBERS] for row in rows])
    return TensorDataset(ids, numbers, torch.tensor([float(row["bought_again"]) for row in rows]))


class Module(lightning.LightningModule):
    def __init__(self, sizes: dict[str, int]) -> None:
        super().__init__()
        self.model = ClickModel(sizes, len(NUMBERS))
        for weight in self.model.embeddings.parameters():
            torch.nn.init.uniform_(weight, -0.01, 0.01)

    def forward(self, ids: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        return self.model(numbers=numbers, **dict(zip(CATEGORIES, ids.T, strict=True)))

    def training_step(self, batch: list[torch.Tensor], _: int) -> torch.Tensor:
        self.log("train/loss", loss := torch.nn.functional.binary_cross_entropy_with_logits(self(*batch[:2]), batch[2]))
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 3e-3)

    def on_train_epoch_start(self) -> None:
        self.started = time.perf_counter()

    def on_train_epoch_end(self) -> None:
        self.took = time.perf_counter() - self.started


def theirs() -> float:
    module = Module({name: len(words) + 1 for name, words in vocabularies.items()})
    trainer = lightning.Trainer(
        max_epochs=1,
        accelerator="cpu",
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, DataLoader(train, 1024, shuffle=True))
    scores["Lightning"] = binary_auroc(module(*val.tensors[:2]).sigmoid(), val.tensors[2].long()).item()
    return module.took


def ours() -> float:
    summary = quietly("recipe=recsys", "trainer.epochs=1")
    scores["ours"] = summary["metrics"]["val/auc"]
    return summary["samples"] / summary["samples_per_second"]


if __name__ == "__main__":
    with_tuned_malloc()
    vocabularies: dict[str, dict[str, int]] = {}
    train, val = load("train", vocabularies), load("val", vocabularies)
    with scratch():
        times = interleaved({"Lightning": theirs, "ours": ours})
    detail = ", ".join(
        f"{name} {statistics.median(each):.2f} s at AUC {scores[name]:.3f}" for name, each in times.items()
    )
    report("recsys epoch/speed beside Lightning", ratios(*times.values()), detail=detail)
