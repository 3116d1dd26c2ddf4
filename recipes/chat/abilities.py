"""What an architecture can do with a batch, found by trying it on a miniature with random weights."""

import contextlib
import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_MOST_PARAMETERS = 100_000_000  # of a miniature; some architectures name their sizes otherwise, and do not shrink
_SIZES = {
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "vocab_size": 32,
    "intermediate_size": 8,
    "intermediate_size_mlp": 8,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
    "n_inner": 8,
    "ffn_dim": 8,
    "sliding_window": 4,
    "attention_chunk_size": 4,
    "pad_token_id": 0,
}


class Abilities(NamedTuple):
    context: int | None  # the most tokens that it takes
    packs: bool  # conversations in one row do not affect each other, if position_ids restart at each
    picks_logits: bool  # logits_to_keep may be a boolean mask


def abilities_of(name: str) -> Abilities:
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(name)
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    return Abilities(context if context and context > 0 else None, *_tried(json.dumps(config.to_dict(), default=str)))


@functools.cache
def _tried(config: str) -> tuple[bool, bool]:
    """Whatever fails counts as something that the model cannot do, which costs only speed."""
    with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = _miniature(json.loads(config))
        first, second = torch.arange(3, 10)[None], torch.arange(10, 19)[None]
        alone = torch.cat([model(input_ids=each, use_cache=False).logits for each in (first, second)], dim=1)[0]

        def packed() -> Tensor:
            row, positions = torch.cat([first, second], dim=1), torch.cat([torch.arange(7), torch.arange(9)])
            return model(input_ids=row.repeat(2, 1), position_ids=positions.repeat(2, 1), use_cache=False).logits[1]

        def picked() -> Tensor:
            return model(input_ids=first, logits_to_keep=first > 7, use_cache=False).logits

        return _gives(packed, alone), _gives(picked, alone[5:7])
    return False, False


def _gives(compute: Callable[[], Tensor], expected: Tensor) -> bool:
    with contextlib.suppress(Exception):
        found = compute()
        return found.shape == expected.shape and bool((found - expected).abs().max() < 1e-3 * expected.std())
    return False


def _miniature(settings: dict[str, Any]) -> nn.Module:
    """The model with all of its layers, each as narrow as one attention head."""
    from transformers import AutoConfig, AutoModelForCausalLM

    settings.pop("quantization_config", None)
    config = AutoConfig.for_model(**settings)
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        _shrink(part)
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > _MOST_PARAMETERS:
            raise ValueError("the model did not shrink")
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for weight in model.parameters():  # a small or zero initial weight would hide a path between tokens
        weight.add_(torch.randn_like(weight), alpha=weight.shape[-1] ** -0.5 if weight.dim() > 1 else 0.1)
    return model.eval()


def _shrink(config: Any) -> None:
    heads = getattr(config, "num_attention_heads", None)
    width = getattr(config, "head_dim", None) or (config.hidden_size // heads if heads else 16)
    for name, size in (_SIZES | {"hidden_size": width}).items():
        if getattr(config, name, None):
            with contextlib.suppress(AttributeError):  # it follows from the others
                setattr(config, name, size)
