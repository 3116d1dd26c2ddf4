"""A run whose machine is taken away, with its disk."""

import json
import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest
import s3
from models import CLICKS, TABLES
from stored import contents
from support import DDP, cli, close, lines, refusal, trainkit_command, weights

import trainkit

RUN = *CLICKS, *TABLES, "model.rows=4000", "model.dropout=0.2", "data.val=0.2", "checkpoint.every=2"
AUTO = "hydra.run.dir=run", "checkpoint.load=auto"


def mirrored(address, steps, *more):
    return *RUN, *AUTO, f"checkpoint.mirror={address}/a", f"trainer.max_steps={steps}", *more


def steps_in(bucket):
    return [int(key[5:13]) for key in bucket.keys("a/checkpoints/") if key.endswith("manifest.json")]


@pytest.mark.parametrize("more", [(), DDP], ids=["one process", "two"])
def test_an_empty_machine_carries_on_exactly_although_requests_fail(bucket, more):
    unbroken = trainkit.run(*RUN, "trainer.max_steps=9", *more)
    bucket.server.misbehave(failing=0.02, dropping=0.02)
    for steps in (5, 9):
        shutil.rmtree("run", ignore_errors=True)
        resumed = trainkit.run(*mirrored(bucket, steps, *more))
    close(contents("run/checkpoints/last"), contents(f"{unbroken['folder']}/checkpoints/last"), 0)
    assert lines(resumed) == lines(unbroken)
    assert "at step 5" in bucket["a/trainkit.log"].decode()


def test_files_go_once_with_the_manifest_last_and_old_checkpoints_are_removed(bucket):
    trainkit.run(*mirrored(bucket, 8, "data.val=null", "checkpoint.keep=1"))
    sent = [path for method, path, _ in bucket.server.requests() if method == "PUT" and "/step-" in path]
    assert len(sent) == len(set(sent))
    assert [path for path in sent if "step-00000006" in path][-1].endswith("manifest.json")
    assert steps_in(bucket) == [2, 8]  # the last needs the first
    local = {str(path.relative_to("run/checkpoints")) for path in Path("run/checkpoints").glob("step-*/*")}
    assert {key for key in bucket.keys("a/checkpoints/") if key.startswith("step-")} == local


def test_a_signal_ends_the_run_only_once_the_mirror_has_it(bucket):
    bucket.server.misbehave(delay=0.03)
    done = cli(*mirrored(bucket, 9, "callbacks.stop={_target_:models.Fault,how:SIGTERM,step:3}"), fails=True)
    assert done.returncode == 128 + signal.SIGTERM
    assert bucket["a/checkpoints/last"] == b"step-00000003\n"


def test_a_damaged_last_checkpoint_in_the_mirror_is_passed_over_and_made_again(bucket):
    expected = weights(trainkit.run(*mirrored(bucket, 6)))
    shutil.rmtree("run")
    bucket["a/checkpoints/step-00000006/model.safetensors"] = b"cut short"
    trainkit.run(*mirrored(bucket, 6))
    close(weights(f"{bucket}/a"), expected, 0)


def test_a_local_run_that_is_ahead_of_its_mirror_catches_it_up(tmp_path):
    """A folder is an address too."""
    trainkit.run(*mirrored(tmp_path, 2))
    expected = weights(trainkit.run(*RUN, *AUTO, "trainer.max_steps=4"))
    trainkit.run(*mirrored(tmp_path, 4))
    close(weights("a"), expected, 0)


def test_a_new_run_does_not_overwrite_a_mirror(tmp_path):
    trainkit.run(*mirrored(tmp_path, 2))
    assert "would overwrite" in refusal(*RUN, f"checkpoint.mirror={tmp_path}/a")


def test_a_folder_and_a_mirror_of_different_runs_are_not_mixed(tmp_path):
    trainkit.run(*mirrored(tmp_path, 2, "hydra.run.dir=other"))
    trainkit.run(*RUN, *AUTO, "trainer.max_steps=3", "optimizer.lr=0.2")
    assert "different runs" in refusal(*mirrored(tmp_path, 4))


class StartsARival:
    def on_step(self, run):
        if run.step == 1:
            cli(*mirrored(Path.cwd(), 2, "hydra.run.dir=rival"))


@pytest.mark.slow
def test_a_run_stops_when_another_takes_its_mirror_over(tmp_path):
    assert "has taken over" in refusal(*mirrored(tmp_path, 8, "callbacks.rival=test_mirror.StartsARival"))
    close(weights("a"), weights("rival"), 0)


def test_a_mirror_that_refuses_a_file_stops_the_run_and_keeps_its_last_checkpoint(bucket):
    bucket.server.misbehave(denied="step-00000004/state.json")
    message = refusal(*mirrored(bucket, 10**6))
    assert f"{bucket}/a/checkpoints/step-00000004/state.json" in message
    assert steps_in(bucket) == [2]


def test_an_unreachable_mirror_is_named_before_training(bucket, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        assert f"cannot list {bucket}/a" in refusal(*mirrored(bucket, 2))
    assert not Path("run/metrics.jsonl").exists()


def test_no_key_is_stored(bucket):
    trainkit.run(*mirrored(bucket, 2))
    assert not [key for key in bucket.keys("") if s3.SECRET.encode() in bucket[key]]


@pytest.mark.slow
def test_each_trial_of_a_sweep_has_its_own_mirror(tmp_path):
    words = "-m", *CLICKS, "optimizer.lr=0,0.05", f"checkpoint.mirror={tmp_path}/a", "checkpoint.load=auto"
    found = []
    for folder in ("first", "second"):
        cli(*words, f"hydra.sweep.dir={folder}")
        found.append([trial["value"] for trial in json.loads(Path(folder, "sweep.json").read_text())])
    assert found[0] == found[1] != found[0][::-1]
    assert "Resuming" in Path("second/1/trainkit.log").read_text()
    before = sorted(os.listdir(tmp_path / "a"))
    assert trainkit.run("from_run=second/1", "trainer.epochs=2")["steps"] == 10
    assert sorted(os.listdir(tmp_path / "a")) == before


def test_a_named_checkpoint_is_not_exchanged_for_that_of_a_run_which_took_the_mirror_over(tmp_path):
    trainkit.run(*mirrored(tmp_path, 2))
    trainkit.run("from_run=run", "trainer.max_steps=4", "optimizer.lr=3", "hydra.run.dir=fork")
    assert "already holds a run's" in refusal("from_run=run", "trainer.max_steps=6", "hydra.run.dir=run")


@pytest.mark.slow
def test_machines_without_a_shared_folder(tmp_path, new_interpreters):
    """Each rank mounts a file system of its own on the run folder, which goes when it ends."""
    Path("run").mkdir()
    alone = "unshare", "--mount", "sh", "-c", 'mount -t tmpfs none run && exec "$@"', "-"
    if not shutil.which("unshare") or subprocess.run([*alone, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make mount namespaces")
    for steps in (3, 7):
        with socket.create_server(("127.0.0.1", 0)) as free:
            meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
        command = [*alone, *trainkit_command(*mirrored(tmp_path, steps, "parallel.mode=ddp", "model.dropout=0"))]
        ranks = [subprocess.Popen(command, env=os.environ | meeting | {"RANK": n, "GROUP_RANK": n}) for n in "01"]
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    close(weights("a"), weights(trainkit.run(*RUN, "trainer.max_steps=7", "model.dropout=0")))


def test_an_upload_that_the_server_no_longer_knows_is_made_again(bucket, monkeypatch):
    from s3fs import S3FileSystem

    from trainkit.addresses import Address

    call, lost = S3FileSystem._call_s3, iter([{"UploadId": "lost"}] * 2)

    def forgetful(self, method, *args, **keywords):
        is_last = method in ("complete_multipart_upload", "abort_multipart_upload")
        return call(self, method, *args, **keywords | (next(lost, {}) if is_last else {}))

    monkeypatch.setattr(S3FileSystem, "_call_s3", forgetful)
    Path("large").write_bytes(sent := os.urandom(17 << 20))
    Address(f"{bucket}/large", "checkpoint.mirror").upload(Path("large"))
    assert bucket["large"] == sent
