"""Every line of a file is a sample, a header, a blank, or named in a message."""

import csv
import io
import logging
import os
import re

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reading import listed, parquet, read, splits, text, write
from support import refusal

import trainkit
from trainkit import TrainkitError

TEXT = {name: {"dtype": "str"} for name in "abc"}
NO_CACHE = {"cache": False}


@pytest.mark.parametrize(
    ("third", "fifth", "cause"),
    [('"Great', "long", "line 3: a quote opens a cell and never closes"), ('"Great', 'a 5" disk', "line 3.*line 5")],
)
def test_a_quote_never_swallows_rows(third, fifth, cause):
    path = text(f"y\treview\n1\tfine\n1\t{third}\n0\tdull\n0\t{fifth}\n")
    with pytest.raises(TrainkitError, match=cause + r".*data\.csv\.quote=null"):
        read(path)
    assert listed(path, csv={"quote": None})["review"] == ["fine", third, "dull", fifth]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [('1,"big\n0,small\n1,5"\n', "line 2 to line 4 look like rows"), ('1,"big" one\n', "goes on after")],
)
def test_quotes_that_happen_to_pair_up_are_refused(rows, cause):
    with pytest.raises(TrainkitError, match=cause + r".*data\.csv\.quote=null"):
        read(text(f"y,size\n{rows}"))


@pytest.mark.parametrize("other", ["a, b", "a\nb"])
def test_a_cell_may_look_like_rows_in_a_file_that_needs_its_quotes(other, caplog):
    assert listed(text(f'y,size\n1,"big\n0,small"\n0,"{other}"\n'))["size"] == ["big\n0,small", other]
    assert not caplog.text


def test_another_quote():
    assert listed(text("a,b\n'x,y',1\n"), csv={"quote": "'"}) == {"a": ["x,y"], "b": [1]}


@pytest.mark.parametrize("first", ["1,,", ",,3", "word,,"])
def test_a_sparse_first_row_is_no_title(first):
    found = listed(text(f"{first}\n4,5,6\n7,8,9\n"), {"a": {"key": 0, "dtype": "str"}, "c": {"key": 2, "fill": 0}})
    assert found == {"a": [first.split(",")[0], "4", "7"], "c": [int(first.split(",")[2] or 0), 6, 9]}


def test_lines_that_give_no_sample_are_named(caplog):
    assert listed(text("Report\na,b\n1,2\n,\na,b\n3,4\n"), {"a": "a", "b": "b"}) == {"a": [1, 3], "b": [2, 4]}
    assert sorted(re.findall(r"table\.csv, line (\d)", caplog.text)) == ["1", "4", "5"]


@pytest.mark.slow
def test_a_wide_table():
    names, values = [f"g{index}" for index in range(30_000)], np.arange(90_000).reshape(3, -1)
    path = text("\n".join(",".join(map(str, row)) for row in [names, *values]))
    assert listed(path, {"x": {"key": "g{0..29999}"}})["x"] == values.tolist()


@pytest.mark.parametrize("name", ["it's.csv", 'a "b".csv', "a,b [1].csv", "día=1 $x.csv"])
def test_odd_paths(name):
    trainkit.run("command=convert", "output=out.h5", train=text("x\n5\n", name))
    assert h5py.File("out.h5")["x"][:].tolist() == [5]


@pytest.mark.parametrize("field", ["{category:true}", "{dtype:str}"])
def test_a_nul_character_is_named(field):
    words = "command=convert", "output=out.h5", f"data.fields.a={field}"
    assert "NUL" in refusal(*words, train=text('{"a": "x\\u0000y"}\n', "table.jsonl"))
    assert "NUL" in refusal(*words, train=text("a\nx\0yz\n"))
    assert not os.path.exists("out.h5")


def test_a_day_in_another_format_is_not_left_out():
    for name in ("day_1.csv", "day_1.md", "README.md"):
        text("x\n1\n", f"days/{name}")
    assert listed("days") == {"x": [1]}
    text("x\n2\n", "days/day_2.csv.part")
    with pytest.raises(TrainkitError, match=r"would lack days/day_2\.csv\.part"):
        read("days")


def test_a_folder_as_pandas_reads_it(caplog):
    frame = pd.DataFrame({"day": [2, 1, 1], "town": ["a b", "x/y", "a b"], "x": [1.5, 2.5, 3.5]})
    frame.to_parquet("table", partition_cols=["day", "town"])
    parquet("table/_temporary/0/part-0.parquet", x=[9.0])
    text("", "table/_SUCCESS")
    text("junk", "table/day=1/.part-0.crc")
    expected = {name: each.tolist() for name, each in pd.read_parquet("table").items()}
    assert listed("table") == expected and "_temporary" in caplog.text


def replace(path):
    os.replace(write("new.h5", other=np.zeros((40_000, 4), "f4"), x=np.ones((40_000, 4), "f4")), path)


def rewrite(path):
    with open(path, "r+b") as file:
        file.seek(-1000, os.SEEK_END)
        file.write(bytes(1000))


@pytest.mark.parametrize("options", [{}, {"chunks": (2048, 4), "compression": "gzip"}, {"compression": "lzf"}])
@pytest.mark.parametrize(
    ("change", "word"),
    [(replace, "replaced"), (rewrite, "changed"), (lambda p: os.truncate(p, 999), "truncated"), (os.remove, "removed")],
)
def test_a_file_that_changes_during_the_run_is_named(change, word, options):
    path = write(x=np.ones((40_000, 4), "f4"), options=options)
    os.utime(path, (0, 0))
    source = splits(path, shuffle=True, shuffle_buffer="100kB").get("train")
    batches = source.batches(0, 0, 0, 1)
    next(batches)
    change(path)
    with pytest.raises(TrainkitError, match=rf"data\.h5 was {word}"):
        for batch in batches:
            assert (batch[0].fields["x"] == 1).all()


def test_a_table_that_was_parsed_is_safe_from_changes():
    source = splits(text("x\n1\n2\n"), shuffle_buffer=1).get("train")
    text("x\n")
    assert source.peek(2)[0][0].fields["x"].tolist() == [1, 2]


class Warnings(logging.Handler):
    def __enter__(self):
        self.said = []
        logging.getLogger("trainkit").addHandler(self)
        return self.said

    def __exit__(self, *_):
        logging.getLogger("trainkit").removeHandler(self)

    def emit(self, record):
        self.said += [record.getMessage()] * (record.levelno >= logging.WARNING)


CELLS = st.sampled_from(["x", "y z", "", "1", "é", '"q"', '"a,b"', '"l\nm"', '"d""e"', '5"', '"', '""', " ", "\t"])
ROWS = st.lists(CELLS, min_size=3, max_size=3) | st.lists(CELLS, max_size=4)
LINES = st.lists(ROWS.map(",".join) | st.text('ab,"\n ', max_size=8), max_size=6)


def filled(rows):
    return [[cell.strip() for cell in row] for row in rows if any(cell.strip() for cell in row)]


@pytest.mark.slow
@settings(max_examples=500)
@given(lines=LINES, end=st.sampled_from(["\n", "\r\n"]), quote=st.sampled_from(['"', None]))
def test_any_text_gives_the_rows_of_csv_and_arrow_or_a_refusal(lines, end, quote):
    content = "\n".join(["a,b,c", "first,row,here", *lines]).replace("\n", end)
    try:
        with Warnings() as said:
            options = {"separator": ",", "quote": quote}
            found = listed(text(content), TEXT, csv=options, **NO_CACHE)
    except TrainkitError as error:
        assert re.search(r"table\.csv, line \d", str(error))
        return
    quoting = csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE
    expected = filled(csv.reader(io.StringIO(content, newline=""), quoting=quoting))[1:]
    ours = filled(zip(*found.values(), strict=True))
    assert ours == [row[:3] for row in expected] and not any(cell for row in expected for cell in row[3:]), said
    if all(len(row) == 3 for row in expected):
        table = pyarrow.csv.read_csv(
            io.BytesIO(content.encode() + b"\n"),
            parse_options=pyarrow.csv.ParseOptions(
                quote_char=quote or False, newlines_in_values=True, invalid_row_handler=lambda _: "skip"
            ),
            convert_options=pyarrow.csv.ConvertOptions(column_types=dict.fromkeys("abc", pa.string())),
        )
        assert ours == filled(row.values() for row in table.to_pylist())


@settings(max_examples=300)
@given(st.binary(max_size=40) | st.text('ab1.,;\t|:"{}[]\n\r \0\ufeffé=sep', max_size=40).map(str.encode))
def test_any_bytes_give_rows_or_a_message(content):
    try:
        found = listed(text(content), **NO_CACHE)
    except TrainkitError as error:
        assert "table.csv" in str(error)
    else:
        assert len({len(each) for each in found.values()}) == 1


@pytest.mark.slow
@settings(max_examples=200)
@given(st.lists(st.from_regex(r"\A[-+]?[0-9]{0,20}\.?[0-9]{0,4}([eE][-+]?[0-9]{1,2})?\Z"), min_size=1, max_size=4))
def test_numbers_are_pythons_or_refused(cells):
    path = text("x,y\n" + "".join(f"{cell},0.5\n" for cell in cells))
    try:
        expected = [float(cell) for cell in cells]
    except ValueError:
        with pytest.raises(TrainkitError, match="the column x"):
            read(path, {"x": {"dtype": "float64"}}, **NO_CACHE)
    else:
        assert listed(path, {"x": {"dtype": "float64"}}, **NO_CACHE)["x"] == expected
