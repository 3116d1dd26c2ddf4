"""A slice of the zoo, with each head and each layout. `make zoo` runs all of it."""

import functools

import pytest

pytest.importorskip("transformers")
pytest.importorskip("peft")

from zoo import toys, trial

SLICE = {
    "causal/opt": ["dp", "scattered"],
    "causal/mixtral": ["offload", "pipeline"],
    "masked/bert": ["scattered"],
    "seq2seq/t5": ["recompute", "pipeline"],
    "image/resnet": ["dp"],
    "sequence/gpt2": ["micro"],
    "token/roberta": ["split"],
    "span/distilbert": ["offload"],
    "lora/llama": ["split"],
}
toy = functools.lru_cache(1)(toys.make)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "layout"), [(name, layout) for name in SLICE for layout in SLICE[name]])
def test_a_toy_trains_as_in_a_plain_loop(name, layout):
    assert trial.judge(toy(name), layout) == trial.Verdict("equal")


def test_a_wrong_result_is_noticed(monkeypatch):
    monkeypatch.setitem(trial.layouts.LAYOUTS, "clipped", lambda _: ["placement=cpu", "trainer.clip_norm=0.1"])
    assert trial.judge(toy("lora/llama"), "clipped").result == "wrong"
