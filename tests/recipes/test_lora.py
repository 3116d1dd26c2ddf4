"""The lora recipe and the folders that it exports, loaded by peft and transformers alone."""

import gzip
import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel
from support import DDP, close, logged, refusal, warnings_of, weights
from transformers import AutoModelForCausalLM, AutoTokenizer

import trainkit

pytestmark = pytest.mark.slow

IDS = torch.arange(10, 20)[None]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A Llama of random weights, with distilgpt2's tokenizer."""
    try:
        tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    except OSError:
        pytest.skip("needs distilgpt2 from the Hugging Face hub")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    for each in (model, tokenizer):
        each.save_pretrained(folder := tmp_path_factory.getbasetemp() / "llama")
    return (
        "recipe=lora",
        f"model.name={folder}",
        "data.train.characters=1500",
        "data.reader.window=16",
        "trainer.max_steps=4",
    )


def size_of(folder):
    return sum(each.stat().st_size for each in Path(folder).rglob("*"))


def test_distilgpt2_learns_and_its_adapter_loads_in_peft(tiny):
    words = "recipe=lora", "data.train.characters=4000", "data.reader.window=32", "trainer.max_steps=6"
    before = trainkit.run(*words, "command=evaluate")["metrics"]["val/perplexity"]
    run = trainkit.run(*words, "trainer.val_every=3", "hydra.run.dir=run")
    assert logged(run, "val/perplexity")[-1] < 0.95 * before
    assert Path("run/trainkit.log").read_text().count("sample: 'The statement") == 2
    assert size_of("run/checkpoints/step-00000006") < 30e6
    trainkit.run("from_run=run", "command=export", "export.format=adapter", "output=adapter")
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), "adapter", torch_device="cpu"
    )
    close(model.state_dict(), weights(run), 0)


def test_layouts_exports_and_starting_from_an_adapter(tiny, two_ranks):
    run = trainkit.run(*tiny, "hydra.run.dir=run")
    split = trainkit.run(*tiny, "simulate.devices=2", "placement.default=sim:0", "placement.**.layers.1=sim:1")
    for other in (split, two_ranks(lambda: trainkit.run(*tiny, *DDP))):
        close(weights(other), weights(run), 1e-4)
    for kind in ("adapter", "pretrained"):
        trainkit.run("from_run=run", "command=export", f"export.format={kind}", f"output={kind}")
    base = AutoModelForCausalLM.from_pretrained(
        json.loads(Path("adapter/adapter_config.json").read_text())["base_model_name_or_path"]
    )
    untrained, adapted = base(IDS).logits, PeftModel.from_pretrained(base, "adapter", torch_device="cpu")(IDS).logits
    assert not torch.allclose(adapted, untrained, atol=1e-4)
    close(AutoModelForCausalLM.from_pretrained("pretrained")(IDS).logits, adapted)
    assert AutoTokenizer.from_pretrained("pretrained")("The")["input_ids"] == [464]

    again = trainkit.run(*tiny, "command=evaluate", "checkpoint.weights=adapter")["metrics"]
    assert math.isclose(again["val/loss"], logged(run, "val/loss")[-1], rel_tol=1e-6)
    assert "lora_alpha was 16 and is 4" in refusal(*tiny, "checkpoint.weights=adapter", "transforms.0.lora_alpha=4")
    other = *tiny, "transforms.0.lora_alpha=4", "checkpoint.load=run"
    assert "lora_alpha was 16 and is 4" in refusal(*other, "command=export", "export.format=adapter", "output=other")
    assert "lora_alpha was 16 and is 4" in refusal(*other, "command=evaluate")
    meant = trainkit.run("from_run=run", "transforms.0.lora_alpha=4", "command=evaluate")
    assert "lora_alpha was 16 and is 4" in warnings_of(meant)
    assert "no place for" in refusal(*tiny, "checkpoint.weights=adapter", "transforms.0.target_modules=[q_proj]")
    assert "would be overwritten" in refusal(
        "from_run=run", "command=export", "export.format=adapter", "output=adapter"
    )


def test_a_model_after_surgery_is_not_exported_as_a_stock_one(tiny):
    trainkit.run("recipe=svd_lm", *tiny[1:], "hydra.run.dir=run")
    export = "from_run=run", "command=export", "output=folder"
    assert "no longer a stock LlamaForCausalLM" in refusal(*export, "export.format=pretrained")
    assert "needs one peft model" in refusal(*export, "export.format=adapter")
    assert not Path("folder").exists()


CHAT = {"messages": [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]}
RECORDS = {
    "chats.jsonl": (json.dumps(CHAT).encode(), "holds conversations"),
    "chats.txt": (b"\xef\xbb\xbf\n" + json.dumps(CHAT).encode(), "holds conversations"),
    "chats": (json.dumps(CHAT["messages"]).encode(), "holds conversations"),
    "chats.jsonl.gz": (gzip.compress(json.dumps(CHAT).encode()), "holds conversations"),
    "tasks.json": (json.dumps([{"instruction": "Add", "output": "3"}], indent=2).encode(), "holds conversations"),
    "pages.jsonl": (b'{"text": "Once upon a time"}', "holds records"),
    "pairs.csv": (b"asked,answered\nHello,Good day\n", "holds records"),
}


@pytest.mark.parametrize("name", RECORDS)
def test_records_are_not_learnt_as_text(name):
    Path("data").mkdir()
    Path("data/a.txt").write_text("Plain text comes first.")
    Path("data", name).write_bytes(RECORDS[name][0])
    assert f"data/{name} {RECORDS[name][1]}" in refusal("recipe=lora", "model.name=./unused", "data.train=data")


def test_text_that_quotes_json_is_still_text(tiny):
    Path("manual.txt").write_text(f"[1] Send {json.dumps(CHAT)} to the server.\n" * 4)
    assert trainkit.run(*tiny[:2], *tiny[3:], "data.train=manual.txt", "callbacks.sample=null")["steps"] == 4
