import csv
import gzip
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reading import read, splits
from support import close, shared

import trainkit
from trainkit import TrainkitError

FIELDS = {"id": {"key": "user_id", "category": True}, "x": ["age", "price"], "y": "label"}
CLEAN = "user_id,age,price,label\n007,31,1.5,1\n7,45,1234.25,0\n,27,0.125,1\nzoë,50,3,0\n"
EXPECTED = {
    "id": torch.tensor([0, 1, 2, 3]),
    "x": torch.tensor([[31, 1.5], [45, 1234.25], [27, 0.125], [50, 3]]),
    "y": torch.tensor([1, 0, 1, 0]),
}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
VARIANTS = {
    "clean": CLEAN.encode(),
    "tabs": CLEAN.replace(",", "\t").encode(),
    "colons": CLEAN.replace(",", "::").encode(),
    "decimal commas": GERMAN.replace("1234", "1.234").encode(),
    "quoted thousands": CLEAN.replace("1234.25", '"1,234.25"').encode(),
    "byte-order mark": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16, big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "carriage returns": ("Title\n" + CLEAN).replace("\n", "\r").encode(),
    "header": CLEAN.replace("user_id,age", " User ID , AGE").encode(),
    "blank rows": ("\n" + CLEAN.replace("\n7", "\n\n,,,\n  \n7") + "\n\n").encode(),
    "title": ("Purchases, by age\nExported today,,,\n\n" + CLEAN).encode(),
    "excel's hint": ("sep=;\n" + GERMAN).encode(),
    "no last newline": CLEAN.rstrip().encode(),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_table_as_people_save_it(name):
    Path("table.csv").write_bytes(VARIANTS[name])
    close(read("table.csv", FIELDS), EXPECTED, 0)
    assert list(splits("table.csv", FIELDS).fitted().vocabularies["id"].words.to_pylist()) == ["007", "7", "", "zoë"]


def test_other_formats():
    columns = {
        "user_id": ["007", "7", None, "zoë"],
        "age": [31, 45, 27, 50],
        "price": [1.5, 1234.25, 0.125, 3],
        "label": [1, 0, 1, 0],
    }
    pyarrow.parquet.write_table(pa.table(columns), "table.parquet")
    Path("table.jsonl").write_text("".join(json.dumps(row) + "\n\n" for row in pa.table(columns).to_pylist()))
    Path("table.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    for name in ("table.parquet", "table.jsonl", "table.csv.gz"):
        close(read(name, FIELDS), EXPECTED, 0)
    Path("bare.csv").write_text(CLEAN.partition("\n")[2])
    close(read("bare.csv", {"id": {"key": 0, "category": True}, "x": [1, 2], "y": 3}), EXPECTED, 0)


def test_lists_and_text_also_after_converting():
    Path("rows.jsonl").write_text('{"tags": ["b", "a"], "v": [1.5], "t": "é"}\n{"tags": [], "v": [2, 3], "t": "x y"}\n')
    fields = {"tags": {"category": True}, "v": "v", "t": "t"}
    trainkit.run(
        "command=convert", "data.train=rows.jsonl", "data.fields={tags:{category:true},v:v,t:t}", "output=rows.h5"
    )
    for name in ("rows.jsonl", "rows.h5"):
        found = {key: each if key == "t" else each.tolist() for key, each in read(name, fields).items()}
        assert found == {
            "tags": [[1, 0], [2, 2]],
            "tags_lengths": [2, 0],
            "v": [[1.5, 0], [2, 3]],
            "v_lengths": [1, 2],
            "t": ["é", "x y"],
        }


def test_movie_tweetings():
    path = shared("data/movietweetings-100k/ratings.dat")
    rows = [line.split("::") for line in path.read_text().splitlines()]
    fields = {"movie": {"key": 1, "category": True}, "rating": 2}
    words, found = list(splits(path, fields).fitted().vocabularies["movie"].words.to_pylist()), read(path, fields)
    assert [words[code] for code in found["movie"].tolist()] == [row[1] for row in rows]
    assert found["rating"].tolist() == [int(row[2]) for row in rows]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (CLEAN.replace("45", ""), "line 3: the column age is empty.*data.fields.x.fill"),
        (CLEAN.replace("45", "forty"), "line 3: the column age holds 'forty'"),
        (CLEAN.replace("45", "inf"), "line 3.*not a finite number"),
        ("Title\n\n" + CLEAN.replace("27", "27,extra"), "line 6: this has 5 cells"),
        ("user_id;age;price;label\na;1;1,234;0\n", "1,234.*data.csv.decimal"),
        (CLEAN.replace("price", "prize"), "no column price. Did you mean prize?"),
        (CLEAN.replace("label", "Age").replace("age", "AGE"), "2 columns called age"),
        ("user_id,age,price,label\n", "no usable sample"),
        ("", "empty"),
    ],
)
def test_bad_tables(text, expected):
    Path("table.csv").write_text(text)
    with pytest.raises(TrainkitError, match=expected):
        read("table.csv", FIELDS)


def test_filling_and_skipping():
    Path("table.csv").write_text(CLEAN.replace("45", ""))
    assert read("table.csv", {"age": {"fill": -1}})["age"].tolist() == [31, -1, 27, 50]
    assert read("table.csv", {"age": "age"}, on_error="skip")["age"].tolist() == [31, 27, 50]


def test_only_the_training_split_is_learnt_from():
    Path("table.csv").write_text("id,x\n" + "".join(f"u{index},{index**2}\n" for index in range(50)))
    fields = {"id": {"category": True}, "x": {"standardize": True}}
    train, val = (read("table.csv", fields, split, val=0.2) for split in ("train", "val"))
    assert sorted(train["id"].tolist()) == list(range(40)) and val["id"].tolist() == [40] * 10
    assert (train["x"].mean().item(), train["x"].std(correction=0).item()) == pytest.approx((0, 1), abs=1e-5)


@settings(max_examples=60)
@given(
    rows=st.lists(
        st.tuples(st.text('ab,;"\n\té0', max_size=6).map(str.strip), st.floats(-1e6, 1e6, width=32)),
        min_size=1,
        max_size=8,
    ),
    separator=st.sampled_from(",;\t|"),
)
def test_whatever_the_csv_module_writes(rows, separator):
    with open("table.csv", "w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("name", "value"), *rows])
    found = read("table.csv", {"name": {"dtype": "str"}, "value": "value"}, csv={"decimal": "."})
    assert list(zip(found["name"], found["value"].tolist(), strict=True)) == rows


SHOPS = "shop,sales,price\nA,10,1.5\nB,20,2.5\n"


@pytest.mark.parametrize(
    ("rest", "line"),
    [
        ("Total,30,4\n", 4),
        ("TOTAL:,30,2\n\n,,\n", 4),  # a mean beside the sum
        (",30,4\n", 4),
        ("Subtotal,30,4\nC,5,1\nD,6,1\n", 4),
        ("C,-25,1\nGrand Total,5,5\n", 5),
    ],
)
def test_a_row_of_totals_is_refused_by_its_line(rest, line):
    Path("table.csv").write_text(SHOPS + rest)
    with pytest.raises(TrainkitError, match=f"line {line}: this is a row of totals"):
        read("table.csv", {"x": ["sales", "price"]})


def test_totals_in_another_column_can_be_skipped():
    Path("table.csv").write_text("id;shop;sales\n1;A;1,5\n2;B;2,25\n;Summe;3,75\n")
    assert read("table.csv", {"x": "sales"}, on_error="skip")["x"].tolist() == [1.5, 2.25]


@pytest.mark.parametrize("rest", ["Total,15,2\n", "Total,70,2\nC,5,1\n", "Total,7,2\nTotal,90,1\n", ",35,1\n"])
def test_a_shop_may_be_called_total(rest):
    Path("table.csv").write_text(SHOPS + rest)
    assert len(read("table.csv", {"x": ["sales", "price"]})["x"]) == 2 + rest.count("\n")


@pytest.mark.parametrize(
    ("content", "fields"), [("1,2\n3,4\n", {}), ("a,b\n3,4\n", {"a": {"key": 0, "category": True}})]
)
def test_a_first_row_that_may_be_a_header_or_a_sample_is_refused(content, fields):
    Path("table.csv").write_text(content)
    with pytest.raises(TrainkitError, match=r"line 1.*data\.csv\.header"):
        read("table.csv", fields)
