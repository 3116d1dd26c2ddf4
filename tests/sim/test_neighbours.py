"""The simulator beside other libraries and real cards, and machines with too few of those."""

import pytest
import torch
from models import mlp
from support import refusal

import trainkit
from trainkit.base import devices
from trainkit.base.world import World
from trainkit.config.schema import ParallelConfig, SimulateConfig
from trainkit.errors import TrainkitError


@pytest.fixture
def one_real_card(monkeypatch):
    monkeypatch.setattr(devices, "_real_accelerators", lambda: ("cuda", 1))
    monkeypatch.setattr(devices, "_identities", lambda pool: [str(card) for card in pool])


def test_other_code_does_not_take_the_simulator_for_the_accelerator(counters):
    assert not torch.accelerator.is_available()


def test_an_adapter_loads_on_the_host(counters):
    peft = pytest.importorskip("peft")
    saved = peft.get_peft_model(mlp(), peft.LoraConfig(target_modules=["0"], init_lora_weights=False))
    saved.save_pretrained("adapter")
    loaded = peft.PeftModel.from_pretrained(mlp(), "adapter")
    torch.testing.assert_close(peft.get_peft_model_state_dict(loaded), peft.get_peft_model_state_dict(saved))


@pytest.mark.parametrize("placement", ["auto", "cuda:0"])
def test_a_real_card_is_refused_after_the_simulator(counters, one_real_card, placement):
    assert "has used simulated cards" in refusal(f"placement={placement}", model=mlp())


def test_a_map_that_names_a_simulated_card_leaves_the_real_one_alone(counters, one_real_card):
    model = trainkit.place(mlp(), {"0": "sim:0"})
    assert {weight.device.type for weight in model.parameters()} == {"sim", "cpu"}


def test_a_plan_goes_on_simulating(counters, one_real_card):
    assert devices.for_planning({"default": "cuda:0"}, SimulateConfig()).devices == 1


class TwoOnOneHost(World):
    def among(self, _):
        return 0, 2


@pytest.fixture
def survey_of_two(one_real_card, monkeypatch):
    monkeypatch.setattr(devices, "simulator", lambda: None)
    return lambda placement: devices.survey(placement, None, ParallelConfig(mode="ddp"), TwoOnOneHost(size=2))


def test_processes_that_outnumber_the_cards_use_the_cpu(survey_of_two):
    assert survey_of_two({"embeddings": "cpu"}).own == ()


def test_processes_that_outnumber_the_cards_cannot_name_one(survey_of_two):
    with pytest.raises(TrainkitError, match="only 1 accelerators"):
        survey_of_two({"tower": "gpu:0"})
