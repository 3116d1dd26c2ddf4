"""A chat model, its replies, and a callback that shows one."""

import functools
import inspect
import logging
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from trainkit.callback import Callback, Run
from trainkit.recipes.chat.data import collate
from trainkit.recipes.chat.records import BadLine, Conversation
from trainkit.recipes.chat.template import Template
from trainkit.recipes.lora import model as lora

log = logging.getLogger(__name__)


def load(name: str, dtype: str = "float32") -> nn.Module:
    """The model as transformers builds it, with `reply` as a method. Its generation stops at the end of a turn."""
    template = Template(name)
    model: Any = lora.load(name, dtype)
    own = model.generation_config.eos_token_id
    own = [own] if isinstance(own, int) else own or []
    model.generation_config.eos_token_id = list(dict.fromkeys([*own, *template.stops])) or None
    model.reply = functools.partial(reply, model, template.tokenizer)
    return model


def reply(model: Any, tokenizer: Any, input_ids: Tensor, lengths: Tensor, room: Tensor) -> dict[str, Any]:
    """The likeliest reply to each prompt, and whether it `ended` by itself within its `room` of tokens."""
    prompts = [ids[:length] for ids, length in zip(input_ids, lengths.tolist(), strict=True)]
    limits = room.tolist()
    # A model without position_ids may read padding as text, and a padded prompt might outgrow the context.
    if "position_ids" in inspect.signature(type(model).forward).parameters and len(set(limits)) == 1:
        replies = _generate(model, prompts, limits[0])
    else:
        replies = [_generate(model, [ids], limit)[0] for ids, limit in zip(prompts, limits, strict=True)]
    stops = model.generation_config.eos_token_id or []
    ends = [next((index for index, token in enumerate(each) if token in stops), None) for each in replies]
    return {
        "output": [tokenizer.decode(each[:end]) for each, end in zip(replies, ends, strict=True)],
        "ended": torch.tensor([end is not None for end in ends]),
    }


def _generate(model: Any, prompts: list[Tensor], tokens: int) -> list[list[int]]:
    input_ids = pad_sequence(prompts, batch_first=True, padding_side="left")
    mask = pad_sequence([torch.ones_like(each) for each in prompts], batch_first=True, padding_side="left")
    ids = model.generate(
        input_ids=input_ids.to(model.device),
        attention_mask=mask.to(model.device),
        max_new_tokens=tokens,
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        no_repeat_ngram_size=0,
        pad_token_id=(model.generation_config.eos_token_id or [0])[0],
    )
    return ids[:, input_ids.shape[1] :].tolist()


class Sample(Callback):
    """Prints the reply to a question at each validation, and at the end of a run that has none."""

    def __init__(self, model: str, prompt: str, tokens: int = 40) -> None:
        self._question, self._has_shown = str(prompt), False
        try:
            ids = Template(model).prompt(Conversation([{"role": "user", "content": self._question}], {}, {}))
        except BadLine as error:
            raise ValueError(f"prompt: {error}") from None
        self._prompt = collate([{"input_ids": ids, "reply_room": tokens}])

    def on_validate(self, run: Run) -> None:
        model: Any = run.model
        log.info(f"sample: {self._question!r} -> {model.reply(**self._prompt)['output'][0]!r}")
        self._has_shown = True

    def on_end(self, run: Run) -> None:
        if not self._has_shown:
            run.model.eval()
            self.on_validate(run)
