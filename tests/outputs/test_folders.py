"""A folder for transformers or peft gives the trained model's outputs, or is refused."""

import pytest
import torch
from models import seeded
from support import close, refusal
from torch import nn

import trainkit

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
IDS = torch.randint(20, (8, 5), generator=torch.Generator().manual_seed(0))


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, tie_word_embeddings=True, **sizes))


def adapted(**options):
    return peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM", r=2, **options))


def export_after_training(model, kind):
    data = torch.utils.data.StackDataset(input_ids=IDS, labels=IDS)
    trainkit.run("optimizer.lr=0.1", "trainer.epochs=3", "hydra.run.dir=run", model=model, train=data)
    return "from_run=run", "command=export", f"export.format={kind}", "output=folder"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    ],
)
def test_an_adapter_on_a_tied_weight_is_merged_into_that_one_alone(options):
    model = seeded(adapted, **options)
    trainkit.run(*export_after_training(model, "pretrained"), model=seeded(adapted, **options))
    close(transformers.AutoModelForCausalLM.from_pretrained("folder")(IDS).logits, model(IDS).logits, 1e-4)


def test_an_adapter_is_refused_if_its_base_was_trained_too():
    model = seeded(adapted)
    model.base_model.model.model.norm.requires_grad_()
    assert "norm.weight" in refusal(*export_after_training(model, "adapter"), model=seeded(adapted))


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.scale = llama(), nn.Parameter(torch.ones(()))

    def forward(self, input_ids, labels):
        return self.body(input_ids, labels=labels).loss * self.scale


def test_a_folder_is_refused_if_weights_outside_it_were_trained():
    assert "would lack scale" in refusal(*export_after_training(Scaled(), "pretrained"), model=Scaled())
