"""Checkpoints and outputs at an address."""

import io
import os
from pathlib import Path

import pyarrow.parquet
import pytest
import safetensors.torch
from models import mlp, vectors
from support import close, refusal, weights

import trainkit

IDS = 'model={_target_:torch.nn.Embedding,num_embeddings:"${vocab:id}",embedding_dim:1}', "task.target=y"
IDS += "data.fields={id:{category:true},y:[y]}", "task.loss=torch.nn.MSELoss", "data.train=t.csv", "data.val=t.csv"


@pytest.fixture
def run(bucket):
    Path("t.csv").write_text("id,y\n" + "".join(f"user-number-{row},{row % 2}\n" for row in range(400)))
    trainkit.run(*IDS, "hydra.run.dir=run", f"checkpoint.mirror={bucket}/a")
    return f"{bucket}/a"


@pytest.mark.parametrize("inside", ["", "/checkpoints/best", "/checkpoints/step-00000002"])
def test_predictions_go_from_a_mirror_to_an_address(bucket, run, inside, capsys):
    words = "command=predict", "data.test=t.csv"
    trainkit.run("from_run=run", *words, "output=p.parquet")
    summary = trainkit.run(f"from_run={run}{inside}", *words, f"output={bucket}/out/p.parquet")
    assert pyarrow.parquet.read_table(io.BytesIO(bucket["out/p.parquet"])) == pyarrow.parquet.read_table("p.parquet")
    assert summary["output"] == f"{bucket}/out/p.parquet"
    assert "transfers" not in capsys.readouterr().out
    assert not os.listdir(Path(os.environ["XDG_CACHE_HOME"], "trainkit/transfers"))


def test_an_export_at_an_address_starts_a_run_with_its_vocabularies(bucket, run):
    trainkit.run("from_run=run", "command=export", f"output={bucket}/out/m.safetensors")
    assert bucket.keys("out/") == ["m.inputs.json", "m.safetensors", "m.vocabularies.json"]
    close(safetensors.torch.load(bucket["out/m.safetensors"]), weights("run"), 0)
    Path("t.csv").write_text("id,y\nuser-number-3,1\n")
    started = trainkit.run(*IDS, f"checkpoint.weights={bucket}/out/m.safetensors", "trainer.max_steps=0")
    close(weights(started), weights("run"), 0)


def test_an_export_that_cannot_be_sent_whole_leaves_the_last_one(bucket, run):
    for name in ("m.safetensors", "m.vocabularies.json"):
        bucket[f"out/{name}"] = b"old"
    bucket.server.misbehave(denied="vocabularies")
    assert "cannot write" in refusal("from_run=run", "command=export", f"output={bucket}/out/m.safetensors")
    bucket.server.misbehave()
    assert [bucket[f"out/{key}"] for key in bucket.keys("out/")] == [b"old", b"old"]


def test_a_run_is_extended_from_its_mirror(run):
    words = "from_run=run", "checkpoint.mirror=null"
    expected = weights(trainkit.run(*words, "checkpoint.extend=run"))
    close(weights(trainkit.run(*words, f"checkpoint.extend={run}")), expected, 0)


def test_a_local_address_is_protected_like_a_path():
    Path("t.csv").write_text("id,y\na,1\n")
    assert "would be overwritten" in refusal(*IDS, "command=predict", "data.test=t.csv", "output=file://t.csv")


def test_a_mirror_around_the_run_folder_is_refused():
    assert "folder of its own" in refusal(*IDS, "checkpoint.mirror=.")


def test_an_address_from_the_environment_is_not_recorded(tmp_path, monkeypatch):
    Path("t.csv").write_text("id,y\na,1\n")
    monkeypatch.setenv("MIRROR", f"file://{tmp_path}/passw0rd")
    trainkit.run(*IDS, "checkpoint.mirror=${oc.env:MIRROR}")
    trainkit.run("from_run=${oc.env:MIRROR}", "trainer.epochs=2")
    assert not [path for path in Path().rglob("*") if path.is_file() and b"passw0rd" in path.read_bytes()]


def test_a_missing_run_is_named(bucket):
    assert f"{bucket}/none does not exist" in refusal(
        f"checkpoint.load={bucket}/none", "command=export", "output=m.safetensors"
    )


@pytest.mark.parametrize("key", ["hydra.run.dir", "data.cache"])
def test_an_address_for_a_local_folder_is_refused(key):
    assert f"{key}=memory://a/b is an address" in refusal(*IDS, f"{key}=memory://a/b")
    assert not os.listdir()


@pytest.mark.parametrize("address", ["memory://me:passw0rd@host/a", "memory://host/a?X-Amz-Signature=passw0rd"])
@pytest.mark.parametrize("key", ["checkpoint.mirror", "data.train", "from_run"])
def test_credentials_in_an_address_are_refused_before_anything_is_written(key, address):
    message = refusal(*IDS, f"{key}='{address}'")
    assert "credentials" in message
    assert "passw0rd" not in message
    assert not os.listdir()


def test_an_unknown_kind_of_address_is_refused():
    assert "cannot open nowhere://a" in refusal(*IDS, "checkpoint.mirror=nowhere://a")


@pytest.mark.parametrize("pattern", ["p/day=*", "p/**/*.csv", "p*", "p", "p/day=1/t.csv"])
def test_an_output_does_not_replace_an_input_however_that_is_named(bucket, run, pattern):
    bucket["p/day=1/t.csv"] = before = Path("t.csv").read_bytes()
    words = "from_run=run", "command=predict", f'data.test="{bucket}/{pattern}"'.replace("s3:", "s3a:")
    assert "among the job's inputs" in refusal(*words, f'output="{bucket}/p/day=1/t.csv"')
    assert bucket["p/day=1/t.csv"] == before


def test_an_output_may_lie_beside_a_mirrors_files_but_not_replace_them(run):
    words = "command=predict", "data.test=t.csv"
    assert "among the files of the run" in refusal("from_run=run", *words, f"output={run}/metrics.jsonl")
    for _ in range(2):
        assert trainkit.run(f"from_run={run}", *words, f"output={run}/p.csv")["output"] == f"{run}/p.csv"


def test_an_export_leaves_nothing_of_the_one_before(bucket, run):
    trainkit.run("from_run=run", "command=export", f"output={bucket}/out/m.safetensors")
    other = trainkit.run("task.loss=torch.nn.MSELoss", f"checkpoint.mirror={bucket}/best", model=mlp(), train=vectors())
    trainkit.run(f"checkpoint.load={bucket}/best", "command=export", f"output={bucket}/out/m.safetensors")
    assert bucket.keys("out/") == ["m.safetensors"]
    close(safetensors.torch.load(bucket["out/m.safetensors"]), weights(other), 0)


@pytest.mark.parametrize("key", ["checkpoint.mirror", "data.val", "checkpoint.weights"])
def test_a_password_in_a_buckets_address_from_the_environment_is_written_nowhere(bucket, run, key, monkeypatch):
    monkeypatch.setenv("PLACE", run.replace("://", "://made-up:hunter2@"))
    message = refusal(*IDS, f"{key}=${{oc.env:PLACE}}", "hydra.run.dir=other")
    assert "has credentials" in message and "hunter2" not in message
    assert not [path for path in Path("other").rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_an_output_does_not_go_into_a_checkpoint_that_was_copied_elsewhere(bucket):
    run = trainkit.run("task.loss=torch.nn.MSELoss", model=mlp(), train=vectors())
    files = {each.name: each.read_bytes() for each in Path(run["folder"], "checkpoints/last").iterdir()}
    for name, contents in files.items():
        bucket[f"kept/{name}"] = contents
    name = next(each for each in files if each.endswith(".safetensors"))
    words = f"checkpoint.load={bucket}/kept", "command=export", f"output={bucket}/kept/{name}"
    assert "is in a checkpoint" in refusal(*words)
    assert {each: bucket[f"kept/{each}"] for each in bucket.keys("kept/")} == files
