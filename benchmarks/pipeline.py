"""Pipelining and offloading in simulated time, which shows the shape of a schedule and not the speed of a card.

    pipeline.py [mlp|llama|tied|deep|memory|offload ...]

The rates are invented. They are slow, so that a tiny model is bound by its arithmetic as a large one would be.
"""

import sys

import torch
from common import quietly, scratch
from torch import nn
from torch.utils.data import StackDataset, TensorDataset

from trainkit.report.text import columns

CARDS, MICRO_BATCHES = 4, 8
RATES = "simulate.rates={flops:1e9,memory:1e10,link:1e9,launch:0}"
COMMON = "simulate.strict=true", RATES, "optimizer={_target_:torch.optim.SGD,lr:0.01}", "data.shuffle=false"
SPLIT = *COMMON, f"simulate.devices={CARDS}", f"trainer.micro_batches={MICRO_BATCHES}"


def mlp(rows: int = 256 * MICRO_BATCHES, width: int = 64) -> tuple[list[str], dict]:
    model = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Dropout(0.1)) for _ in range(16)))
    words = [f"data.batch_size={rows}", "task.loss=torch.nn.MSELoss"]
    return words, {"model": model, "train": TensorDataset(torch.randn(rows, width), torch.randn(rows, width))}


def llama(layers: int, is_tied: bool = False) -> tuple[list[str], dict]:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=layers, tie_word_embeddings=is_tied))
    ids = torch.randint(128, (2 * MICRO_BATCHES, 32))
    samples = StackDataset(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids)
    return [f"data.batch_size={len(ids)}"], {"model": model, "train": samples}


def evenly(layers: str, count: int, *on_last: str) -> list[str]:
    words = [f"placement.{layers}{index}=cuda:{index * CARDS // count}" for index in range(count)]
    return ["placement.default=cuda:0", *words, *(f"placement.{path}=cuda:{CARDS - 1}" for path in on_last)]


def run(make, *words: str) -> dict:
    torch.manual_seed(0)
    own_words, objects = make()
    return quietly(*own_words, *words, **objects)


def speed_up(make, placement: list[str], target: str) -> list[str]:
    in_turn, piped = (run(make, *SPLIT, *placement, f"parallel.pipeline={flag}") for flag in ("false", "true"))
    return [f"{in_turn['simulated_seconds'] / piped['simulated_seconds']:.2f} times as fast as in turn", target]


def activations() -> list[str]:
    """With one micro-batch, the whole forward pass goes first."""
    words = *SPLIT, *evenly("", 16)
    piped, whole = run(mlp, *words, "parallel.pipeline=true"), run(mlp, *words, "trainer.micro_batches=1")
    weights = 4 * (64 * 64 + 64) * 4
    ratio = (piped["peak_bytes"]["sim:0"] - 2 * weights) / (whole["peak_bytes"]["sim:0"] - 2 * weights)
    return [f"{ratio:.2f} of those when all forward passes go first", "0.6"]


def hidden_traffic() -> list[str]:
    """Traffic is hidden as far as the run is no slower than one whose link takes no time."""
    link, words = (
        4e7,
        (*COMMON, "simulate.devices=1", "offload.**=weights", "trainer.micro_batches=8", "trainer.epochs=2"),
    )
    slow, instant = (run(lambda: mlp(1024, 128), *words, f"simulate.rates.link={rate}") for rate in (link, 1e30))
    exposed, traffic = slow["simulated_seconds"] - instant["simulated_seconds"], slow["transfers"]["bytes"] / link
    return [
        f"{1 - exposed / traffic:.0%} hidden, of {traffic / instant['simulated_seconds']:.2f} times the computing time",
        "",
    ]


def llama_case(layers: int, is_tied: bool, target: str) -> list[str]:
    return speed_up(lambda: llama(layers, is_tied), evenly("model.layers.", layers, "model.norm", "lm_head"), target)


CASES = {
    "mlp": ("MLP of 16 layers", lambda: speed_up(mlp, evenly("", 16), "2.8")),
    "llama": ("Llama of 8 layers", lambda: llama_case(8, False, "2.6")),
    "tied": ("Llama of 8 layers, tied", lambda: llama_case(8, True, "2.6")),
    "deep": ("Llama of 32 layers", lambda: llama_case(32, False, "2.4")),
    "memory": ("The first card's activations", activations),
    "offload": ("Traffic of offloaded weights", hidden_traffic),
}


def main(*chosen: str) -> None:
    with scratch():
        rows = [[CASES[name][0], *CASES[name][1]()] for name in chosen or CASES]
    ideal = CARDS * MICRO_BATCHES / (CARDS + MICRO_BATCHES - 1)
    print(f"{CARDS} strict simulated cards and {MICRO_BATCHES} micro-batches, where {ideal:.2f} is ideal.")
    print("Simulated time shows the shape of a schedule, not the speed of a card.")
    print(columns([["case", "result", "target"], *rows]))


if __name__ == "__main__":
    main(*sys.argv[1:])
