"""Jobs under shells and schedulers: nothing is overwritten, and no signal or full disk costs training."""

import json
import os
import resource
import signal
import socket
import subprocess
from pathlib import Path

import h5py
import pytest
from models import CLICKS
from reading import text, write
from support import DDP, close, refusal, start, trainkit_command, weights

import trainkit
from trainkit.base import memory
from trainkit.config.schema import ParallelConfig
from trainkit.errors import Interrupted
from trainkit.parallel.seats import Seat, given_seat

LINEAR = (
    *("model={_target_:torch.nn.Linear,in_features:1,out_features:1}", "task.loss=torch.nn.MSELoss"),
    *("data.train=data/t.csv", "data.fields={x:[x],y:y}", "task.target=y"),
)
HERE = "hydra.run.dir=run"


def contents():
    return {path: path.read_bytes() for top in ("data", "run") for path in Path(top).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "words",
    [
        ("command=convert", "output=data/../data/t.csv"),
        ("command=convert", "output=link.csv"),
        ("command=convert", "output=hard.csv"),
        ("command=convert", "data.train=data", "output=data/t.csv"),
        ("command=predict", "data.test='da*/*.csv'", "data.train=null", "output=data/t.csv"),
        ("command=predict", "data.test=other.csv", "output=data/t.csv"),
        ("command=predict", "data.test=other.csv", "output=run/metrics.jsonl"),
        ("command=predict", "data.test=other.csv", "output=run/checkpoints/step-00000001/state.json"),
        ("command=export", "output=run/checkpoints/last/model.safetensors"),
    ],
)
def test_no_output_replaces_an_input_or_a_runs_file(words):
    text("x,y\n1.5,2\n", "data/t.csv")
    text("x\n1\n", "other.csv")
    os.symlink("data/t.csv", "link.csv")
    os.link("data/t.csv", "hard.csv")
    trainkit.run(*LINEAR, HERE)
    before = contents()
    assert "Choose another name" in refusal(*LINEAR, "checkpoint.load=run", *words)
    assert contents() == before


def test_no_output_replaces_a_file_behind_a_link_in_hdf5():
    write("data/real.h5", x=[1.0])
    with h5py.File("front.h5", "w") as file:
        file["x"] = h5py.ExternalLink("data/real.h5", "x")
    before = contents()
    assert "would be overwritten" in refusal("command=convert", "data.train=front.h5", "output=data/real.h5")
    assert contents() == before


class SignalsInValidation:
    def __init__(self, name):
        self.number = getattr(signal, name)

    def on_start(self, run):
        run.model.register_forward_hook(lambda model, *_: None if model.training else signal.raise_signal(self.number))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGUSR2"])
@pytest.mark.parametrize("when", ["models.Fault,how", "test_surroundings.SignalsInValidation,name"])
def test_a_hang_up_or_a_warning_saves_and_the_run_carries_on(name, when):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # in case the tests run under nohup
    words = *CLICKS, "data.val=0.3", "trainer.epochs=2"
    with pytest.raises(Interrupted):
        trainkit.run(*words, HERE, f"callbacks.signal={{_target_:{when}:{name}}}")
    assert Path("run/checkpoints/last").resolve().name == f"step-0000000{2 if 'Fault' in when else 3}"
    resumed, unbroken = trainkit.run(*words, HERE, "checkpoint.load=auto"), trainkit.run(*words)
    close(weights(resumed), weights(unbroken), 0)
    assert Path("run/metrics.jsonl").read_text() == Path(unbroken["folder"], "metrics.jsonl").read_text()


@pytest.mark.slow
def test_a_closed_terminal_costs_nothing():
    process = start(*CLICKS, HERE, "trainer.max_steps=30")
    process.stdout.close()
    assert process.wait(120) == 0 and json.loads(Path("run/summary.json").read_text())["steps"] == 30


@pytest.mark.slow
def test_a_disk_that_fills_while_logging():
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))

    words = *CLICKS, HERE, "checkpoint.load=auto", "checkpoint.every=50", "trainer.max_steps=1000"
    done = subprocess.run([*trainkit_command(), *words], preexec_fn=limit, capture_output=True, text=True)
    assert "Cannot write" in done.stderr and "Traceback" not in done.stderr
    close(weights(trainkit.run(*words)), weights(trainkit.run(*CLICKS, "trainer.max_steps=1000")), 0)


def test_a_file_system_without_symbolic_links(monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(os, "symlink", refuse)
    words = *CLICKS, "data.val=0.3"
    trainkit.run(*words, HERE)
    assert not any(path.is_symlink() for path in Path("run").rglob("*"))
    close(weights("run/checkpoints/best"), weights("run/checkpoints/last"), 0)
    assert trainkit.run(*words, HERE, "checkpoint.load=auto", "trainer.epochs=2")["steps"] == 6


def test_errors_reach_the_log():
    message = refusal(*CLICKS, HERE, "placement.towr=cpu")
    with pytest.raises(ZeroDivisionError):
        trainkit.run(*CLICKS, HERE, "callbacks.bug={_target_:models.Fault,how:raise}")
    assert message in (log := Path("run/trainkit.log").read_text()) and "the user's own bug" in log


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def launched(variables, *words):
    """Two processes, as a launcher with these variables would start them."""
    common = os.environ | {"MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    command = [*trainkit_command(), *CLICKS, HERE, "parallel.mode=ddp", "parallel.timeout=60", *words]
    ranks = [
        subprocess.Popen(command, env=common | variables(rank), stderr=subprocess.PIPE, text=True) for rank in (0, 1)
    ]
    return [(each.communicate(timeout=120)[1], each.returncode) for each in ranks]


def bare(rank):
    return {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}


def srun(rank):
    return {"SLURM_PROCID": str(rank), "SLURM_NTASKS": "2", "SLURM_STEP_ID": "0", "SLURM_NODELIST": "127.0.0.1"}


def one_card_each(rank):
    return {"SUBMITIT_LOCAL_NTASKS": "2", "SUBMITIT_LOCAL_GLOBALRANK": str(rank), "CUDA_VISIBLE_DEVICES": str(rank)}


@pytest.mark.slow
@pytest.mark.parametrize(("variables", "cards"), [(bare, 2), (srun, 2), (one_card_each, 1)])
def test_other_launchers_deal_out_the_cards(variables, cards):
    results = launched(variables, f"simulate.devices={cards}", "placement=gpu:0")
    assert [code for _, code in results] == [0, 0] and "between them" not in results[0][0], results
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["processes"] == 2 and sum(name.startswith("sim") for name in summary["peak_bytes"]) == cards
    close(weights("run"), weights(trainkit.run(*CLICKS)))


@pytest.mark.slow
def test_one_ranks_wrong_interface_is_shown_by_both():
    results = launched(lambda rank: bare(rank) | {"GLOO_SOCKET_IFNAME": ["lo", "eth99"][rank]})
    assert all(code and "eth99" in said and "Traceback" not in said for said, code in results), results


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_STEP_ID": "1"}, Seat("srun", 3, 4, 1, "tcp://node03:15113")),
        ({"ENVIRONMENT": "BATCH"}, None),
        ({"SLURM_STEP_ID": "4294967290"}, None),
        ({"SLURM_STEP_ID": "1", "SLURM_STEP_NUM_TASKS": "1"}, None),
    ],
)
def test_only_the_tasks_of_an_srun_are_ranks(variables, expected, monkeypatch):
    job = {"PROCID": "3", "NTASKS": "4", "NODEID": "1", "JOB_ID": "7", "JOB_NODELIST": "node[03-05,09],other"}
    for name, value in ({f"SLURM_{name}": value for name, value in job.items()} | variables).items():
        monkeypatch.setenv(name, value)
    assert given_seat(ParallelConfig(mode="ddp")) == expected and given_seat(ParallelConfig()) is None


def test_ranks_with_unequal_cards_agree_on_a_plan(two_ranks):
    words = *CLICKS, "model.width=256"

    def run():
        room = ["1GB", "600kB"][int(os.environ["RANK"])]
        return trainkit.run(*words, *DDP, "simulate.devices=2", f"simulate.memory={room}")

    close(weights(two_ranks(run)), weights(trainkit.run(*words)))


def test_containers_on_one_host_each_have_their_own_limit(two_ranks):
    def run(limits):
        rank = int(os.environ["RANK"])
        text("0::/\n", f"box{rank}/proc/self/cgroup")
        text(str(limits[rank]), f"box{rank}/sys/fs/cgroup/memory.max")
        real = memory.limits
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(memory, "limits", lambda *_: real(Path(f"box{rank}")))
            return trainkit.run(*CLICKS, *DDP)

    ample = 1.5 * two_ranks(lambda: memory.usage()[0]) + 1e8  # for one rank, but not for two
    assert two_ranks(lambda: run([int(ample)] * 2))["processes"] == 2
    with pytest.raises(trainkit.TrainkitError, match=r"Rank 1 on .* allows 10 MB"):
        two_ranks(lambda: run([int(ample), 10**7]))
