"""Building a model under sharding: what each process holds meanwhile, and the chat recipe."""

import copy
import errno
import os
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from models import seeded
from support import DDP, SGD, close, weights
from test_chat import lopsided, make_model, recipe, write
from torch import nn

import trainkit
from trainkit.base import memory
from trainkit.sharding.deferred import Deferred
from trainkit.sharding.scratch import Scratch


def pretrained(kind):
    """With a new head, and for a language model with a tie and adapters."""
    if kind == "classifier":
        return transformers.AutoModelForSequenceClassification.from_pretrained(
            "model", dtype=torch.float32, num_labels=70
        )
    model = transformers.AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))


def tokens():
    return [{"input_ids": torch.arange(1, 5) + start} for start in range(8)]


def squared_logits(model, batch):
    if not dist.is_initialized():  # in a probe
        note_memory(model)
    return model(**batch).logits.square().mean()


def note_memory(model):
    with open("held", "a") as file:
        large = [each for each in model.parameters() if each.nbytes >= 2 << 20]
        print(sum(map(memory.resident, large)) / sum(each.nbytes for each in large), file=file)


@pytest.mark.parametrize(
    ("architecture", "dtype", "kind"), [("mixtral", torch.bfloat16, "lm"), ("llama", torch.float32, "classifier")]
)
def test_no_process_holds_a_pretrained_model(architecture, dtype, kind, two_ranks):
    sizes = {"hidden_size": 256, "intermediate_size": 2048, "num_attention_heads": 8, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(
        architecture, vocab_size=128, num_local_experts=2, pad_token_id=0, tie_word_embeddings=True, **sizes
    )
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained("model", max_shard_size="5MB")
    words = (
        *(*SGD, "optimizer.lr=0", f"model={{_target_:test_pretrained.pretrained,kind:{kind}}}", "task.weight=rows"),
        *("data.train={_target_:test_pretrained.tokens}", "task.step=test_pretrained.squared_logits", *DDP),
        *("transforms=[{_target_:test_pretrained.note_memory}]", "parallel.shard=auto", "hydra.run.dir=run"),
    )
    two_ranks(lambda: trainkit.run(*words))
    run = two_ranks(lambda: trainkit.run(*words, "checkpoint.load=auto", "trainer.epochs=2"))
    assert max(map(float, Path("held").read_text().split())) < 0.1
    close(weights(run), seeded(lambda: pretrained(kind)).state_dict(), 0)


class Reads(nn.Module):
    """Its constructor keeps, outside any tensor, what it has read of its weights and drawn after them."""

    def __init__(self, changes_its_file=False):
        super().__init__()
        self.first = nn.Linear(1024, 1024)
        self.copied, self.converted = copy.deepcopy(self.first), nn.Linear(1024, 1024).double()
        nn.init.trunc_normal_(self.first.weight)
        self.first.weight.data[0] = 0
        self.seen = [each.weight.sum().item() for each in self.children()], torch.randperm(9).tolist()
        self.numbers = nn.Linear(200, 200).weight.detach().numpy().tolist(), nn.Linear(200, 200).weight[3].tolist()
        array, mapped = np.ones((200, 200)), torch.load("ones.pt", mmap=True)
        self.kept = [nn.Linear(200, 200).weight.data.double(), torch.from_numpy(array).float(), mapped.double()]
        array += 1
        if changes_its_file:
            mapped += 1


def built_by(builder, *arguments):
    torch.save(torch.ones(200, 200), "ones.pt")
    with builder.building():
        builder.finish(model := seeded(Reads, *arguments))
    return model


@pytest.mark.parametrize("builder", [Deferred, lambda: Scratch(Path())], ids=["others", "first"])
def test_a_constructor_sees_true_values(builder):
    found, expected = built_by(builder()), seeded(Reads)
    assert (found.seen, found.numbers) == (expected.seen, expected.numbers)
    close(found.kept, expected.kept, 0)
    assert memory.resident(found.copied.weight) < found.copied.weight.nbytes / 10
    close(built_by(builder(), True).kept, expected.kept, 0)


def test_the_first_process_needs_no_room_on_the_disk(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    close(built_by(Scratch(Path())).state_dict(), seeded(Reads).state_dict(), 0)


@pytest.mark.parametrize("words", [(), ("transforms=[]",)], ids=["LoRA", "all weights"])
def test_the_chat_recipe_with_validation_and_a_sample(words, two_ranks):
    write(lopsided(21))
    words = recipe(make_model("tiny"), "optimizer={_target_:torch.optim.SGD,lr:0.1}", "trainer.max_steps=3", *words)
    sharding = *DDP, "parallel.shard=auto", "parallel.shard_size=2"
    found, expected = two_ranks(lambda: trainkit.run(*words, *sharding)), trainkit.run(*words)
    close((weights(found), found["metrics"]["val/loss"]), (weights(expected), expected["metrics"]["val/loss"]))
    for name, run in ("found", found), ("expected", expected):
        trainkit.run(f"from_run={run['folder']}", "command=export", "export.format=pretrained", f"output={name}")
    close(*(transformers.AutoModelForCausalLM.from_pretrained(name).state_dict() for name in ("found", "expected")))
