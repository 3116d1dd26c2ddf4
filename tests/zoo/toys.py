"""The zoo's models, their data, and what a plain PyTorch loop makes of them."""

import copy
import math
from dataclasses import dataclass

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from zoo import shrinking

BATCH_SIZE, STEPS, LENGTH, LEARNING_RATE = 4, 2, 8, 0.02
_MOST_PARAMETERS = 4_000_000
_IGNORED = -100

# For each head: its class, the architectures that have it, and the share of them to take. The bodies under the last
# four heads are those of the first ones again.
_HEADS = {
    "causal": ("AutoModelForCausalLM", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, 1),
    "masked": ("AutoModelForMaskedLM", modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, 1),
    "seq2seq": ("AutoModelForSeq2SeqLM", modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, 1),
    "image": ("AutoModelForImageClassification", modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES, 1),
    "sequence": (
        "AutoModelForSequenceClassification",
        modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
        12,
    ),
    "token": ("AutoModelForTokenClassification", modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES, 12),
    "span": ("AutoModelForQuestionAnswering", modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES, 12),
    "lora": ("AutoModelForCausalLM", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, 12),
}


class NoToy(Exception):
    """The architecture does not shrink to a model that a plain loop trains, with the same result each time."""


@dataclass(frozen=True)
class Toy:
    model: nn.Module  # untrained
    samples: list[dict[str, torch.Tensor]]
    trained: list[torch.Tensor]  # its parameters after the plain loop

    def gap(self, parameters):
        """How far these are from the plain loop's, as a share of that loop's largest update."""
        return _distance(parameters, self.trained) / _distance(self.model.parameters(), self.trained)


def names():
    return [f"{head}/{kind}" for head, (_, kinds, stride) in _HEADS.items() for kind in sorted(kinds)[::stride]]


def make(name):
    """The toy with a name such as `causal/llama`."""
    head, kind = name.split("/")
    failure = None
    for make_config in shrinking.CONFIG_MAKERS:
        try:
            return _with_reference(_build(head, make_config(kind)), _samples(head))
        except Exception as error:
            failure = failure or error
    raise NoToy(f"{type(failure).__name__}: {failure}")


def _build(head, config):
    from_config = getattr(transformers, _HEADS[head][0]).from_config
    if head == "seq2seq":
        config.decoder_start_token_id = 0
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in from_config(copy.deepcopy(config)).parameters())
    if size > _MOST_PARAMETERS:
        raise NoToy(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = from_config(config).float()
    for module in model.modules():
        if isinstance(module, nn.Dropout):  # some have a rate that no config sets
            module.p = 0.0
    return _with_adapter(model) if head == "lora" else model


def _with_adapter(model):
    import peft

    config = peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(model, config)


def _samples(head):
    """Texts have four lengths, so that the parts of a batch have different numbers of tokens."""
    generator, samples = torch.Generator().manual_seed(1), []
    for index in range(BATCH_SIZE * STEPS):
        label = torch.tensor(index % 3 % 2)
        if head == "image":
            pixels = torch.randn(3, shrinking.IMAGE_SIDE, shrinking.IMAGE_SIDE, generator=generator)
            samples.append({"pixel_values": pixels, "labels": label})
            continue
        ids = torch.randint(4, shrinking.VOCABULARY, (LENGTH,), generator=generator)
        is_padding = torch.arange(LENGTH) >= LENGTH - index % 4
        targets = {
            "sequence": {"labels": label},
            "token": {"labels": (ids % 2).masked_fill(is_padding, _IGNORED)},
            "span": {"start_positions": label, "end_positions": label + 2},
        }.get(head, {"labels": ids.masked_fill(is_padding, _IGNORED)})
        samples.append({"input_ids": ids, "attention_mask": (~is_padding).long(), **targets})
    return samples


def _with_reference(model, samples):
    trained = _plain_loop(model, samples)
    if not 0 < _distance(model.parameters(), trained) < 100:
        raise NoToy("it does not train")
    if _distance(trained, _plain_loop(model, samples)):
        raise NoToy("it draws random numbers")
    return Toy(model, samples, trained)


def _plain_loop(model, samples):
    model = copy.deepcopy(model).train()
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for batch in torch.utils.data.DataLoader(samples, BATCH_SIZE):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    return [parameter.detach() for parameter in model.parameters()]


def _distance(ones, others):
    pairs = [(one.detach().cpu(), other) for one, other in zip(ones, others, strict=True) if other.numel()]
    return max(float((one - other).abs().nan_to_num(math.inf).max()) for one, other in pairs)
