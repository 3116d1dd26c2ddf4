"""Weights of the earlier release get the inputs that they were trained on, and a new run from them is otherwise new."""

import shutil

import h5py
import numpy as np
from reading import concatenated, text, write
from support import ROOT, warnings_of

import trainkit
from trainkit.config.parse import parse
from trainkit.data.encoding import Encoding
from trainkit.data.splits import Splits


def released():
    return Encoding.from_json({"vocabularies": {}, "statistics": {}, "widths": {"x": 1}, "floats": []}, None)


def values(encoding, train):
    source = Splits(parse({"data": {"train": train, "shuffle": False}}).data, 0, encoding).get("train")
    return concatenated(source.batches(0, 0, 0, 1))["x"].tolist()


def test_a_new_run_from_old_weights_reads_their_values_in_todays_order():
    for day in (2, 10):
        with h5py.File(write(f"days/{day}.h5", x=np.int16([day])), "a") as file:
            file["x"].attrs["scale_factor"] = 0.5
    assert values(released(), "days") == [10, 2]
    assert values(released().for_a_new_run(), "days") == [2, 10]
    assert values(None, "days") == [1, 5]


def test_a_run_that_was_trained_on_a_row_of_totals_keeps_it():
    assert values(released(), text("shop,x\nA,1\nB,2\nTotal,3\n")) == [1, 2, 3]


def test_an_export_tells_of_ids_with_two_rows():
    shutil.copytree(ROOT / "tests/fixtures/07a5150/spellings", ".", symlinks=True, dirs_exist_ok=True)
    assert "another for 7.0" in warnings_of(trainkit.run("from_run=run", "command=export", "output=model.safetensors"))
