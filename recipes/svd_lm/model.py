"""A causal language model, its loss for each token, and perplexity."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import Metric

IGNORED = -100


def load(name: str) -> nn.Module:
    from transformers import AutoModelForCausalLM
    from transformers.utils import logging

    logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.config.use_cache = False
    return model


def step(model: nn.Module, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Padding comes last in a window, so a causal model needs no mask for it."""
    target = F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)
    logits = model(input_ids=batch["input_ids"], use_cache=False).logits
    losses = F.cross_entropy(logits.flatten(0, 1).float(), target.flatten(), ignore_index=IGNORED, reduction="none")
    return {"loss": losses.sum() / count_tokens(batch), "output": losses.detach().view(target.shape), "target": target}


def count_tokens(batch: Mapping[str, Tensor]) -> int:
    return int((batch["labels"][:, 1:] != IGNORED).sum())


class Perplexity(Metric):
    """e to the mean loss of all predicted tokens."""

    higher_is_better = False
    total: Any
    tokens: Any

    def __init__(self) -> None:
        super().__init__()
        self.add_state("total", torch.zeros((), dtype=torch.float64), "sum")
        self.add_state("tokens", torch.zeros((), dtype=torch.int64), "sum")

    def update(self, losses: Tensor, target: Tensor) -> None:
        self.total += losses.sum()
        self.tokens += (target != IGNORED).sum()

    def compute(self) -> Tensor:
        return (self.total / self.tokens).exp()
