"""Values arrive as they were saved, or the user is told."""

import json
import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from reading import listed, parquet, read, splits, text, write
from support import cli, refusal

from trainkit import TrainkitError

LARGE = [2**63 - 1, None, -(2**62) - 3, 2**53 + 1]


def saved(kind, ids, name="table"):
    if kind == "parquet":
        return parquet(f"{name}.parquet", id=ids, y=[1] * len(ids))
    if kind == "jsonl":
        return text("".join(json.dumps({"id": each, "y": 1}) + "\n" for each in ids), f"{name}.jsonl")
    return text("id,y\n" + "".join(f"{'' if each is None else each},1\n" for each in ids), f"{name}.csv")


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_integers_beside_a_gap(kind, caplog):
    path = saved(kind, LARGE)
    assert listed(path, {"id": {"fill": -1, "dtype": "int64"}})["id"] == [each or -1 for each in LARGE]
    stacked = listed(path, {"both": {"key": ["y", "id"], "fill": 0, "dtype": "int64"}})["both"]
    assert stacked == [[1, each or 0] for each in LARGE]
    assert len(set(listed(saved(kind, [2**62, None, 2**62 + 1]), {"id": {"category": True}})["id"])) == 3
    assert not caplog.text
    with pytest.raises(TrainkitError, match=r"16777217.*data\.fields\.id\.dtype=int64"):
        read(saved(kind, [2**24 + 1, None]), {"id": {"fill": 0}})


def test_integers_stacked_with_decimals_are_rounded_only_if_asked():
    path = text(f"id,price\n{2**24 + 1},0.5\n3,1.5\n")
    with pytest.raises(TrainkitError, match="16777217"):
        read(path, {"x": ["id", "price"]})
    assert listed(path, {"x": {"key": ["id", "price"], "dtype": "float32"}})["x"] == [[2**24, 0.5], [3, 1.5]]


def test_large_measurements_are_no_integers():
    assert listed(write(mass=[1.989e30, 5.97e24]))["mass"] == pytest.approx([1.989e30, 5.97e24])


def test_integers_in_lists_with_gaps():
    path = parquet(ids=[[2**60 + 1, None], None, [3]])
    assert listed(path, {"ids": {"fill": 0, "dtype": "int64"}})["ids"] == [[2**60 + 1, 0], [0, 0], [3, 0]]


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize(("train", "val"), [([7, 8], [8.0, 7.0]), ([7.0, 8.0], [8, 7])])
def test_an_id_is_the_same_as_a_float(kind, train, val):
    fields = {"id": {"category": True}, "hashed": {"key": "id", "hash": 1000}}
    found = [listed(saved(kind, train), fields, split, val=saved(kind, val, "val")) for split in ("train", "val")]
    assert found[1]["id"] == [1, 0] and found[1]["hashed"] == found[0]["hashed"][::-1]


@pytest.mark.parametrize("kind", ["csv", "jsonl", "h5"])
def test_two_spellings_in_the_training_data_are_one_id(kind):
    ids = ["7", "8.0", "7.0", "v1.0"]
    path = write(id=np.array(ids, "S")) if kind == "h5" else saved(kind, ids)
    assert splits(path, {"id": {"category": True}}).fitted().ids("id").to_pylist() == ["7", "8", "v1.0"]
    assert listed(path, {"id": {"category": True}})["id"] == [0, 1, 0, 2]


def test_ids_that_lost_digits_are_refused():
    with pytest.raises(TrainkitError, match="may have lost digits"):
        read(text("id,y\n1.2345678901234568e+18,1\n7,1\n"), {"id": {"category": True}})
    with pytest.raises(TrainkitError, match="not an exact int64"):
        read(parquet(id=[2.0**60]), {"id": {"dtype": "int64"}})


@pytest.mark.parametrize("cell", [["a", "b"], [1, 2], np.arange(2)])
def test_lists_that_pandas_wrote_to_a_csv_are_refused(cell):
    pd.DataFrame({"id": [cell, "c"], "y": 1}).to_csv("lists.csv", index=False)
    with pytest.raises(TrainkitError, match="are lists"):
        read("lists.csv", {"id": {"category": True}})


def test_ids_in_brackets_are_no_lists():
    assert listed(text("id,y\n[PAD],1\n[not known],1\n"), {"id": {"category": True}})["id"] == [0, 1]


def test_unseen_ids_are_counted_and_a_cause_is_offered(caplog):
    caplog.set_level("INFO", "trainkit")
    train, fields = text("id\n007\n008\nabc\n"), {"id": {"category": True}}
    assert listed(train, fields, "val", val=text("id\n7\n8\n007\n008\nabc\n", "val.csv"))["id"] == [3, 3, 0, 1, 2]
    assert "data.val: 40% of the values of id" in caplog.text and "such as '7'" in caplog.text
    assert "The vocabulary has '007'" in caplog.text
    caplog.clear()
    read(train, fields, "val", val=text("id\nnew\n" + "abc\n" * 19, "val.csv"))
    assert "unseen values: id 5%" in caplog.text and "WARNING" not in caplog.text


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("price;share\n1.250;0,5\n950;0,25\n", [1250, 950]),
        ("price;share\n1,250;0,5\n950;0,25\n", [1.25, 950]),
        ("price\tshare\n1,250\t0.5\n950\t0.25\n", [1250, 950]),
        ("price,share\n1.250,0.5\n950,0.25\n", [1.25, 950]),
        ("price;share\n1 250,5;1\n950;2\n", [1250.5, 950]),
        ("price;share\n1.250;1\n950;2\n", None),
        ("price\tshare\n1,250\t1\n950\t2\n", None),
    ],
)
def test_a_mark_is_for_thousands_only_where_the_file_proves_it(content, expected):
    if expected:
        assert listed(text(content))["price"] == expected
        return
    with pytest.raises(TrainkitError, match=r"data\.csv\.decimal"):
        read(text(content))
    assert {listed("table.csv", csv={"decimal": mark})["price"][0] for mark in ".,"} == {1.25, 1250}


@pytest.mark.parametrize(
    ("attribute", "meant"),
    [("scale_factor", [8, 4]), ("add_offset", [6, 4]), ("_FillValue", [4, -1]), ("missing_value", [4, -1])],
)
def test_attributes_that_change_what_integers_mean(attribute, meant):
    with h5py.File(write(x=np.int16([4, 2])), "a") as file:
        file["x"].attrs[attribute] = np.int16([2])
    assert listed("data.h5", {"x": {"fill": -1}})["x"] == meant
    assert listed("data.h5", {"x": {"unpack": False}})["x"] == [4, 2]


def test_a_stray_byte_far_into_a_file():
    path = text("city,y\nZürich,1\n".encode() + b"a-rather-long-name-of-a-town,1\n" * 150_000 + b"caf\xe9,1\n")
    with pytest.raises(TrainkitError, match=r"line 150003.*data\.csv\.encoding"):
        read(path)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"t": "\\udc00", "v": [1]}', "half of a character"),
        ('{"t": "a", "v": 1}', "one value here"),
        ('{"t": {"a": 1}, "v": [1]}', "nested"),
        ('{"t": "a", "v": [1', "not JSON"),
        ("[1, 2]", "no object"),
    ],
)
def test_a_bad_json_line_is_named_or_left_out(line, cause):
    path = text(f'{{"t": "é", "v": [1, 2]}}\n{line}\n', "rows.jsonl")
    with pytest.raises(TrainkitError, match=f"line 2: .*{cause}"):
        read(path)
    assert listed(path, on_error="skip") == {"t": ["é"], "v": [[1, 2]], "v_lengths": [2]}


def test_parquets_other_types():
    path = parquet(word=pa.array(["b", "a", "b"]).dictionary_encode(), flag=[True, None, False], n=np.uint64([1, 2, 3]))
    found = listed(path, {"word": {"category": True}, "flag": {"fill": 0}, "n": "n"})
    assert found == {"word": [1, 0, 1], "flag": [1, 0, 0], "n": [1, 2, 3]}


@pytest.mark.parametrize("layout", ["fixed", "table"])
def test_a_pandas_store_is_called_one(layout):
    pd.DataFrame({"a": [1.0, 2.0]}).to_hdf("frame.h5", key="frame", format=layout)
    for fields in ("{}", "{a:a}", "{a:frame}"):
        assert "pandas" in refusal("command=convert", "data.train=frame.h5", f"data.fields={fields}", "output=out.h5")


def test_a_file_with_a_live_writer_is_called_one():
    script = """
import h5py
file = h5py.File("live.h5", "w", libver="latest")
file.create_dataset("x", data=[1.0], maxshape=(None,))
file.swmr_mode = True
print(flush=True)
input()
file.close()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        with pytest.raises(TrainkitError, match=r"live\.h5.*SWMR"):
            read("live.h5")
        writer.communicate(b"\n")
    assert listed("live.h5") == {"x": [1]}


@pytest.mark.slow
def test_a_files_control_characters_stay_off_the_terminal():
    text("x,\x1b]0;title\x07y\n1,\x1b[2J\n")
    printed = cli("command=convert", "data.train=table.csv", "data.fields={z:z}", "output=out.h5", fails=True).stderr
    assert "title" in printed and "\x1b" not in printed and "\x07" not in printed


@pytest.mark.parametrize(("kind", "first_gap"), [(np.float32, 2**24), (np.float64, 2**53)])
def test_integers_that_were_saved_as_too_coarse_floats_are_refused(kind, first_gap):
    fields = {"id": {"dtype": "int64"}}
    assert listed(write(id=np.array([3, first_gap - 1], kind)), fields)["id"] == [3, first_gap - 1]
    with pytest.raises(TrainkitError, match=rf"data\.fields\.id.*{first_gap}.*Save it as integers"):
        read(write("merged.h5", id=np.array([3, first_gap + 1], kind)), fields)
