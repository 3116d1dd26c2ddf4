"""Text files as windows of tokens."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import Dataset

from trainkit.recipes.generated import once
from trainkit.recipes.svd_lm.model import IGNORED


class Windows(Dataset[dict[str, Tensor]]):
    """The files, joined by a blank line, in windows that don't overlap. The last is padded."""

    def __init__(self, files: Sequence[str], tokenizer: str, window: int = 128) -> None:
        from transformers import AutoConfig, AutoTokenizer

        longest = getattr(AutoConfig.from_pretrained(tokenizer), "max_position_embeddings", None) or window
        if not 2 <= window <= longest:
            raise ValueError(f"window is {window}, but must be from 2 to {longest} for this model")
        text = "\n\n".join(Path(file).read_text("utf-8-sig") for file in files)
        tokens = AutoTokenizer.from_pretrained(tokenizer)(text, verbose=False)["input_ids"]
        self.windows = [each for each in torch.tensor(tokens).split(window) if len(each) > 1]
        self.window = window

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        labels = torch.nn.functional.pad(
            self.windows[index], (0, self.window - len(self.windows[index])), value=IGNORED
        )
        return {"input_ids": labels.clamp(min=0), "labels": labels}


def sample(characters: int = 40_000) -> Path:
    """The start of the language reference that comes with Python."""
    from pydoc_data.topics import topics

    def write(folder: Path) -> None:
        (folder / "reference.txt").write_text("\n\n".join(topics.values())[:characters], "utf-8")

    return once(f"python-reference-{characters}", "real text, copied from the language reference inside Python", write)
