"""An epoch of recsys, beside the same model in Lightning: written the usual way, and with care."""

import csv
import functools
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


class Usual(lightning.LightningModule):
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


class Sparse(Usual):
    """Sparse gradients, and an optimizer that touches only their rows."""

    def __init__(self, sizes: dict[str, int]) -> None:
        super().__init__(sizes)
        self.automatic_optimization = False
        for table in self.model.embeddings.children():
            table.sparse = True

    def training_step(self, batch: list[torch.Tensor], index: int) -> None:
        self.manual_backward(super().training_step(batch, index))
        for optimizer in self.optimizers(use_pl_optimizer=False):
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        tables, tower = self.model.embeddings.parameters(), self.model.tower.parameters()
        return [torch.optim.Adagrad(tables, 0.02), torch.optim.Adam(tower, 3e-3, fused=True)]


class Fused(Usual):
    """The tables are small, so a fused dense step may well be the quicker."""

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 3e-3, fused=True)


def theirs(make: type[Usual]) -> float:
    module = make({name: len(words) + 1 for name, words in vocabularies.items()})
    batches = torch.randperm(len(train)).split(1024)
    loader = DataLoader(train, 1024, shuffle=True) if make is Usual else DataLoader(train, None, sampler=batches)
    trainer = lightning.Trainer(
        max_epochs=1,
        accelerator="cpu",
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, loader)
    scores[make.__name__] = binary_auroc(module(*val.tensors[:2]).sigmoid(), val.tensors[2].long()).item()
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
        peers = {make.__name__: functools.partial(theirs, make) for make in (Usual, Sparse, Fused)}
        times = interleaved(peers | {"ours": ours}, 9)
    medians = {name: statistics.median(each) for name, each in times.items()}
    for kind, peer in {"careful": min("Sparse", "Fused", key=medians.get), "usual": "Usual"}.items():
        detail = ", ".join(f"{name} {medians[name]:.2f} s at AUC {scores[name]:.3f}" for name in (peer, "ours"))
        report(f"recsys epoch/speed beside {kind} Lightning", ratios(times[peer], times["ours"]), detail=detail)
