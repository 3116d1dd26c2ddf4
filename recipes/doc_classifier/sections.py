"""Cutting a batch of documents into sections."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


class Sections:
    """A collate function. Every token of a document is in one of its sections, of at most `length` tokens."""

    def __init__(self, tokenizer: str, length: int = 128) -> None:
        from transformers import AutoTokenizer

        self.tokenizer, self.length = AutoTokenizer.from_pretrained(tokenizer), length

    def __call__(self, documents: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        options = {"max_length": self.length, "truncation": True, "padding": True, "return_overflowing_tokens": True}
        encoded = self.tokenizer([each["text"] for each in documents], **options)
        batch = {name: torch.tensor(encoded[name]) for name in ("input_ids", "attention_mask")}
        batch["sections"] = torch.tensor(encoded["overflow_to_sample_mapping"]).bincount()
        if "label" in documents[0]:
            batch["label"] = torch.stack([each["label"] for each in documents])
        return batch
