"""What a job may write into a run folder, and the command that it prints."""

import json
import shlex
from pathlib import Path

import pytest
from models import CLICKS
from support import DDP, cli, refusal

import trainkit

RUN = *CLICKS, "hydra.run.dir=run"
SECRET = "made-up-passw0rd"


def everything(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


@pytest.mark.parametrize(
    "words",
    [
        ["data.batch_size=4"],
        ["model.width=4", "placement.tower=sim:0"],
        ["optimizer.lrr=1"],
        ["command=evaluate"],
        pytest.param(["data.batch_size=4", *DDP], marks=pytest.mark.slow),
    ],
)
def test_a_refused_command_changes_nothing(words):
    trainkit.run(*RUN)
    before = everything("run")
    refusal(*RUN, "checkpoint.load=auto", *words)
    assert everything("run") == before


def test_a_refused_resume_does_not_set_a_damaged_checkpoint_aside():
    trainkit.run(*RUN, "checkpoint.every=1")
    Path("run/checkpoints/last/state.json").write_text("")
    before = everything("run")
    refusal(*RUN, "checkpoint.load=auto", "seed=1")
    assert everything("run") == before


class Connects:
    """Keeps its address in its state, as a logger might."""

    def __init__(self, address):
        self.address = address

    def on_end(self, run):
        assert self.address.startswith("db://made-up")

    def state_dict(self):
        return {"address": self.address}

    def load_state_dict(self, state):
        self.address = state["address"]


def signed(batch, key):
    return batch


WITH_SECRETS = (
    "callbacks.db={_target_:test_run_folder.Connects,address:'db://${oc.env:SECRET}@host'}",
    "data.transform={_target_:test_run_folder.signed,key:${oc.env:SECRET}}",
    *("data.train=t.csv", "data.fields={input:[x],y:[y]}", "task.target=y", "task.loss=torch.nn.MSELoss"),
    "model={_target_:torch.nn.Linear,in_features:1,out_features:1}",
)


@pytest.fixture
def secret(monkeypatch):
    monkeypatch.setenv("SECRET", SECRET)
    Path("t.csv").write_text("x,y\n0.5,1.5\n1.5,2.5\n")


def holders():
    return [path for path, contents in everything(".").items() if contents and SECRET.encode() in contents]


def test_a_value_from_the_environment_is_written_nowhere(secret, capsys):
    trainkit.run(*WITH_SECRETS, "hydra.run.dir=run")
    trainkit.run("from_run=run", "trainer.epochs=2")
    trainkit.run("from_run=run", "command=export", "output=m.safetensors")
    message = refusal("from_run=run", "data.val=${oc.env:SECRET}.csv")
    assert "${oc.env:SECRET}.csv" in message
    assert not holders()
    assert SECRET not in "".join(capsys.readouterr())


def rejecting(token):
    raise ValueError(f"{token!r} is no token")


def test_a_value_from_the_environment_is_hidden_where_it_is_quoted(monkeypatch):
    monkeypatch.setenv("SECRET", "made-up\nkey\\'s \"end")
    assert "made-up" not in refusal(*RUN, "model={_target_:test_run_folder.rejecting,token:${oc.env:SECRET}}")


@pytest.mark.slow
def test_a_new_value_in_the_environment_restarts_no_trial(secret, monkeypatch):
    sweep = "-m", *WITH_SECRETS, "hydra.sweep.dir=sweep", "checkpoint.load=auto"
    cli(*sweep)
    assert not holders()
    monkeypatch.setenv("SECRET", "made-up-again")
    assert "Resuming" in cli(*sweep).stdout
    assert len(json.loads(Path("sweep/sweep.json").read_text())) == 1


@pytest.mark.parametrize("folder", ["run", "'my run, (a=1)'"])
def test_the_printed_command_resumes(folder, capsys):
    Path("t.csv").write_text("id,y\n" + "".join(f"u{row},1.5\n" for row in range(9)))
    model = "model={_target_:torch.nn.Embedding,num_embeddings:${vocab:id},embedding_dim:1}"
    words = model, "data.train=t.csv", "data.fields={id:{category:true},y:[y]}", "task.target=y", "trainer.epochs=4"
    stop = "callbacks.stop={_target_:models.Fault,how:SIGTERM}"
    with pytest.raises(KeyboardInterrupt):
        trainkit.run(*words, "task.loss=torch.nn.MSELoss", "placement.**=cpu", stop, f"hydra.run.dir={folder}")
    command = shlex.split(capsys.readouterr().out.split("To resume: ")[1])
    assert trainkit.run(*command[3:])["steps"] == 4
    assert "at step 2" in capsys.readouterr().out
