"""Absurd sizes are refused, with the limit that they pass."""

import gzip

import pytest
from reading import listed, parquet, read, splits, text

from trainkit import TrainkitError, limits


def over(limit):
    return pytest.raises(TrainkitError, match=f"over the limit of {limit:,}")


@pytest.mark.parametrize(
    ("name", "start"), [("t.csv.gz", b"a\n1\n"), ("t.jsonl.gz", b'{"a": 1}\n{"a": "'), ("t.csv.gz", b'a\n"\n')]
)
def test_an_endless_line(name, start):
    path = text(gzip.compress(start) + gzip.compress(b"x" * 2**22) * 1000, name)
    with over(limits.LINE_BYTES):
        read(path)


def test_an_endless_quoted_cell(monkeypatch):
    monkeypatch.setattr(limits, "LINE_BYTES", 1000)
    with over(1000):
        read(text('a\n"' + "short line\n" * 200))


@pytest.mark.parametrize(
    "write",
    [
        lambda names: text(",".join(names) + "\n" + ",".join("1" * len(names)) + "\n"),
        lambda names: text("{" + ",".join(f'"{name}": 1' for name in names) + "}\n", "table.jsonl"),
        lambda names: parquet(**{name: [1] for name in names}),
    ],
    ids=["csv", "jsonl", "parquet"],
)
def test_columns(write, monkeypatch):
    monkeypatch.setattr(limits, "COLUMNS", 5)
    assert len(read(write("abcde"))) == 5
    with over(5):
        read(write("abcdef"))


def test_separators_in_quotes_are_no_columns():
    cell = "1," * limits.COLUMNS
    assert listed(text(f'a,b\n"{cell}",2\n'), {"a": {"dtype": "str"}}) == {"a": [cell]}


@pytest.mark.parametrize(
    "fields",
    [
        {f"C{{1..{10**30}}}": {}},
        {"x": {"key": f"{{1..{10**9}}}"}},
        {"x": {"key": ["g{1..60000}"] * 10_000}},
    ],
)
def test_ranges(fields):
    with over(limits.FIELDS_IN_A_RANGE):
        splits("table.csv", fields)


def test_a_hash():
    with over(limits.HASH_ROWS):
        splits("table.csv", {"x": {"hash": limits.HASH_ROWS + 1}})


def test_a_window():
    with over(limits.WINDOW_ROWS):
        splits("table.csv", window={"length": 10**12})


def test_a_stride_past_the_end_gives_one_window():
    assert listed(text("x\n1\n2\n3\n"), window={"length": 2, "stride": 10**30}) == {"x": [[1, 2]]}


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"patch": {"size": [10**6, 10**6]}}, limits.SAMPLE_NUMBERS),
        ({"patch": {"size": [8], "per_sample": 10**20}}, limits.PATCHES_PER_SAMPLE),
        ({"fields": {"x": {"shape": [-1, 10**6, 10**6]}}}, limits.SAMPLE_NUMBERS),
        ({"val": {"folds": 10**20}}, limits.FOLDS),
    ],
)
def test_patches_shapes_and_folds(options, limit):
    with over(limit):
        splits("table.csv", **options)
