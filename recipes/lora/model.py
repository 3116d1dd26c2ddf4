"""A causal language model with adapters, and a callback that shows what it writes."""

import logging
from typing import Any

import torch
from torch import nn

from trainkit.callback import Callback, Run

log = logging.getLogger(__name__)


def load(name: str, dtype: str = "float32") -> nn.Module:
    """The adapters are float32, whatever the `dtype` of the frozen weights."""
    from transformers import AutoModelForCausalLM
    from transformers.utils import logging

    logging.disable_progress_bar()
    return AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))


def adapt(model: nn.Module, **options: Any) -> nn.Module:
    """`options` are those of peft.LoraConfig."""
    import peft
    from transformers.pytorch_utils import Conv1D

    is_transposed = any(isinstance(each, Conv1D) for each in model.modules())  # as GPT-2's layers are
    config = peft.LoraConfig(**{"task_type": "CAUSAL_LM", "fan_in_fan_out": is_transposed} | options)
    return peft.get_peft_model(model, config)


class Sample(Callback):
    """Prints the likeliest continuation of a prompt at each validation."""

    def __init__(self, tokenizer: str, prompt: str, tokens: int = 30) -> None:
        from transformers import AutoTokenizer

        self._tokenizer, self._tokens = AutoTokenizer.from_pretrained(tokenizer), tokens
        self._prompt = self._tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)

    def on_validate(self, run: Run) -> None:
        model: Any = run.model
        prompt = {name: each.to(model.device) for name, each in self._prompt.items()}
        padding = self._tokenizer.pad_token_id or self._tokenizer.eos_token_id
        ids = model.generate(**prompt, max_new_tokens=self._tokens, do_sample=False, pad_token_id=padding)
        log.info(f"sample: {self._tokenizer.decode(ids[0].tolist(), skip_special_tokens=True)!r}")
