"""Weighted rows, several targets, grouped metrics, and predictions that join back."""

from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from models import seeded
from reading import parquet, text
from support import DDP, SGD, close, on_cpu, plain_loop, refusal, weights
from torch import nn

import trainkit

LAYOUTS = {"whole": (), "split": ("placement.body=sim:0", "trainer.micro_batches=3"), "two processes": DDP}


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.click, self.spend = nn.Linear(3, 4), nn.Linear(4, 1), nn.Linear(4, 1)

    def forward(self, x):
        return self.click(self.body(x).tanh()).squeeze(1)

    def both(self, x):
        return {"click": self(x).sigmoid(), "spend": self.spend(self.body(x)).squeeze(1)}


def both_losses(model, batch):
    found = model.both(batch["x"])
    loss = F.binary_cross_entropy(found["click"], batch["clicked"]) + F.mse_loss(found["spend"], batch["spent"])
    return {"loss": loss, "output": found}


def visits(count=30):
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(count, 3, generator=generator), torch.rand(count, generator=generator) * 3
    weight[:4] = 0
    columns = {"x": x, "clicked": (x[:, 0] > 0).float(), "spent": x.sum(1), "user": torch.arange(count) % 5}
    return torch.utils.data.StackDataset(**columns, weight=weight)


def runner(layout, two_ranks):
    def run(*words, **objects):
        job = lambda: trainkit.run(*SGD, *LAYOUTS[layout], *words, model=seeded(TwoHeads), **objects)  # noqa: E731
        return two_ranks(job) if "processes" in layout else job()

    return run


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weighted_rows(layout, two_ranks):
    def loss(model, batch):
        each = F.binary_cross_entropy_with_logits(model(batch["x"]), batch["clicked"], reduction="none")
        return (each * batch["weight"]).sum() / batch["weight"].sum()

    task = "task={inputs:[x],target:clicked,sample_weight:weight,loss:torch.nn.BCEWithLogitsLoss}"
    run, plain = runner(layout, two_ranks)(task, train=visits(), val=visits()), seeded(TwoHeads)
    plain_loop(plain, visits(), [torch.optim.SGD(plain.parameters(), 0.1)], loss, 8)
    close(weights(run), on_cpu(plain))
    assert run["metrics"]["val/loss"] == pytest.approx(loss(plain, visits().datasets).item(), abs=1e-5)


def collection():
    classification = torchmetrics.classification
    return torchmetrics.MetricCollection({"auc": classification.BinaryAUROC(), "f1": classification.BinaryF1Score()})


METRICS = (
    "task.step=test_tasks.both_losses",
    "task.metrics={click:test_tasks.collection,mae:torchmetrics.MeanAbsoluteError}",
    "task.metrics.gauc=torchmetrics.retrieval.RetrievalAUROC",
    "task.metric_inputs={click:{preds:output.click,target:clicked},mae:[output.spend,spent]}",
    "task.metric_inputs.gauc={preds:output.click,target:clicked,indexes:user}",
)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_several_targets_each_with_its_metrics(layout, two_ranks):
    run, plain, data = runner(layout, two_ranks)(*METRICS, train=visits(), val=visits()), TwoHeads(), visits().datasets
    plain.load_state_dict(weights(run))
    found, clicked = {name: each.detach() for name, each in plain.both(data["x"]).items()}, data["clicked"].long()
    expected = {f"click/{name}": each for name, each in collection()(found["click"], clicked).items()}
    expected["mae"] = (found["spend"] - data["spent"]).abs().mean()
    expected["gauc"] = torchmetrics.retrieval.RetrievalAUROC()(found["click"], clicked, data["user"])
    close({name: torch.tensor(run["metrics"][f"val/{name}"]) for name in expected}, expected)


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("task.metric_inputs.gauc.indexes=null", "task.metrics.gauc cannot score"),
        ("task.metric_inputs.gauc.indexes=usr", "task.metric_inputs.gauc.indexes"),
        ("task.metric_inputs.mea=[output.spend,spent]", "names no metric"),
    ],
)
def test_a_metric_without_its_inputs_fails_before_the_first_step(word, expected):
    model = seeded(TwoHeads)
    assert expected in refusal(*METRICS, word, model=model, train=visits(), val=visits())
    close(on_cpu(model), on_cpu(seeded(TwoHeads)), 0)


FIELDS = "data.fields={x:{key:[a,b,c],fill:0,dtype:float32},clicked:{dtype:float32},spent:{dtype:float32}}"
NEW = {"id": ["007", "=A1", "zoë"], "n": [2**62 + 1, None, 3], "a": [1.0, None, 3.0], "b": [0.5] * 3, "c": [2.0] * 3}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_predictions_join_back_without_a_label_column(layout, two_ranks):
    run, words = runner(layout, two_ranks), (FIELDS, "task.step=test_tasks.both_losses")
    trained, plain = run(*words, train=text("a,b,c,clicked,spent\n1,2,3,1,0.5\n2,1,0,0,1\n")), TwoHeads()
    plain.load_state_dict(weights(trained))
    expected = plain.both(torch.tensor([[1, 0.5, 2], [0, 0.5, 2], [3, 0.5, 2]]))
    words += "command=predict", f"checkpoint.load={trained['folder']}", f"data.test={parquet(**NEW)}"
    for method in ("null", "both"):
        run(*words, "predict.keep=[id,n]", f"predict.method={method}", "output=scores.parquet")
        found = pyarrow.parquet.read_table("scores.parquet")
        assert found.select(["id", "n"]) == pa.table(NEW).select(["id", "n"])
        close({name: torch.tensor(found[name].to_numpy()) for name in expected}, expected)


def test_kept_text_stays_as_it_was_and_every_row_gets_a_score():
    words = "command=predict", "data.fields={x:{key:[a,b,c],fill:0,dtype:float32}}", "predict.keep=[id]"
    words += ("data.test=" + text("id,a,b,c\n007,1,2,3\n,,,\n1e5,4,5,6\n"),)
    for output in ("out.csv", "out.parquet", "out.h5"):
        trainkit.run(*words, f"output={output}", model=seeded(TwoHeads))
    expected = seeded(TwoHeads)(torch.tensor([[1.0, 2, 3], [0, 0, 0], [4, 5, 6]])).tolist()
    with h5py.File("out.h5") as file:
        stored = {"id": file["id"].asstr()[:], "output": file["output"][:]}
    for found in (pd.read_csv("out.csv", dtype={"id": str}, na_filter=False), pd.read_parquet("out.parquet"), stored):
        assert list(found["id"]) == ["007", "", "1e5"] and np.allclose(found["output"], expected, atol=1e-6)
    for word, cause in (("predict.keep=[idd]", "predict.keep.*no column idd"), ("predict.method=bot", "mean both")):
        with pytest.raises(trainkit.TrainkitError, match=cause):
            trainkit.run(*words, word, "output=none.csv", model=TwoHeads())
    assert not Path("none.csv").exists()
