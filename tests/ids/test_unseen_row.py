"""An unseen id is scored by the mean of the known ones' rows, unless training has reached its own."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from daily import LAYOUTS, TABLES, WORDS, Rated, day, exported, runner, stored
from reading import text
from support import close, logged
from torch import nn

import trainkit


def with_mean(weight):
    return torch.cat([weight[:-1], weight[:-1].double().mean(0, keepdim=True).to(weight.dtype)])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_validation_predictions_and_exports_use_the_mean(layout, two_ranks):
    strangers = day("aZbY", "pqpp")
    run = runner(layout, two_ranks)(day("abcabcab", "pqpqpqpq"), None, f"data.val={strangers}")
    weights, plain = exported(run)[0], Rated(4, 3)
    close(weights["users.weight"], with_mean(stored(run, "users.weight")[0]), 0)
    plain.load_state_dict(weights)
    expected = plain(torch.tensor([0, 3, 1, 3]), torch.tensor([0, 1, 0, 0])).detach()
    assert logged(run, "val/loss") == pytest.approx([(expected - torch.arange(4) / 4).square().mean().item()], rel=1e-5)
    trainkit.run(f"from_run={run}", "parallel={}", "command=predict", f"data.test={strangers}", "output=scores.csv")
    close(torch.tensor(np.loadtxt("scores.csv", skiprows=1)).float(), expected)


@pytest.mark.parametrize("layout", ["dense", "offloaded", "two processes"])
def test_a_row_that_training_reaches_late_is_trained_from_its_own_values_and_then_used(layout, two_ranks):
    """The one rare user is the last sample, so only the second process sees it."""
    train, file = runner(layout, two_ranks, "data.fields.user.min_count=2"), day("abababababaZ")
    unvalidated = train(file)
    here = f"data.val={day('aY')}", "trainer.val_every=1", "hydra.run.dir=run", "checkpoint.load=auto"
    train(file, None, *here, "trainer.max_steps=1")
    weights = exported(train(file, None, *here))[0]
    close(weights["users.weight"], stored(unvalidated, "users.weight")[0], 0)


def test_an_extension_knows_which_rows_are_trained():
    train = runner("tables", None, "data.fields.user.min_count=2")
    run = train(day("aabb", "pqrs"), train(day("aabZ", "pqpq")))
    weights = exported(run)[0]
    close(weights["users.weight"], stored(run, "users.weight")[0], 0)
    close(weights["items.weight"], with_mean(stored(run, "items.weight")[0]), 0)


def test_the_mean_is_that_of_the_averaged_weights():
    run = runner("dense", None, "trainer.ema={decay:0.5}")(day("abcabcab"), None, f"data.val={day('ZY')}")
    weights, plain = exported(run)[0], Rated(4, 2)
    close(weights["users.weight"], with_mean(weights["users.weight"]), 0)
    plain.load_state_dict(weights)
    expected = (plain(torch.tensor([3, 3]), torch.tensor([0, 0])) - torch.tensor([0, 0.25])).square().mean()
    assert logged(run, "val/loss") == pytest.approx([expected.item()], rel=1e-5)


class Basket(nn.Module):
    def __init__(self, rows, masks=False, padding_idx=None):
        super().__init__()
        self.users, self.masks = nn.Embedding(rows, 2, padding_idx), masks
        self.items = nn.Embedding(4, 2)  # not sized by the vocabulary, though it has as many rows

    def forward(self, user, user_lengths):
        is_real = torch.arange(user.shape[1]) < (user_lengths[:, None] if self.masks else 99)
        return (self.users(user).sum(2) * is_real).sum(1) + self.items(user_lengths).sum(1)


@pytest.mark.parametrize("tables", [(), (TABLES,)])
@pytest.mark.parametrize("option", ["masks=true", "masks=false", "padding_idx=-1"])
def test_padding_trains_the_row_only_if_it_counts(tables, option):
    text("".join(json.dumps({"user": list(ids), "y": 1}) + "\n" for ids in ("ab", "c", "b", "ac")), "lists.jsonl")
    model = "model={_target_:test_unseen_row.Basket,rows:'${vocab:user}'}", f"model.{option}"
    fields = "data.fields={user:{category:true},y:{dtype:float32}}"
    words = *model, fields, *WORDS[2:], *tables, "data.train=lists.jsonl"
    run = trainkit.run(*words)["folder"]
    weights, (own, _) = exported(run)[0], stored(run, "users.weight")
    close(weights["users.weight"], with_mean(own) if option == "masks=true" else own, 0)
    close(weights["items.weight"], stored(run, "items.weight")[0], 0)


@pytest.mark.parametrize("layout", ["dense", "two processes"])
def test_listed_ids_that_were_never_trained_on_are_left_out_of_the_mean(layout, two_ranks):
    text("\n".join("abcdef"), "users.txt")
    train = runner(layout, two_ranks, "data.fields.user.vocabulary=users.txt")
    run = train(day("eeee"), train(day("abab")), f"data.val={day('ZY')}")
    weights, plain = exported(run)[0], Rated(7, 2)
    close(weights["users.weight"][-1], stored(run, "users.weight")[0][[0, 1, 4]].mean(0))
    plain.load_state_dict(weights)
    expected = (plain(torch.tensor([6, 6]), torch.tensor([0, 0])) - torch.tensor([0, 0.25])).square().mean()
    assert logged(run, "val/loss") == pytest.approx([expected.item()], rel=1e-5)


def test_exported_weights_predict_as_they_are():
    text("\n".join("abcdef"), "users.txt")
    run = runner("tables", None, "data.fields.user.vocabulary=users.txt")(day("abab"))
    trainkit.run(f"from_run={run}", "command=export", "output=m.safetensors")
    words = f"from_run={run}", "command=predict", f"data.test={day('aZ')}"
    trainkit.run(*words, "output=run.csv")
    trainkit.run(*words, "output=export.csv", "checkpoint.weights=m.safetensors")
    assert Path("export.csv").read_text() == Path("run.csv").read_text()
