import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from models import CLICKS
from support import cli, plan_of, refusal

import trainkit
from trainkit.cli import main

MINE = """# @package _global_
# Données à moi.
model: {_target_: models.Residual}
data: {train: {_target_: models.vectors}}
task: {loss: {_target_: torch.nn.MSELoss}}
optimizer: {_target_: torch.optim.SGD, momentum: 0.5}
placement:
  layers.0: sim:0
"""


@pytest.fixture
def composed(capsys):
    def compose(*words):
        assert main([*words, "--cfg", "job"]) == 0
        return yaml.safe_load(capsys.readouterr().out)

    return compose


def write_recipe(name="mine", text=MINE, encoding="utf-8"):
    Path("conf/recipe").mkdir(parents=True, exist_ok=True)
    Path(f"conf/recipe/{name}.yaml").write_bytes(text.encode(encoding))


def test_help_lists_recipes_without_torch():
    code = "import sys, trainkit.cli; trainkit.cli.main(['--help']); assert 'torch' not in sys.modules"
    text = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert all(name in text for name in ("recsys", "svd_lm", "weighted_mse", "volumes", "doc_classifier", "examples"))


def test_placement_is_flat(composed):
    words = "placement.a=cpu", "placement.a.b=cuda:0", "placement.a.layers.1?=gpu:1", "placement.*.0=cpu"
    assert composed(*words)["placement"] == {
        "default": "auto",
        "a": "cpu",
        "a.b": "cuda:0",
        "a.layers.1?": "gpu:1",
        "*.0": "cpu",
    }
    assert composed("recipe=recsys", "placement=sim:0")["placement"] == {"default": "sim:0"}


def test_dotted_key_edits_and_mapping_replaces(composed):
    assert composed("optimizer.weight_decay=0.1")["optimizer"] == {
        "_target_": "torch.optim.AdamW",
        "lr": 1e-3,
        "weight_decay": 0.1,
    }
    assert composed("recipe=recsys", "data.fields={a:b}")["data"]["fields"] == {"a": "b"}
    assert composed("recipe=recsys", "data.fields.label.dtype=int64")["data"]["fields"]["label"] == {
        "key": "bought_again",
        "dtype": "int64",
    }
    assert composed("param_groups.a.b.lr=0.5")["param_groups"] == {"a.b": {"lr": 0.5}}
    assert composed("data.train=my data (é).csv")["data"]["train"] == "my data (é).csv"


def test_new_target_drops_inherited_arguments_only(composed):
    assert composed("optimizer.momentum=0.9", "optimizer._target_=torch.optim.SGD")["optimizer"] == {
        "_target_": "torch.optim.SGD",
        "momentum": 0.9,
    }
    write_recipe()
    assert composed("--config-dir", "conf", "recipe=mine")["optimizer"] == {
        "_target_": "torch.optim.SGD",
        "momentum": 0.5,
    }


def test_own_data_is_never_scored_on_the_sample(composed):
    assert composed("recipe=recsys", "data.train=mine.csv")["data"]["val"] is None
    assert composed("recipe=recsys", "data.train=mine.csv", "data.val=other.csv")["data"]["val"] == "other.csv"
    write_recipe(text="defaults: [recsys, _self_]\ndata: {train: mine.csv}")
    assert composed("--config-dir", "conf", "recipe=mine")["data"]["val"] is None


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_recipe_that_is_not_utf_8_is_refused(encoding):
    write_recipe("mine", MINE, encoding)
    assert "mine.yaml is not UTF-8" in refusal("--config-dir=conf", "recipe=mine")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_users_recipe_saved_on_windows_beats_the_built_in(encoding):
    write_recipe("recsys", MINE.replace("\n", "\r\n"), encoding)
    run = trainkit.run("--config-dir=conf", "recipe=recsys", "placement.layers.0=sim:1", "placement.layers.[23]=sim:0")
    assert [plan_of(run)["modules"][f"layers.{i}"]["device"] for i in range(4)] == ["sim:1", "cpu", "sim:0", "sim:0"]
    assert "placement.layers.[23]=sim:0" in Path(run["folder"], ".hydra/overrides.yaml").read_text()


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("trainer.epoch=3", "trainer.epoch is not a config key. Did you mean epochs?"),
        ("trainr.epochs=3", "Did you mean trainer?"),
        ("trainer.epochs=many", "trainer.epochs is 'many', but must be a whole number"),
        ("data.batch_size=0", "above 0"),
        ("simulate.memory=lots", "8GiB"),
        ("recipe=recsis", "Did you mean recsys?"),
        ("model.rowz=3", "model.rowz: models.Clicks takes no such argument. Did you mean rows?"),
        ("model=models.Click", "Did you mean Clicks?"),
        ("model=nowhere.Net", "nowhere.py"),
        ("optimizer.lr=-1", "Invalid learning rate"),
        ("placement.towr=cpu", "placement.towr: the model has no module towr. Did you mean tower?"),
        ("placement.to*.9=cpu", "placement.to*.9"),
        ("placement.tower=tpu:0", "placement.tower=tpu:0 is not a device"),
        ("placement.tower=cuda:9", "simulate.devices=10"),
        ("tables.modules=[tower]", "holds no nn.Embedding"),
        ("task.target=why", "task.target is why"),
        ("task.inputs=[x]", "cannot take the fields x"),
        ("model.rows=5", "outside the table users"),
        ("parallel.processes=2", "parallel.mode=ddp"),
        ("checkpoint.load=auto", "hydra.run.dir"),
        ("trainer.patience=2", "data.val"),
        ("seed=${nothing}", "seed has no value"),
        ("optimizer.lr=1,2", "multirun"),
        ("data.train=absent.csv", "data.train=absent.csv: there is no such file"),
    ],
)
def test_bad_input_is_named(word, expected):
    message = refusal(*CLICKS, word)
    assert expected in message and "\n" not in message


@pytest.mark.slow
def test_an_error_is_one_paragraph_and_a_failing_status():
    done = cli("recipe=recsys", "data.fields.label=bought_agian", fails=True)
    assert done.stderr.count("\n") == 1 and "Did you mean bought_again?" in done.stderr


def test_a_users_config_group_needs_no_plus(composed):
    Path("conf/optimizer").mkdir(parents=True)
    Path("conf/optimizer/plain.yaml").write_text("_target_: torch.optim.SGD")
    assert composed("--config-dir", "conf", "optimizer=plain")["optimizer"] == {"_target_": "torch.optim.SGD"}
