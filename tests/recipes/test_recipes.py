import itertools
import json
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from models import seeded
from support import DDP, close, logged, plan_of, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainkit
from trainkit.recipes.retrieval.model import TwoTowers

pytestmark = pytest.mark.slow


def test_recsys_learns_through_its_tables():
    """benchmarks/quality.py trains the recipes to their end."""
    words = "recipe=recsys", "trainer.epochs=1"
    assert trainkit.run(*words)["best"]["value"] > trainkit.run(*words, "tables.lr=0")["best"]["value"] + 0.02


def test_recsys_stopped_on_one_placement_resumes_on_another():
    words = "recipe=recsys", "trainer.max_steps=12"
    trainkit.run(*words, "trainer.max_steps=5", "placement.tower=sim:0", "hydra.run.dir=run")
    resumed = trainkit.run(*words, "checkpoint.load=run", "placement.tower=sim:0", "placement.tower.2=sim:1")
    close(weights(resumed), weights(trainkit.run(*words)), 0)


def test_recsys_takes_other_columns():
    Path("clicks.csv").write_text("type,site.id,clicked\n" + "a,x,1\nb,x,0\nb,y,0\n" * 30)
    fields = "data.fields={type:{category:true},site.id:{category:true},label:clicked}"
    assert (
        trainkit.run("recipe=recsys", "data.train=clicks.csv", "data.val=0.2", fields, "trainer.epochs=20")["best"][
            "value"
        ]
        == 1
    )


def test_the_large_variant_at_a_small_size():
    run = trainkit.run(
        "recipe=recsys_large",
        "model.categories.item=1000",
        "model.dim=16",
        "data.train.samples=50000",
        "data.batch_size=1024",
    )
    assert run["best"]["value"] > 0.75 and plan_of(run)["modules"]["tower"]["device"] == "sim:0"


def test_weighted_mse_over_three_devices_is_as_on_one(cards):
    words = "recipe=weighted_mse", "trainer.max_steps=5"
    split = trainkit.run(*words, f"placement={{default:{cards[1]},body:{cards[0]},body.0:cpu}}")
    close(weights(split), weights(trainkit.run(*words, "placement=cpu")), 1e-4)


@pytest.mark.parametrize("recipe", ["weighted_mse", "volumes", "volumes_classes"])
def test_generated_defaults_say_what_they_are(recipe, capsys):
    trainkit.run(f"recipe={recipe}", "trainer.max_steps=2")
    assert "generated sample data" in capsys.readouterr().out


@pytest.fixture
def tiny(tmp_path):
    """A folder with a tokenizer and an untrained model, as `save_pretrained` leaves it."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")

    def save(make):
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate("_?abcdefgh")}, "?"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_").save_pretrained(tmp_path / "tiny")
        torch.manual_seed(0)
        (model := make(transformers)).save_pretrained(tmp_path / "tiny")
        return model.eval()

    return save


def test_svd_lm(tiny, capsys):
    model = tiny(
        lambda T: T.OPTForCausalLM(
            T.OPTConfig(
                vocab_size=10,
                hidden_size=16,
                word_embed_proj_dim=8,
                num_hidden_layers=2,
                num_attention_heads=2,
                ffn_dim=32,
            )
        )
    )
    Path("text.txt").write_text("a b c d e f g " * 100)
    words = ("recipe=svd_lm", "model.name=tiny", "data.train=text.txt", "data.val=text.txt", "data.reader.window=16")
    windows = torch.tensor([2, 3, 4, 5, 6, 7, 8] * 100)[None].split(16, 1)
    total = sum(model(each, labels=each).loss.item() * (each.shape[1] - 1) for each in windows)
    before = trainkit.run(*words, "command=evaluate", "transforms.0.ratio=1")["metrics"]["val/perplexity"]
    assert before == pytest.approx(np.exp(total / (700 - len(windows))), rel=1e-5)
    tuned = trainkit.run(
        *words,
        "optimizer.lr=0.005",
        "trainer.epochs=8",
        "simulate.devices=2",
        "placement.model.decoder.layers.1=cuda:1",
    )
    printed = capsys.readouterr()
    assert (
        logged(tuned, "val/perplexity")[-1] < 0.8 * before
        and "tied: lm_head" in printed.out
        and "saves no parameters" in printed.err
    )


def test_doc_classifier_splits_sections_or_documents(tiny):
    tiny(
        lambda T: T.BertModel(
            T.BertConfig(
                vocab_size=10, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
            )
        )
    )
    documents = [{"text": f"{word} c d " * (2 + index % 5), "label": word} for index in range(20) for word in "ab"]
    Path("documents.jsonl").write_text("\n".join(map(json.dumps, documents)))
    words = "recipe=doc_classifier", "model.name=tiny", "data.train=documents.jsonl", "data.collate.length=4"
    run = trainkit.run(*words, "parallel.mode=dp", "simulate.devices=3", "optimizer.lr=0.01", "trainer.epochs=8")
    assert run["best"]["value"] == 1 and [plan_of(run)["modules"][path]["parallel"] for path in ("", "encoder")] == [
        "none",
        "dp",
    ]
    for layout in ("parallel.mode=dp", "simulate.devices=3"), ("parallel.mode=ddp", "parallel.processes=2"):
        assert trainkit.run(*words, *layout, "command=check")["differences"]["loss"] < 1e-5


RETRIEVAL = "recipe=retrieval", "trainer.max_steps=6"


def test_retrieval_is_the_same_on_two_processes(two_ranks):
    alone, shared_out = trainkit.run(*RETRIEVAL), two_ranks(lambda: trainkit.run(*RETRIEVAL, *DDP))
    assert shared_out["metrics"] == pytest.approx(alone["metrics"], abs=2e-3)


def test_retrieval_predicts_the_vectors_that_it_writes():
    alone = trainkit.run(*RETRIEVAL)
    words = f"from_run={alone['folder']}", "command=predict", "predict.method=item_vectors", "predict.keep=[item]"
    items = pd.read_parquet(f"{alone['folder']}/items.parquet").set_index("id")
    Path("films.dat").write_text("".join(f"1::{each}\n" for each in items.index[::500]))
    trainkit.run(*words, "data.test=films.dat", "output=films.parquet")
    films = pd.read_parquet("films.parquet")
    assert np.array_equal(np.stack(films["output"]), np.stack(items["vector"][films["item"]]))


def test_retrievals_ranks_leave_out_what_a_user_has_chosen():
    users, items = torch.randint(9, (2, 40), generator=torch.Generator().manual_seed(0))
    model = seeded(TwoTowers, 10, 13, users, items).eval()
    for user, item in itertools.product(range(9), range(12)):
        scores = model(torch.full([12], user), torch.arange(12))
        better = [each for each in range(12) if scores[each] > scores[item] and each not in items[users == user]]
        assert model.ranks(torch.tensor([user]), torch.tensor([item])) == 1 + len(better)


def test_segmentation_trains_shows_a_picture_and_stitches():
    short = "data.train.samples=6", "data.patch.size=[16,16,16]", "model.channels=[6,8]", "optimizer.lr=0.01"
    run = trainkit.run("recipe=segmentation", *short, "trainer.epochs=8")
    assert "made-up" in Path(run["folder"], "trainkit.log").read_text()
    assert EventAccumulator(f"{run['folder']}/tensorboard").Reload().Images("val/prediction")

    (scan,) = Path("outputs/generated").glob("*/005.h5")
    trainkit.run(f"from_run={run['folder']}", "command=predict", f"data.test={scan}", "output=masks.h5")
    with h5py.File(scan) as given, h5py.File("masks.h5") as found:
        values, mask, ours = given["scan"][()], given["mask"][()], found["output/005"][()].argmax(0)

    def dice(guess):
        return 2 * (guess * mask).sum() / (guess.sum() + mask.sum())

    assert dice(ours) > max(dice(values > threshold) for threshold in np.linspace(0, 2, 41))
