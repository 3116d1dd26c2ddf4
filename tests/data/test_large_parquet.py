"""Parquet in a bucket that is larger than the cache gives what pyarrow wrote, and what a copy on a disk gives."""

import contextlib
import os
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from reading import read, splits, text
from support import close, weights

import trainkit
from trainkit import TrainkitError
from trainkit.data.readers.tabular import parquet

pytestmark = pytest.mark.slow
ROWS, CACHE, DAYS = 24_000, 1_100_000, "memory://large/days"
BOUNDED = {"cache": "cache", "cache_size": CACHE, "batch_size": 500}
SHUFFLED = BOUNDED | {"shuffle": True, "shuffle_buffer": 600_000}
NUMBERS = {"row": "row", "x": {"key": "x{0..11}", "dtype": "float64"}}


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(parquet, "_ROWS", 700)


@pytest.fixture
def table():
    """Three files, in `days` and at `DAYS`. Their row groups do not end where parts do."""
    generator, rows = np.random.default_rng(0), np.arange(ROWS)
    users = np.char.add("u", generator.integers(3000, size=ROWS).astype(str))
    table = pa.table(
        {f"x{index}": generator.random(ROWS) for index in range(12)}
        | {
            "row": rows,
            "user": pa.array(users).cast(pa.string_view()),
            "shop": pa.array(rows // 1000 % 7).cast(pa.string()).dictionary_encode(),
            "seen": [list(range(row % 50, row % 50 + row % 4)) for row in range(ROWS)],
            "note": ["7" if 9000 < row < 12_000 else f"note {row}" for row in range(ROWS)],
            "stock": pa.array(rows, mask=rows % 500 == 7),
            "price": pa.array(rows * 0.5, mask=(rows % 997 == 5) | (rows // 1500 == 3)),
        }
    )
    for day in range(3):
        path = text("", f"days/day={day}/part.parquet")
        pyarrow.parquet.write_table(table[day * ROWS // 3 :][: ROWS // 3], path, row_group_size=3000)
        fsspec.filesystem("memory").pipe(f"large/{path}", Path(path).read_bytes())
    yield table
    fsspec.filesystem("memory").rm("large", recursive=True)


def as_lists(batches):
    return [
        [
            {name: each.tolist() if torch.is_tensor(each) else each for name, each in part.fields.items()}
            for part in batch
        ]
        for batch in batches
    ]


def bytes_on_disk():
    """Of the files in the cache's folder, those without a name too."""
    found, folder = {}, os.path.abspath("cache")
    for path in [*Path("/proc/self/fd").iterdir(), *Path(folder).iterdir()]:
        with contextlib.suppress(OSError):
            if os.path.realpath(path).startswith(folder):
                found[path.stat().st_ino] = path.stat().st_size
    return sum(found.values())


def test_by_default_a_table_that_fits_the_disk_is_kept_whole(table, monkeypatch):
    monkeypatch.setattr("trainkit.data.storage.bucket._USUAL_CACHE", CACHE)
    source = splits(DAYS, NUMBERS, cache="cache", batch_size=500).get("train")
    assert source.samples == ROWS
    assert sum(path.stat().st_size for path in Path("cache").glob("*.parsed")) > ROWS * 12 * 8


@pytest.mark.parametrize("options", [BOUNDED, SHUFFLED], ids=["in order", "shuffled"])
def test_the_disk_holds_no_more_than_the_cache(table, options):
    source, parts, held = splits(DAYS, NUMBERS, **options).get("train"), [], []
    for (part,) in source.batches(0, 0, 0, 1):
        parts.append(part.fields)
        held.append(bytes_on_disk())
    rows, x = (torch.cat([part[name] for part in parts]).numpy() for name in NUMBERS)
    assert np.array_equal(np.sort(rows), np.arange(ROWS))
    assert np.array_equal(x, np.stack([table[f"x{index}"] for index in range(12)], 1)[rows])
    assert max(held) < 1.05 * CACHE < x.nbytes / 1.9


def test_every_kind_of_field_and_split_is_as_on_a_disk(table):
    fields = {
        "x": {"key": "x{0..5}", "standardize": True},
        "user": {"category": True, "min_count": 5},
        "hashed": {"key": "user", "hash": 100},
        "shop": {"category": True},
        "seen": {"category": True},
        "counts": "seen",
        "note": "note",
        "price": "price",
        "stock": {"fill": 0.5},
        "day": "day",
    }
    options = SHUFFLED | {"shuffle_buffer": 3_000_000, "val": {"fraction": 0.2, "by": "user"}, "on_error": "skip"}
    remote, local = (splits(path, fields, **options) for path in (DAYS, "days"))
    assert remote.get("train").resume_conditions() == local.get("train").resume_conditions()
    for split, start in (("train", 30), ("val", 7)):
        found, wanted = (as_lists(each.get(split).batches(2, start, 1, 2)) for each in (remote, local))
        assert found == wanted
    for name, vocabulary in local.fitted().vocabularies.items():
        assert remote.fitted().vocabularies[name].words.equals(vocabulary.words)
    assert len(remote.skipped.records) == table["price"].null_count


def test_a_shuffled_epoch_is_parsed_as_often_as_the_warning_says(table, monkeypatch, caplog):
    source, opened, blocks = splits(DAYS, NUMBERS, **SHUFFLED).get("train"), [], parquet.blocks
    monkeypatch.setattr(parquet, "blocks", lambda file, *rest: opened.append(file) or blocks(file, *rest))
    list(source.batches(0, 0, 0, 1))
    assert "a shuffled one about 4 times" in caplog.text
    assert len(opened) == 3 * 4


def test_rows_so_large_that_they_are_shuffled_exactly(table, monkeypatch):
    monkeypatch.setattr("trainkit.data.stores.parts._LARGE_ROW", 1)
    monkeypatch.setattr("trainkit.data.sources.arrays._SLAB_ROWS", 500)
    remote, local = (splits(path, NUMBERS, **SHUFFLED).get("train").batches(0, 45, 0, 1) for path in (DAYS, "days"))
    assert as_lists(remote) == as_lists(local)


def test_windows(table):
    options = SHUFFLED | {"window": {"length": 4, "stride": 3}}
    assert read(DAYS, NUMBERS, **options)["x"].equal(read("days", NUMBERS, **options)["x"])


def test_an_object_that_is_replaced_gives_none_of_its_new_rows(bucket, monkeypatch):
    def upload(value):
        pyarrow.parquet.write_table(pa.table({"x": np.full(120_000, value)}), "x.parquet", row_group_size=50_000)
        bucket["x.parquet"] = Path("x.parquet").read_bytes()

    monkeypatch.setattr(parquet, "_ROWS", 5000)
    upload(1)
    source = splits(f"{bucket}/x.parquet", **SHUFFLED, on_error="skip").get("train")
    next(batches := source.batches(0, 0, 0, 1))
    upload(2)
    with pytest.raises(TrainkitError, match=r"x\.parquet was replaced during the run"):
        for _ in range(2):  # its few bytes may all be cached, and then the next epoch tells
            assert all(part.fields["x"].max() == 1 for (part,) in batches)
            batches = source.batches(1, 0, 0, 1)


def test_a_larger_cache_keeps_what_a_smaller_one_could_not(table):
    splits(DAYS, NUMBERS, **BOUNDED).get("train")
    source = splits(DAYS, NUMBERS, cache="cache").get("train")
    fsspec.filesystem("memory").pipe("large/days/day=1/part.parquet", b"gone")
    assert sum(part.rows for (part,) in source.batches(0, 0, 0, 1)) == ROWS


def test_a_run_resumes_from_an_address_as_if_unbroken(table):
    words = "model={_target_:torch.nn.Linear,in_features:12,out_features:1}", "task.loss=torch.nn.MSELoss"
    words += "task.target=y", "data.fields={x:{key:'x{0..11}'},y:{key:[x0]}}", "data.shuffle_buffer=600000"
    words += "data.batch_size=1000", "trainer.epochs=1", f"data.cache_size={CACHE}"
    unbroken = trainkit.run(*words, "data.train=days")
    begun = trainkit.run(*words, "data.train=days", "trainer.max_steps=9")
    resumed = trainkit.run(*words, f"data.train={DAYS}", f"checkpoint.load={begun['folder']}")
    close(weights(resumed), weights(unbroken), 0)


def test_kept_columns(table):
    source = splits("days", NUMBERS, test=DAYS, **BOUNDED).for_predicting([], [], ["user", "price"]).get("test")
    kept = pa.concat_tables(pa.table(part.kept) for (part,) in source.batches(0, 0, 0, 1))
    assert kept.to_pydict() == table.select(["user", "price"]).to_pydict()
