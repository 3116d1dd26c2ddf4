"""Encode each section of a document, add up the vectors, and classify the sum."""

import torch
from torch import Tensor, nn


class SectionEncoder(nn.Module):
    """One vector for each section: the mean over its tokens."""

    def __init__(self, name: str) -> None:
        from transformers import AutoModel
        from transformers.utils import logging

        super().__init__()
        logging.disable_progress_bar()
        logging.set_verbosity_error()  # it would list the pre-training head's weights as unused
        self.transformer = AutoModel.from_pretrained(name, dtype=torch.float32)
        if getattr(self.transformer, "pooler", None) is not None:
            self.transformer.pooler = None

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        states = self.transformer(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return (states * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)


class DocumentClassifier(nn.Module):
    def __init__(self, name: str, classes: int, hidden: int = 128) -> None:
        super().__init__()
        self.encoder = SectionEncoder(name)
        self.head = nn.Sequential(
            nn.Linear(self.encoder.transformer.config.hidden_size, hidden), nn.GELU(), nn.Linear(hidden, classes)
        )

    def forward(self, input_ids: Tensor, attention_mask: Tensor, sections: Tensor) -> Tensor:
        """The first two have a row for each section; `sections` counts each document's."""
        vectors = self.encoder(input_ids, attention_mask)
        return self.head(torch.stack([document.sum(0) for document in vectors.split(sections.tolist())]))
