"""The svd_lm recipe on two cards, pipelined and in turn."""

import functools
from collections.abc import Iterator

import torch
import transformers
from gpu_common import Comparison, with_trainkit
from torch.utils.data import StackDataset

MICRO_BATCHES = 8


def comparisons(card: str, tiny: bool) -> Iterator[Comparison]:
    kind, index = card.split(":")
    if not tiny and torch.cuda.device_count() < 2:
        return
    second = f"{kind}:{(int(index) + 1) % (2 if tiny else torch.cuda.device_count())}"
    config = transformers.GPT2Config(
        **({"n_embd": 24, "n_layer": 2, "vocab_size": 100} if tiny else {}), use_cache=False
    )
    batch, length, warm_up, steps = (MICRO_BATCHES, 8, 1, 1) if tiny else (4 * MICRO_BATCHES, 1024, 2, 8)
    on_second = f"transformer.h.{config.n_layer - 1}", "transformer.ln_f", "lm_head"  # the head is half of the work

    def seconds(is_pipelined: str) -> float:
        torch.manual_seed(0)
        ids = torch.randint(config.vocab_size, (batch * (warm_up + steps), length))
        return with_trainkit(
            *("recipe=svd_lm", "data.reader=null", "data.val=null", f"data.batch_size={batch}"),
            *(f"placement.{path}={second}" for path in on_second),
            *("trainer.precision=bf16", f"trainer.micro_batches={MICRO_BATCHES}", f"parallel.pipeline={is_pipelined}"),
            card=card,
            warm_up=warm_up,
            steps=steps,
            model=transformers.GPT2LMHeadModel(config),
            train=StackDataset(input_ids=ids, labels=ids),
        )

    sides = {"pipelined": functools.partial(seconds, "true"), "in turn": functools.partial(seconds, "false")}
    yield Comparison("svd_lm, GPT-2 on two cards", sides, [("pipelined", "in turn", "1.78 is ideal")])
