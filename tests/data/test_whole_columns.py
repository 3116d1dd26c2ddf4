"""Columns come through `convert`, and kept cells through `predict`, as they were."""

import csv
import datetime
import json
import random

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from reading import listed, parquet, text, write
from support import DDP
from torch.utils.data import DataLoader, IterableDataset

import trainkit

NAMES = ["km/h", "km_h", ".", "..", "/", "a@b", "50 %", "trainkit_vocabularies", "data.balance_eur"]
NOTES = ["one\r\ntwo", " padded ", "a\rb\nc", 'say "hi"', "007"]


def table(rows, path="table.csv"):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def test_convert_keeps_columns_of_any_name():
    trainkit.run("command=convert", "output=out.h5", train=table([NAMES, range(len(NAMES))]))
    assert listed("out.h5") == {name: [index] for index, name in enumerate(NAMES)}


def test_a_converted_category_keeps_a_name_that_is_a_path():
    text("data: {fields: {a/b: {category: true}}}", "conf/recipe/mine.yaml")
    trainkit.run("--config-dir=conf", "recipe=mine", "command=convert", "output=out.h5", train=text("a/b\ny\nx\n"))
    assert listed("out.h5", {"a/b": {"category": True}}) == {"a/b": [1, 0]}


def test_convert_keeps_the_line_ends_in_a_cell():
    trainkit.run("command=convert", "output=out.h5", train=table([["note", "y"], ["one\r\ntwo", 1]]))
    with h5py.File("out.h5") as file:
        assert file["note"].asstr()[0] == "one\r\ntwo"


class Echo(torch.nn.Module):
    def forward(self, x):
        return x.float()


def predict(keep, *words, output="out.parquet", test=None):
    words += (f"data.test={test}",) if test else ()
    words = "command=predict", "data.fields={x:x}", "task.inputs=[x]", "data.batch_size=3", *words
    trainkit.run(*words, f"predict.keep=[{keep}]", f"output={output}", model=Echo())
    return pyarrow.parquet.read_table(output) if output.endswith(".parquet") else None


def test_the_cells_of_a_csv():
    path = table([["x", "note"], *enumerate(NOTES)])
    assert predict("note", test=path).to_pydict() == {"note": NOTES, "output": [0, 1, 2, 3, 4]}


def test_the_types_of_parquet():
    kept = {"day": [datetime.date(2020, 1, 2), None], "tags": [[1, 2], []], "n": pa.array([None, 7], pa.int8())}
    assert predict("day,tags,n", test=parquet(x=[0, 1], **kept)).select(list(kept)) == pa.table(kept)


def test_the_types_of_json():
    kept = [{"n": 2**60 + 1, "word": "7", "tags": [0.5]}, {"n": None, "word": "b", "tags": []}]
    path = text("".join(json.dumps(row | {"x": 1}) + "\n" for row in kept), "table.jsonl")
    assert predict("n,word,tags", test=path).drop_columns("output").to_pylist() == kept


def days():
    for day in range(3):
        text("x,name\n" + "".join(f"{x},n{x}\n" for x in range(7 * day, 7 * day + 7)), f"days/{day}.csv")
    return "days"


def names_match(found):
    return found["name"].to_pylist() == [f"n{int(np.ravel(x)[0])}" for x in found["output"].to_pylist()]


@pytest.mark.parametrize(
    ("words", "rows"),
    [
        (["data.test=days", "trainer.micro_batches=2"], 21),
        (["data.train=days", "data.test=0.33"], 7),
        (["data.test=days", "data.window={length:3,stride:2}"], 9),
    ],
)
def test_cells_stay_beside_their_result(words, rows):
    days()
    found = predict("name", *words)
    assert len(found) == rows
    assert names_match(found)


def test_cells_stay_beside_their_result_in_two_processes(two_ranks):
    path = days()
    words = "command=predict", "data.fields={x:x}", "task.inputs=[x]", "data.batch_size=5", "predict.keep=[name]"
    two_ranks(lambda: trainkit.run(*words, *DDP, f"data.test={path}", "output=out.parquet", model=Echo()))
    assert pyarrow.parquet.read_table("out.parquet").to_pydict() == {
        "name": [f"n{x}" for x in range(21)],
        "output": list(range(21)),
    }


SAMPLES = [{"x": x, "name": f"n{x}"} for x in range(8)]


class Shuffling(IterableDataset):
    def __iter__(self):
        return iter(random.sample(SAMPLES, 8))


def backwards():
    return DataLoader(SAMPLES, 3, sampler=range(7, -1, -1))


@pytest.mark.parametrize("target", ["backwards", "Shuffling"])
def test_cells_follow_a_dataset_that_has_its_own_order(target):
    found = predict("name", test=f"{{_target_:{__name__}.{target}}}")
    assert found["output"].to_pylist() != list(range(8))
    assert names_match(found)


def test_a_stitched_result_keeps_one_cell():
    for index in range(3):
        write(f"scans/{index}.h5", x=np.ones((5 + index, 4)), patient=f"p{index}")
    predict("patient", "data.layout=files", "data.patch.size=[4,4]", output="out.h5", test="scans")
    with h5py.File("out.h5") as file:
        assert file["patient"].asstr()[:].tolist() == ["p0", "p1", "p2"]
