import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
import torch.nn.functional as F
from models import CLICKS, TABLES, Branching, Sections, click_loss, clicks, document_step, seeded, vectors
from safetensors.torch import load_file
from support import cli, close, logged, on_cpu, plain_loop, plan_of, refusal, start, wait_for, weights
from torch import nn

import trainkit
from trainkit.base import memory

pytestmark = pytest.mark.slow

DP = (
    "parallel.mode=dp",
    "simulate.devices=3",
    "data.shuffle=false",
    "data.batch_size=9",
    "optimizer={_target_:torch.optim.SGD,lr:0.01}",
)
MSE = "task.loss=torch.nn.MSELoss"


def ddp(processes=2):
    return "parallel.mode=ddp", f"parallel.processes={processes}"


def test_dp_wraps_the_encoder_and_not_the_head():
    plain, model, seen = seeded(Sections), seeded(Sections), []
    model.encoder[1].register_forward_hook(lambda _, __, output: seen.append((str(output.device), len(output))))
    run = trainkit.run(*DP, "task.step=models.document_step", model=model, train=vectors(20))
    plain_loop(
        plain, vectors(20), [torch.optim.SGD(plain.parameters(), 0.01)], lambda m, b: document_step(m, b)["loss"], 9
    )
    close(weights(run), on_cpu(plain))
    assert [plan_of(run)["modules"][path]["parallel"] for path in ("", "encoder", "head")] == ["none", "dp", "none"]
    assert sorted(each for each in seen if each[0] != "cpu") == [
        ("sim:0", 1),
        ("sim:0", 3),
        ("sim:0", 3),
        ("sim:1", 1),
        ("sim:1", 3),
        ("sim:1", 3),
        ("sim:2", 3),
        ("sim:2", 3),
    ]
    assert (
        trainkit.run(
            *DP, "task.step=models.document_step", "model=models.Sections", "command=check", train=vectors(20)
        )["differences"]["gradient"]
        < 1e-5
    )


class Around(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call, self.last = inner, call, nn.Linear(4, 1)

    def forward(self, x):
        return self.last(self.call(self.inner, x))


class Takes(nn.Linear):
    def forward(self, x, other=None):
        return super().forward(x)


class Counts(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


class Averages(nn.Linear):
    def forward(self, x):
        return super().forward(x).mean()


@pytest.mark.parametrize(
    ("inner", "call", "reason"),
    [
        (Takes(4, 4), lambda m, x: m(x, ["name"] * len(x)), "list with an item for each row"),
        (Takes(4, 4), lambda m, x: m(x, x[:1]), "do not share a first axis"),
        (Averages(4, 4), lambda m, x: x * m(x), "such as a loss"),
        (nn.GRU(4, 4, 2, batch_first=True), lambda m, x: m(x[:, None])[0][:, 0], "recurrent"),
        (Counts(4, 4), lambda m, x: m(x), "writes the attribute calls"),
        (nn.Sequential(nn.Linear(4, 4), nn.Softmax(0)), lambda m, x: m(x), "rows affect each other"),
    ],
)
def test_dp_refuses_with_the_reason(inner, call, reason):
    assert reason in refusal(*DP, MSE, "parallel.modules=[inner]", model=Around(inner, call), train=vectors())


def test_dp_and_a_model_over_two_devices():
    words = *DP, MSE, "model={_target_:models.mlp,depth:2}", "placement.2=cuda:1", "placement.3=cpu"
    modules = plan_of(trainkit.run(*words, train=vectors()))["modules"]
    assert [modules[path]["parallel"] for path in "0123"] == ["dp", "dp", "dp", "none"] and "spread over" in modules[
        ""
    ]["reason"]
    assert "on the cpu" in refusal(*words, "parallel.modules=[3]", train=vectors())


class Habits(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.scale, self.last = nn.LSTM(4, 4, batch_first=True), torch.rand(4), nn.Linear(4, 1)

    def forward(self, x):
        self.rnn.flatten_parameters()
        return self.last(self.rnn(x[:, None].to(next(self.parameters()).device))[0][:, 0] * self.scale)


def test_replicas_have_parameters_attributes_and_working_lstms(cards):
    if cards[0] == cards[1]:
        pytest.skip("needs two cards")
    plain, model, (x, y) = seeded(Habits), seeded(Habits), vectors().tensors
    run = trainkit.run(
        *DP, MSE, f"simulate.devices={3 * ('sim' in cards[0])}", model=model, train=vectors(), val=vectors()
    )
    plain_loop(plain, vectors(), [torch.optim.SGD(plain.parameters(), 0.01)], lambda m, b: F.mse_loss(m(b[0]), b[1]), 9)
    close(on_cpu(model), on_cpu(plain))
    assert plan_of(run)["modules"][""]["parallel"] == "dp" and run["metrics"]["val/loss"] == pytest.approx(
        F.mse_loss(plain(x), y).item(), abs=1e-5
    )


OVER_CARDS = "{tower:gpu:0,tower.5:gpu:1,default:cpu}"


@pytest.mark.parametrize("processes", [1, 2, 3])
@pytest.mark.parametrize("placement", ["cpu", OVER_CARDS])
def test_ddp_is_a_plain_loop(processes, placement):
    """The last batch leaves some ranks without rows. Only some rows use a layer, a table and a sparse embedding."""
    plain = seeded(Branching)
    model = seeded(Branching)
    train = clicks(33)
    val = clicks(9, 1)
    tables = [plain.users.weight, plain.tags.weight, plain.extra.weight]
    dense = [each for each in plain.parameters() if each.requires_grad and not any(each is table for table in tables)]
    optimizers = [torch.optim.SGD(dense, 0.05, 0.9), torch.optim.SGD(tables, 0.1)]
    losses = plain_loop(plain, train, optimizers, click_loss, 8, clip=1.0)
    run = trainkit.run(
        *(
            *CLICKS,
            *TABLES,
            "tables.modules=[users,tags,extra]",
            "tables.optimizer=sgd",
            "data.shuffle=false",
            "trainer.clip_norm=1",
        ),
        *(
            *ddp(processes),
            f"placement={placement}",
            f"simulate.devices={2 * processes * (placement != 'cpu')}",
            "trainer.micro_batches=2",
        ),
        "task.metrics={mae:torchmetrics.MeanAbsoluteError,rank:torchmetrics.SpearmanCorrCoef,r:torchmetrics.PearsonCorrCoef}",
        **{"model": model, "train": train, "val": val},
    )
    assert logged(run, "train/loss") == pytest.approx(losses, abs=1e-5) and (run["samples"], run["processes"]) == (
        33,
        processes,
    )
    close(on_cpu(model), on_cpu(plain))
    pair = torch.stack([plain(*(val.datasets[name] for name in ("user", "tags", "x"))).detach(), val.datasets["y"]])
    expected = (
        F.mse_loss(*pair),
        F.l1_loss(*pair),
        pair.argsort().argsort().float().corrcoef()[0, 1],
        pair.corrcoef()[0, 1],
    )
    assert [run["metrics"][f"val/{name}"] for name in ("loss", "mae", "rank", "r")] == pytest.approx(
        [each.item() for each in expected], abs=1e-5
    )
    assert [plan_of(run)["modules"][path]["parallel"] for path in ("users", "tower", "frozen")] == [
        "sharded",
        "ddp",
        "none",
    ]


@pytest.mark.gpu
def test_ddp_over_nccl_with_a_host_table():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two cards: one process would use neither DDP nor NCCL")
    words = *CLICKS, *TABLES, "tables.optimizer=sgd", "placement.users=cpu"
    run = trainkit.run(*words, *ddp(2))
    assert run["processes"] == 2 and {"cuda:0", "cuda:1"} <= run["peak_bytes"].keys()
    close(weights(run), weights(trainkit.run(*words, "placement=cpu")), 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("words", [(), ("trainer.micro_batches=2", "trainer.recompute=[tower.3]")])
def test_sharding_over_nccl_with_a_host_table(words):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two cards")
    words = *CLICKS, *TABLES, "tables.optimizer=sgd", "placement.users=cpu", "trainer.clip_norm=0.5", *words
    run = trainkit.run(*words, *ddp(2), "parallel.shard=auto")
    close(weights(run), weights(trainkit.run(*words, "placement=cpu")), 1e-4)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(4, 1), nn.BatchNorm1d(1))

    def forward(self, x):
        return self.inner(x) - self.inner(-x)


def test_a_batch_norm_called_twice_in_a_step(cards):
    if cards[0] == cards[1]:
        pytest.skip("needs two cards")
    words = "placement=gpu:0", f"simulate.devices={2 * ('sim' in cards[0])}", "data.batch_size=10"
    assert (
        weights(trainkit.run(MSE, "model=test_parallel.Twice", *ddp(2), *words, train=vectors()))[
            "inner.1.num_batches_tracked"
        ]
        == 4
    )


class Shard:
    def on_end(self, run):
        Path(f"rows{run.rank}").write_text(str(len(run.model.users.weight)))
        sockets = psutil.Process().net_connections()
        Path(f"hosts{run.rank}").write_text(" ".join({each.laddr.ip for each in sockets}))


def test_shards_start_alike_and_only_loopback_is_open():
    words = (
        *CLICKS,
        *TABLES,
        "tables.init_scale=0.1",
        "tables.optimizer=adam",
        "trainer.max_steps=2",
        "model.rows=1000",
    )
    sharded = trainkit.run(*words, *ddp(3), "callbacks.shard=test_parallel.Shard")
    close(weights(sharded), weights(trainkit.run(*words)))
    assert [Path(f"rows{rank}").read_text() for rank in range(3)] == ["334", "333", "333"]
    assert {Path(f"hosts{rank}").read_text() for rank in range(3)} == {"127.0.0.1"}


def test_check_passes_a_right_layout_and_fails_a_wrong_one():
    right = trainkit.run(
        *CLICKS, *TABLES, *ddp(), "model.dropout=0.5", "placement.tower=sim:0", "tables.init_scale=0.1", "command=check"
    )
    assert right["steps"] == 3 and right["differences"]["gradient"] < 1e-5
    wrong = cli(
        "model=models.coupled",
        "data.train={_target_:models.vectors}",
        MSE,
        *ddp(),
        "parallel.allow_coupled=true",
        "command=check",
        fails=True,
    )
    assert wrong.stderr.count("The first module that differs is 1.") == 1


def test_a_batch_smaller_than_the_processes():
    assert "batch size is global" in refusal(*CLICKS, *ddp(), "data.batch_size=1")


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ("raise", "ZeroDivisionError: the user's own bug"),
        ("SIGKILL", "Rank 1 was killed by SIGKILL"),
        ("hang", "Rank 1 did not answer"),
    ],
)
def test_one_ranks_fault_ends_all_and_is_shown_once(how, expected):
    timeout = [f"parallel.timeout={10 if how == 'hang' else 600}"]
    done = cli(
        *CLICKS,
        *ddp(),
        f"callbacks.fault={{_target_:models.Fault,how:{how},rank:1}}",
        *timeout,
        "hydra.run.dir=run",
        fails=True,
    )
    assert done.stderr.count(expected) == 1 and "gloo" not in done.stderr
    assert not any(psutil.pid_exists(int(Path(f"run/pid{rank}").read_text())) for rank in range(2))


def test_ranks_end_when_their_launcher_is_killed(new_interpreters):
    launcher = start(*CLICKS, *ddp(), "callbacks.fault={_target_:models.Fault,how:hang}", "hydra.run.dir=run")
    wait_for(Path("run/pid1").exists)
    ranks = psutil.Process(launcher.pid).children()
    launcher.kill()
    launcher.communicate(timeout=30)  # the ranks hold its output open for as long as they live
    assert len(ranks) == 2


@pytest.mark.parametrize(
    ("entry", "file"),
    [("0::/jobs/one", "jobs/memory.max"), ("4:memory:/jobs/one", "memory/jobs/one/memory.limit_in_bytes")],
)
def test_cgroup_limits(tmp_path, entry, file):
    for name, text in {
        "proc/self/cgroup": entry,
        f"sys/fs/cgroup/{file}": "1000000",
        "sys/fs/cgroup/memory.max": "max",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.limit(tmp_path) == 1_000_000


def test_ranks_that_cannot_fit_their_host():
    message = refusal(
        *CLICKS, *TABLES, *ddp(), "tables.init_scale=0.1", "tables.optimizer=adam", "model=test_parallel.Vast"
    )
    assert "The 2 ranks on" in message and "parallel.processes" in message


class Vast(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.tags = nn.Embedding(2_000_000_000, 512), nn.Embedding(30, 1)

    def forward(self, user, tags, x):
        return self.users(user).sum(1)


@pytest.fixture
def namespaces():
    names = [f"tk{os.getpid()}{side}" for side in "ab"]
    script = [f"netns add {name}" for name in names]
    script.append(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
    for host, name in enumerate(names, 1):
        script += [
            f"-n {name} addr add 10.99.0.{host}/24 dev wire",
            f"-n {name} link set wire up",
            f"-n {name} link set lo up",
        ]
    try:
        if subprocess.run(" && ".join(f"ip {line}" for line in script), shell=True, capture_output=True).returncode:
            pytest.skip("network namespaces cannot be made here")
        yield names
    finally:
        subprocess.run("; ".join(f"ip netns del {name}" for name in names), shell=True, capture_output=True)


@pytest.mark.parametrize("recipe", ["volumes", "recsys"])
def test_two_torchrun_nodes(namespaces, recipe):
    words = f"recipe={recipe}", "trainer.max_steps=4", "trainer.log_every=1"
    alone = trainkit.run(*words, "hydra.run.dir=alone")
    nodes = [
        subprocess.Popen(
            [
                *(
                    "ip",
                    "netns",
                    "exec",
                    name,
                    sys.executable,
                    "-m",
                    "torch.distributed.run",
                    "--nnodes=2",
                    f"--node-rank={node}",
                ),
                *("--master-addr=10.99.0.1", "--master-port=29511", "-m", "trainkit", *words, "parallel.mode=ddp"),
            ],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1"},
            **{"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True},
        )
        for node, name in enumerate(namespaces)
    ]
    try:
        output = "".join(node.communicate(timeout=240)[0] for node in nodes)
    finally:
        for node in nodes:
            node.kill()
    assert [node.returncode for node in nodes] == [0, 0] and "NODES 0, 1 ARE ALL THE SAME HOST" in output, output
    (folder,) = Path("outputs", recipe).iterdir()
    assert logged(folder, "train/loss") == pytest.approx(logged(alone, "train/loss"), abs=1e-4)
    assert json.loads((folder / "summary.json").read_text())["metrics"] == pytest.approx(alone["metrics"], abs=1e-4)


def test_shards_within_each_of_two_nodes_and_replicas_across(namespaces, new_interpreters):
    words = *CLICKS, "optimizer=torch.optim.AdamW", "trainer.clip_norm=0.5", "hydra.run.dir=run"
    sharding = "parallel.mode=ddp", "parallel.shard=auto", "parallel.shard_size=2"
    place = {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "10.99.0.1", "MASTER_PORT": "29512"}
    ranks = [
        subprocess.Popen(
            ["ip", "netns", "exec", namespaces[rank // 2], sys.executable, "-m", "trainkit", *words, *sharding],
            env=os.environ | place | {"RANK": str(rank), "LOCAL_RANK": str(rank % 2), "GLOO_SOCKET_IFNAME": "wire"},
        )
        for rank in range(4)
    ]
    try:
        assert [each.wait(240) for each in ranks] == [0] * 4
    finally:
        for each in ranks:
            each.kill()
    close(weights("run"), weights(trainkit.run(*words, "hydra.run.dir=alone")), 1e-6)
    files = sorted(Path("run/checkpoints/last").glob("tables-*"))
    assert [any(map(len, load_file(each).values())) for each in files] == [True, True, False, False]


def test_torchrun_restarts_a_failed_job_and_it_carries_on():
    words = *CLICKS, *TABLES, "tables.optimizer=sgd", "checkpoint.every=2"
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    command = *torchrun, "--nproc-per-node=2", "--max-restarts=1", "-m", "trainkit", *words, "parallel.mode=ddp"
    command += "hydra.run.dir=run", "checkpoint.load=auto", "callbacks.once=test_parallel.FailsOnce"
    done = subprocess.run(
        command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0 and done.stderr.count("ZeroDivisionError: once") == 1, done.stderr
    assert "Resuming from" in done.stdout and len(logged("run", "train/loss")) == 5
    close(weights("run"), weights(trainkit.run(*words)))


class FailsOnce:
    def on_step(self, run):
        if (run.step, run.rank, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (3, 1, "0"):
            raise ZeroDivisionError("once")
