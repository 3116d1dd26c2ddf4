import pytest
import torch
from models import seeded
from support import close, logged, on_cpu, plain_loop, plan_of
from torch import nn
from torch.utils.data import StackDataset

import trainkit

T = pytest.importorskip("transformers")
SMALL = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
MODELS = {
    "bert": lambda n: T.BertForMaskedLM(T.BertConfig(vocab_size=50, num_hidden_layers=n, **SMALL)),
    "opt": lambda n: T.OPTForCausalLM(
        T.OPTConfig(vocab_size=50, word_embed_proj_dim=8, num_hidden_layers=n, ffn_dim=16, **SMALL)
    ),
    "gpt2": lambda n: T.GPT2LMHeadModel(T.GPT2Config(vocab_size=50, n_embd=16, n_layer=n, n_head=2)),
    "llama": lambda n: T.LlamaForCausalLM(T.LlamaConfig(vocab_size=50, num_hidden_layers=n, **SMALL)),
    "t5": lambda n: T.T5ForConditionalGeneration(
        T.T5Config(vocab_size=50, d_model=16, d_kv=8, num_layers=n, num_heads=2, d_ff=16, decoder_start_token_id=0)
    ),
    "vit": lambda n: T.ViTForImageClassification(T.ViTConfig(image_size=8, patch_size=4, num_hidden_layers=n, **SMALL)),
}
SGD = ("optimizer={_target_:torch.optim.SGD,lr:0.1}", "data.batch_size=4", "data.shuffle=false", "trainer.log_every=1")


def data(name):
    torch.manual_seed(1)
    if name == "vit":
        return StackDataset(pixel_values=torch.randn(10, 3, 8, 8), labels=torch.randint(2, (10,)))
    ids, mask = torch.randint(3, 50, (10, 7)), torch.arange(7) < torch.randint(2, 8, (10, 1))
    return StackDataset(input_ids=ids, attention_mask=mask.long(), labels=ids.masked_fill(~mask, -100))


def without_dropout(model):
    for module in model.modules():
        vars(module).update(
            {
                name: 0.0
                for name, value in vars(module).items()
                if isinstance(value, float) and (name == "p" or "dropout" in name)
            }
        )
    return model


def stacks(model, depth):
    return [
        path for path, module in model.named_modules() if isinstance(module, nn.ModuleList) and len(module) == depth
    ]


def plainly_trained(name, depth):
    plain = without_dropout(seeded(MODELS[name], depth))
    return plain, plain_loop(
        plain, data(name), [torch.optim.SGD(plain.parameters(), 0.1)], lambda m, batch: m(**batch).loss, 4
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_layers_over_three_devices(cards, name):
    model = without_dropout(seeded(MODELS[name], 4))
    spread = [
        f"placement.{path}.{i}={device}"
        for path in stacks(model, 4)
        for i, device in ((1, "cpu"), (2, cards[1]), (3, cards[1]))
    ]
    run = trainkit.run(*SGD, f"placement={cards[0]}", *spread, model=model, train=data(name))
    close(on_cpu(model), on_cpu(plainly_trained(name, 4)[0]))
    assert all(plan_of(run)["memory"][card]["activations"] for card in cards)


@pytest.mark.parametrize("name", ["bert", "gpt2", "t5"])
def test_micro_batches_are_weighted_by_tokens(name):
    model = without_dropout(seeded(MODELS[name], 2))
    run = trainkit.run(*SGD, "trainer.micro_batches=3", "placement=cpu", model=model, train=data(name))
    plain, losses = plainly_trained(name, 2)
    assert logged(run, "train/loss") == pytest.approx(losses, abs=1e-5)
    close(on_cpu(model), on_cpu(plain))


@pytest.mark.parametrize("name", ["opt", "gpt2", "llama"])
def test_a_split_decoder_crosses_once_each_way(counters, name):
    traffic = []
    for depth in (4, 12):
        model = MODELS[name](depth)
        second = {f"{path}.{i}": "sim:1" for path in stacks(model, depth) for i in range(depth // 2, depth)}
        trainkit.place(model, {"default": "sim:0", **second})(**data(name)[:4])
        traffic.append((counters.copies["sim:0", "sim:1"], counters.copies["sim:1", "sim:0"]))
    assert traffic[0] == traffic[1] and traffic[0][0] <= 5 and traffic[0][1] <= 1  # the state, its mask and positions


def test_generating_with_a_cache(cards):
    plain, prompt = seeded(MODELS["llama"], 4).eval(), torch.tensor([[5, 6, 7]])
    split = trainkit.place(seeded(MODELS["llama"], 4).eval(), {"default": cards[0], "model.layers.[23]": cards[1]})
    assert (
        split.generate(prompt.to(cards[0]), max_new_tokens=4).tolist()
        == plain.generate(prompt, max_new_tokens=4).tolist()
    )


@pytest.mark.parametrize("name", ["opt", "gpt2"])
def test_svd_surgery_then_a_split(cards, name):
    from trainkit.recipes.svd_lm.factor import low_rank

    whole, batch = seeded(MODELS[name], 2).eval(), data(name)[:4]
    close(low_rank(seeded(MODELS[name], 2), 1.0).eval()(**batch).logits, whole(**batch).logits)
    model, plain = (without_dropout(seeded(MODELS[name], 2)), low_rank(without_dropout(seeded(MODELS[name], 2)), 0.5))
    surgery = "transforms=[{_target_:trainkit.recipes.svd_lm.factor.low_rank,ratio:0.5}]"
    trainkit.run(
        *SGD,
        surgery,
        f"placement={cards[0]}",
        f"placement.{stacks(model, 2)[0]}.1={cards[1]}",
        model=model,
        train=data(name),
    )
    plain_loop(plain, data(name), [torch.optim.SGD(plain.parameters(), 0.1)], lambda m, batch: m(**batch).loss, 4)
    close(on_cpu(model), on_cpu(plain))
    assert model.lm_head.weight is model.get_input_embeddings().weight


def test_data_parallel_bert():
    model = without_dropout(seeded(MODELS["bert"], 2))
    run = trainkit.run(*SGD, "parallel.mode=dp", "simulate.devices=2", model=model, train=data("bert"))
    assert (
        plan_of(run)["modules"]["bert"]["parallel"] == "dp"
        and "such as a loss" in plan_of(run)["modules"][""]["reason"]
    )
    close(on_cpu(model), on_cpu(plainly_trained("bert", 2)[0]))
