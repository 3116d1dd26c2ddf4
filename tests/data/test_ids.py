"""Vocabularies, hashes, ranges of fields, time order and the cache of parsed tables."""

import collections
import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from reading import listed, parquet, read, splits, text, write
from support import DDP

import trainkit
from trainkit import TrainkitError
from trainkit.data.ids import words as spelled

IDS = st.sampled_from(["1", "2", "10", "007", "a", "B", "zoë", "", "99999999999999999999"])


def words(path, fields, name="id", **options):
    return splits(path, fields, **options).fitted().vocabularies[name].words.to_pylist()


def in_order(ids):
    return sorted(ids, key=lambda each: (0, int(each), each) if each.isdigit() else (1, 0, each))


@settings(max_examples=60)
@given(
    ids=st.lists(IDS, min_size=1, max_size=30),
    least=st.integers(1, 3),
    most=st.integers(1, 9),
    kind=st.sampled_from(["csv", "parquet", "h5"]),
)
def test_a_vocabulary_is_a_counters(ids, least, most, kind):
    if kind == "csv":
        path = text("id,y\n" + "".join(f"{each},1\n" for each in ids))
    else:
        path = parquet(id=ids) if kind == "parquet" else write(id=np.array(ids, object))
    counts, fields = collections.Counter(ids), {"id": {"category": True, "min_count": least, "max_size": most}}
    frequent = [each for each in in_order(counts) if counts[each] >= least]
    kept = in_order(sorted(frequent, key=lambda each: -counts[each])[:most])
    assert words(path, fields) == kept
    assert listed(path, fields)["id"] == [kept.index(each) if each in kept else len(kept) for each in ids]


def test_ids_over_many_blocks_and_files():
    ids = np.random.default_rng(0).zipf(1.1, 400_000) % 10**9
    for index, half in enumerate(np.split(ids, 2)):
        text("id,filler\n" + "".join(f"{each},{'x' * 20}\n" for each in half), f"days/{index}.csv")
    assert np.array_equal(read("days", {"id": {"category": True}})["id"], np.unique(ids, return_inverse=True)[1])


def test_the_hash_is_the_documented_one():
    ids = ["a", "zoë", "", "7", "007"]
    expected = [xxhash.xxh3_64_intdigest(each.encode()) % 1000 for each in ids]
    for path in (text("id,y\n" + ",1\n".join([*ids, ""])), parquet(id=ids), write(id=np.array(ids, object))):
        assert listed(path, {"id": {"hash": 1000}})["id"] == expected
    assert listed(write(id=[7]), {"id": {"hash": 1000}})["id"] == expected[3:4]
    assert splits("data.h5", {"id": {"hash": 1000}}).fitted().vocab("id") == 1000


def test_a_history_and_its_target_share_rows():
    rows = [{"item": "c", "history": ["a", "c"]}, {"item": "b", "history": ["d"]}]
    path = text("\n".join(map(json.dumps, rows)), "rows.jsonl")
    found = listed(path, {"history": {"category": "item"}, "item": {"category": True}})
    assert found == {"item": [2, 1], "history": [[0, 2], [3, 4]], "history_lengths": [2, 1]}
    hashed = listed(path, {"item": {"hash": 99}, "history": {"category": "item"}})
    assert hashed["item"][0] == hashed["history"][0][1]


def test_a_vocabulary_from_a_file():
    text("\ufeffz\r\na\r\nnever\r\n", "catalogue.txt")
    assert listed(text("id\na\nnew\nz\n"), {"id": {"vocabulary": "catalogue.txt"}})["id"] == [1, 3, 0]


def test_ranges_of_fields():
    path = text("1\t\t5\tx\tp\n0\t3\t6\ty\t\n")
    fields = {"label": 0, "numbers": {"key": "{1..2}", "fill": 0}, "C{1..2}": {"key": 3, "category": True}}
    assert listed(path, fields) == {"label": [1, 0], "numbers": [[0, 5], [3, 6]], "C1": [0, 1], "C2": [1, 0]}


def test_an_override_may_name_a_range():
    words = "data.fields={label:0}", "data.fields.C{1..2}={key:1,category:true}", "data.fields.C{1..2}.min_count=2"
    run = trainkit.run("recipe=recsys", *words, "trainer.monitor=val/loss", train=text("1,x,p\n0,x,q\n1,y,q\n"))
    saved = json.loads(Path(run["folder"], "checkpoints/last/encoding.json").read_text())
    assert saved["vocabularies"] == {"C1": ["x"], "C2": ["q"]}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"id": {"vocabulary": "twice.txt"}}, "twice.txt has the id 'a' on line 1 and again on line 3"),
        ({"id": {"vocabulary": "absent.txt"}}, "data.fields.id.vocabulary=absent.txt"),
        ({"id": {"category": True}, "past": {"key": "id", "category": "idd"}}, "category=idd .*Did you mean id"),
        ({"id": {"category": True, "hash": 5, "min_count": 2}}, "only one of these"),
        ({"id": {"min_count": 2}}, "Add category: true"),
        ({"C{1..3}": {"key": ["id"]}}, "is 3 fields"),
    ],
)
def test_bad_fields(fields, expected):
    text("a\nb\na\n", "twice.txt")
    with pytest.raises(TrainkitError, match=expected):
        read(text("id\na\n"), fields)


def test_the_end_of_the_data_is_held_out_in_the_order_of_days():
    for day in (1, 2, 10):
        text(f"day\n{day}\n{day}\n", f"days/day_{day}.csv")
    options = {"val": {"last": 0.34}}
    assert [listed("days", split=each, **options)["day"] for each in ("train", "val")] == [[1, 1, 2, 2], [10, 10]]
    assert listed("days", split="val", file_order="name", **options)["day"] == [2, 2]


def test_the_cache_is_used_and_changes_no_result(caplog):
    def opened(**options):
        caplog.clear()
        return listed("table.csv", fields, cache="cache", **options), "already parsed" in caplog.text

    caplog.set_level("INFO", "trainkit")
    fields = {"id": {"category": True}, "x": "x"}
    text("Title\nid,x\nb,1\na,2\na,3\n")
    expected = {"id": [1, 0, 0], "x": [1, 2, 3]}
    assert [opened(), opened()] == [(expected, False), (expected, True)] and "taken for a title" in caplog.text
    assert listed("table.csv", fields, cache=False) == expected

    fields["id"]["min_count"] = 2
    assert opened() == (expected, True) and not opened(csv={"quote": None})[1]

    before = os.stat("table.csv")
    text("Title\nid,x\nb,1\na,2\nb,9\n")
    os.utime("table.csv", ns=(before.st_atime_ns, before.st_mtime_ns))
    expected = {"id": [0, 1, 0], "x": [1, 2, 9]}
    assert opened() == (expected, False)

    for entry in Path("cache").glob("*.parsed"):
        entry.write_bytes(b"\xff" + entry.read_bytes()[1:])
        entry.with_suffix(".0a0a0a0a.partial").write_bytes(b"what a killed run left")
    assert opened() == (expected, False) and not list(Path("cache").glob("*.partial"))


def test_old_entries_leave_the_cache_and_other_files_stay():
    read(text("x\n1\n"), cache="cache")
    for path in [*Path("cache").iterdir(), text("mine", "cache/notes.parsed")]:
        os.utime(path, (0, 0))
    read(text("x\n2\n", "other.csv"), cache="cache")
    assert len(list(Path("cache").glob("*.parsed"))) == 2 and Path("cache/notes.parsed").exists()


def test_ranks_share_one_parse(two_ranks):
    words = "recipe=recsys", "data.cache=cache", "trainer.max_steps=1", "data.val=0.01", "task.metrics={}"
    two_ranks(lambda: trainkit.run(*words, "trainer.monitor=val/loss", *DDP))
    assert len(list(Path("cache").glob("*.parsed"))) == 1


SPELLINGS = st.text("019", max_size=22) | st.text("a\0é", max_size=11) | st.just("9" * 400)
SPELLINGS |= st.text("ab", max_size=2).map("same start {} and same end".format)


@given(st.lists(st.lists(SPELLINGS, max_size=12), max_size=6))
def test_ids_are_numbered_and_sorted_as_python_does_it(blocks):
    dictionary, codes, flat = spelled.Dictionary(patience=0), [], [each for block in blocks for each in block]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trainkit.data.ids.words._HASHED_TOGETHER", 4)
        for block in blocks:
            dictionary.add(pa.array(block, pa.large_string()), codes.extend)
        dictionary.flush()
    found = dictionary.words.to_pylist()
    assert found == list(dict.fromkeys(flat)) and [found[each] for each in codes] == flat
    assert [found[each] for each in spelled.in_order(dictionary.words)] == in_order(found)
