"""`export.since`."""

import json
import shutil
import tempfile
from pathlib import Path

import pyarrow.parquet
import pytest
import torch
from daily import TABLES, WORDS, day, exported, runner
from safetensors.torch import load_file
from support import ROOT, close, refusal

import trainkit
from trainkit.checkpoint import blocks

FIELDS = {"users": "user", "items": "item"}


def served(run):
    """A whole export as a server holds it: each table by id, or by row if it is hashed, and the dense weights."""
    weights, ids = exported(run)
    tables = {}
    for table, field in FIELDS.items():
        rows = weights.pop(f"{table}.weight").tolist()
        tables[table] = dict(zip([*ids[field], None] if field in ids else range(len(rows)), rows, strict=True))
    return tables, weights


def changes(run, since):
    folder = Path(tempfile.mkdtemp(dir="."))
    trainkit.run("command=export", f"checkpoint.load={run}", f"export.since={since}", f"output={folder}")
    return folder


def rows_in(path):
    return dict(zip(*pyarrow.parquet.read_table(path).to_pydict().values(), strict=True))


def require_just_the_changes(run, since):
    (before, _), (after, dense), folder = served(since), served(run), changes(run, since)
    for table in FIELDS:
        keys = before[table].keys() | after[table].keys()
        expected = {key: after[table].get(key) for key in keys if after[table].get(key) != before[table].get(key)}
        assert rows_in(folder / f"{table}.parquet") == expected
    close(load_file(folder / "model.safetensors"), dense, 0)
    return folder


@pytest.mark.parametrize("layout", ["tables", "bf16", "two processes"])
def test_only_the_rows_that_changed_came_or_went(layout, two_ranks):
    train = runner(layout, two_ranks, "data.fields.user.evict_after=2", "data.fields.item={hash:11}")
    first = train(day("abcdefgh", "pqrstuvw"))
    second = train(day("agh7"), first)
    third = train(day("aaaZ"), second)
    folder = require_just_the_changes(third, second)
    assert set(rows_in(folder / "users.parquet")) == {*"aZbcdef", None}  # g and h have only moved
    assert pyarrow.parquet.read_schema(folder / "users.parquet").names == ["id", "vector"]
    assert pyarrow.parquet.read_schema(folder / "items.parquet").names == ["row", "vector"]
    assert not (folder / "model.vocabularies.json").exists()
    require_just_the_changes(third, first)


def test_between_the_checkpoints_of_a_resumed_run(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", 4096)
    train = runner("tables", None, "hydra.run.dir=run", "checkpoint={load:auto,every:1,keep:9}", "model.width=300")
    file = day(f"u{each}" for each in range(40))
    for steps in (2, 3):
        train(file, None, f"trainer.max_steps={steps}")
    steps = sorted(Path("run/checkpoints").glob("step-*"))
    assert len(rows_in(require_just_the_changes(steps[2], steps[0]) / "users.parquet")) == 9
    assert not rows_in(require_just_the_changes(steps[1], steps[1]) / "users.parquet")
    assert "no ancestor" in refusal(
        "command=export", f"checkpoint.load={steps[0]}", f"export.since={steps[1]}", "output=o"
    )


def test_dense_rows_come_with_their_new_vocabulary():
    train = runner("tables", None)
    first = train(day("ab", "pq"))
    folder = changes(train(day("ab", "pz"), first), first)
    assert json.loads((folder / "model.vocabularies.json").read_text())["vocabularies"]["item"] == list("pqz")


def test_each_days_changes_name_the_day_before():
    train, file = runner("tables", None), day("ab")
    runs = [train(file)]
    runs += [train(file, None, f"checkpoint.weights={runs[0]}")]
    runs += [train(file, runs[1])]
    one, other = (json.loads((changes(runs[n + 1], runs[n]) / "changes.json").read_text()) for n in range(2))
    assert one["since"] != one["until"] == other["since"]


def test_a_sibling_or_a_twin_is_no_ancestor():
    train, file = runner("tables", None), day("ab")
    first, twin = train(file), train(file)
    second, sibling = train(file, first), train(file, first)
    for since in (twin, sibling):
        message = refusal("command=export", f"checkpoint.load={second}", f"export.since={since}", "output=out")
        assert f"export.since={since} is no ancestor" in message
    assert not Path("out").exists()


def test_a_folder_with_files_and_another_format_are_refused():
    trainkit.run(*WORDS, TABLES, f"data.train={day('ab')}", "hydra.run.dir=run")
    words = "from_run=run", "command=export", "export.since=run"
    assert "would be overwritten" in refusal(*words, "output=.")
    assert "export.format=pretrained" in refusal(*words, "output=out", "export.format=pretrained")


def test_since_a_run_of_the_release():
    shutil.copytree(ROOT / "tests/fixtures/07a5150/shifted-rows", ".", symlinks=True, dirs_exist_ok=True)
    later = trainkit.run("from_run=run", "trainer.max_steps=null", "parallel={}")["folder"]
    folder, (before, ids), (after, _) = changes(later, "run"), exported("run"), exported(later)
    for name, table in json.loads((folder / "changes.json").read_text())["tables"].items():
        keys = [*ids[table["vocabulary"]], None] if table["vocabulary"] else range(table["rows"])
        rows = dict(zip(keys, before[name].tolist(), strict=True)) | rows_in(folder / table["file"])
        close(torch.tensor(list(rows.values())), after[name], 0)
