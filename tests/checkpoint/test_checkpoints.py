import json
import os
import random
import resource
import shlex
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import CLICKS, TABLES, Clicks, click_loss, seeded, vectors
from safetensors.torch import load_file, save_file
from stored import contents
from support import ROOT, cli, close, lines, on_cpu, plain_loop, refusal, start, wait_for, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import trainkit
from trainkit.checkpoint import codec

RUN = *CLICKS, *TABLES, "model.rows=400", "trainer.max_steps=8"
HERE = "hydra.run.dir=run"
LAYOUTS = {
    "cpu": (),
    "tower": ("placement.tower=sim:0",),
    "split": ("placement.users=sim:1", "placement.tower=sim:0", "placement.tower.3=sim:1"),
    "dp": ("parallel.mode=dp", "simulate.devices=2", "placement.tags=cpu"),
    "ddp2": ("parallel.mode=ddp", "parallel.processes=2"),
    "ddp3": ("parallel.mode=ddp", "parallel.processes=3"),
}


class Snapshot:
    """What a process holds when it has restored a checkpoint."""

    def on_start(self, run):
        names = {parameter: name for name, parameter in run.model.named_parameters()}
        state = {
            f"optimizer/state/{names[p]}/{key}": v for p, own in run.optimizer.state.items() for key, v in own.items()
        }
        assert all(v.device == p.device for p, own in run.optimizer.state.items() for v in own.values())
        torch.save(
            {name: each.cpu() for name, each in (run.model.state_dict() | state).items()},
            run.folder / f"held{run.rank}.pt",
        )


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    for name, layout in LAYOUTS.items():
        trainkit.run(*RUN, *layout, "trainer.max_steps=3", "checkpoint.every=2", f"hydra.run.dir={folder / name}")
    trainkit.run(*RUN, f"hydra.run.dir={folder / 'unbroken'}")
    return folder


def resume_from_each(saved, target):
    for source in LAYOUTS:
        look = "callbacks.look=test_checkpoints.Snapshot"
        trainkit.run(*RUN, *LAYOUTS[target], f"checkpoint.load={saved}/{source}", look, f"hydra.run.dir={source}")


@pytest.mark.xdist_group("layouts")
@pytest.mark.parametrize("target", LAYOUTS)
def test_any_layout_to_any_other(saved, target, ranks):
    if target.startswith("ddp"):
        ranks[int(target[3:])](lambda: resume_from_each(saved, target))
    else:
        resume_from_each(saved, target)
    for source in LAYOUTS:
        held = [torch.load(path) for path in sorted(Path(source).glob("held*.pt"))]
        stored = contents(saved / source / "checkpoints/last")
        for name, values in held[-1].items():
            if f"{name}/weight" in stored:
                close(torch.cat([each[name] for each in held]), stored[f"{name}/weight"], 0)
            else:
                close(values, stored[name], 0)
        assert sum(name.startswith("optimizer") for name in held[-1]) == 6
        close(contents(f"{source}/checkpoints/last"), contents(saved / "unbroken/checkpoints/last"))


EXACT = (
    *RUN,
    "model.dropout=0.3",
    "optimizer=torch.optim.AdamW",
    "tables.optimizer=adam",
    "data.val=0.2",
    "trainer.log_every=2",
    "trainer.max_steps=10",
)
EXACT += ("scheduler={_target_:torch.optim.lr_scheduler.MultiStepLR,milestones:[3,6]}",)


@pytest.mark.slow
@pytest.mark.parametrize("stop", range(1, 11))
def test_resuming_is_exact(stop):
    resumes_exactly(lambda *words: trainkit.run(*EXACT, *words), stop)


@pytest.mark.xdist_group("layouts")
def test_resuming_is_exact_on_three_processes(ranks):
    resumes_exactly(lambda *words: ranks[3](lambda: trainkit.run(*EXACT, *LAYOUTS["ddp3"], *words)), 5)


def resumes_exactly(run, stop):
    unbroken = run()
    run(f"trainer.max_steps={stop}", HERE)
    resumed = run(HERE, "checkpoint.load=auto")
    close(contents("run/checkpoints/last"), contents(f"{unbroken['folder']}/checkpoints/last"), 0)
    assert lines(resumed) == lines(unbroken) and resumed["metrics"] == unbroken["metrics"]
    charted = EventAccumulator("run/tensorboard").Reload().Scalars("train/loss")
    assert [each.step for each in charted] == [2, 4, 6, 8, 10]
    close(weights("run/checkpoints/best"), weights(f"{unbroken['folder']}/checkpoints/best"), 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer", ["{_target_:torch.optim.Adam}", "{_target_:torch.optim.Adam,fused:true}", "torch.optim.ASGD"]
)
def test_state_lands_where_an_unbroken_run_has_it(cards, optimizer):
    words = *CLICKS, f"optimizer={optimizer}", "callbacks.look=test_checkpoints.Places", "placement=cpu"
    trainkit.run(*words, f"placement.users={cards[0]}", "trainer.max_steps=1", HERE)
    runs = [
        trainkit.run(*words, f"placement.tower={cards[0]}", *extra)
        for extra in ((), ("checkpoint.load=run", "trainer.max_steps=1"))
    ]
    assert len({Path(run["folder"], "places").read_text() for run in runs}) == 1


class Places:
    def on_end(self, run):
        places = [
            {key: str(value.device) for key, value in run.optimizer.state[each].items()}
            for each in run.model.parameters()
        ]
        (run.folder / "places").write_text(json.dumps(places, sort_keys=True))


def test_a_changed_learning_rate_applies_and_is_announced(capsys):
    trainkit.run(*RUN, "trainer.max_steps=2", HERE)
    assert trainkit.run(*RUN, "checkpoint.load=run", "optimizer.lr=0.01")["metrics"]["train/lr"] == pytest.approx(0.01)
    assert "lr (0.05 to 0.01)" in capsys.readouterr().err


@pytest.mark.slow
def test_changes_only_retention_and_moving():
    words = *RUN, "model.rows=50000", "checkpoint.every=1", "checkpoint.keep=2"
    model = seeded(Clicks, 50000)
    trainkit.run(*words, HERE, model=model)
    folder = Path("run/checkpoints")
    manifest = json.loads((folder / "last/manifest.json").read_text())
    assert manifest["tables"]["users.weight"]["whole"][0]["file"].startswith("../step-00000001/")
    assert not manifest["tables"]["tags.weight"]["whole"][0]["file"].startswith(
        "../step-00000001/"
    )  # most of it changed
    assert sum(each.stat().st_size for each in (folder / "last").iterdir()) < 100_000
    assert [each.name[-1] for each in sorted(folder.glob("step-*"))] == ["1", "7", "8"]
    shutil.move("run", "moved")
    shutil.copytree("moved", "copied")
    for name in ("moved", "copied", "copied/checkpoints/last"):
        close(weights(name), on_cpu(model), 0)
    more = "trainer.max_steps=11"
    close(
        weights(trainkit.run(*words, more, "hydra.run.dir=copied", "checkpoint.load=auto")),
        weights(trainkit.run(*words, more)),
        0,
    )


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) * 9 // 10] ^= 1
    path.write_bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize("damage", [flip, lambda path: os.truncate(path, 50), os.remove])
@pytest.mark.parametrize(
    "name", ["manifest.json", "model.safetensors", "state.json", "state.safetensors", "changes-0.safetensors"]
)
def test_damage_is_named_and_only_auto_falls_back(damage, name, capsys):
    words = *RUN, "checkpoint.every=4", HERE
    expected = weights(trainkit.run(*words))
    damage(Path("run/checkpoints/step-00000008", name))
    assert f"step-00000008/{name}" in refusal(*RUN, "checkpoint.load=run")
    close(weights(trainkit.run(*words, "checkpoint.load=auto")), expected, 0)
    assert "Falling back to" in capsys.readouterr().err


@pytest.mark.slow
def test_what_cannot_be_resumed():
    trainkit.run(*RUN, HERE)
    load = *RUN, "checkpoint.load=run"
    assert "tower.0.weight is [16, 19] there and [4, 19] here" in refusal(*load, "model.width=4")
    assert "was 34 and is 20" in refusal(*load, "data.train.count=20")
    assert "contents of data.train" in refusal(*load, "data.train.seed=5")
    assert "data.batch_size was 8 and is 4" in refusal(*load, "data.batch_size=4")
    assert "optimizer was SGD and is Adam" in refusal(*load, "optimizer=torch.optim.Adam")
    before = Path("run/.hydra/config.yaml").read_text()
    assert "would overwrite" in refusal(*RUN, HERE, "seed=3") and Path("run/.hydra/config.yaml").read_text() == before
    manifest = Path("run/checkpoints/last/manifest.json")
    manifest.write_text(manifest.read_text().replace('"format": 3', '"format": 4'))
    assert "format 4, newer" in refusal(*load)


def test_a_full_disk_costs_no_earlier_checkpoint():
    words = *CLICKS, "model.rows=50000", HERE, "checkpoint.load=auto"
    expected = weights(trainkit.run(*words, "trainer.max_steps=2"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        message = refusal(*words)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Cannot write" in message and sorted(os.listdir("run/checkpoints")) == ["last", "step-00000002"]
    close(weights("run"), expected, 0)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "layout"), [("SIGINT", "cpu"), ("SIGTERM", "ddp2")])
def test_a_signal_saves_and_prints_the_command_that_resumes(name, layout):
    words = *EXACT, *LAYOUTS[layout], f"callbacks.fault={{_target_:models.Fault,how:{name},step:3}}"
    done = cli(*words, fails=True)
    assert done.returncode == 128 + getattr(signal, name) and "Step 3 is saved" in done.stdout and not done.stderr
    command = shlex.split(done.stdout.split("To resume: ")[1])
    close(weights(trainkit.run(*command[3:])), weights(trainkit.run(*words[:-1])), 0)


@pytest.mark.slow
def test_kills_at_random_moments_and_a_second_writer():
    words = *EXACT, "trainer.max_steps=150", "checkpoint.every=1"
    moments = random.Random(0)
    for attempt in range(3):
        before = os.path.realpath("run/checkpoints/last")
        process = start(*words, HERE, "checkpoint.load=auto")
        wait_for(lambda: os.path.realpath("run/checkpoints/last") != before)  # noqa: B023
        if attempt == 0:
            process.send_signal(signal.SIGSTOP)
            assert "Another run is using" in refusal(*words, HERE, "checkpoint.load=auto")
        time.sleep(moments.random() * 0.05)
        process.kill()
        process.communicate()
    resumed, unbroken = trainkit.run(*words, HERE, "checkpoint.load=auto"), trainkit.run(*words[:-1])
    close(weights(resumed), weights(unbroken), 0)
    assert lines(resumed) == lines(unbroken)


class Named(nn.Module):
    """It has a tie, and a child that is really called `module`."""

    def __init__(self):
        super().__init__()
        self.module, self.twin, self.last = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)
        self.twin.weight = self.module.weight

    def forward(self, x):
        return self.last(self.twin(self.module(x)))


def test_ties_are_stored_once_and_exported_for_a_strict_load():
    model = Named()
    run = trainkit.run(
        "task.loss=torch.nn.MSELoss",
        "parallel.mode=dp",
        "simulate.devices=2",
        "parallel.modules=[module]",
        HERE,
        model=model,
        train=vectors(),
    )
    assert "twin.weight" not in load_file("run/checkpoints/last/model.safetensors")
    close(weights(run), on_cpu(model), 0)
    Named().load_state_dict(weights(run), strict=True)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.slow
def test_weights_from_elsewhere(capsys):
    source = on_cpu(Clicks())
    torch.save(
        {
            "state_dict": {f"model._orig_mod.{k}".replace("tower.", "tower.module."): v for k, v in source.items()},
            "epoch": 3,
        },
        "lightning.ckpt",
    )
    save_file({f"module.{name}": each for name, each in source.items()}, "wrapped.safetensors")
    words = *RUN, "model.rows=40", "trainer.max_steps=0"
    for name in ("lightning.ckpt", "wrapped.safetensors"):
        close(weights(trainkit.run(*words, f"checkpoint.weights={name}")), source, 0)
    torch.save({"users.weight": source["users.weight"], "stray": torch.ones(1)}, "part.pt")
    trainkit.run(*words, "checkpoint.weights=part.pt")
    assert "missing keys: tags.weight" in (warnings := capsys.readouterr().err) and "unexpected keys: stray" in warnings
    assert "untrained weights" in refusal(*words, "checkpoint.weights=part.pt", "command=evaluate", "data.val=0.2")
    torch.save({"users.weight": Trap()}, "trap.pt")
    assert "could run code" in refusal(*words, "checkpoint.weights=trap.pt") and not Path("sprung").exists()


@pytest.mark.slow
def test_vocabularies_travel_with_exported_weights():
    Path("old.csv").write_text("household,label\na,0\nb,1\nc,1\n")
    Path("new.csv").write_text("household,label\nc,0\nz,1\n")
    words = "recipe=recsys", "data.fields={household:{category:true},label:label}"
    old = trainkit.run(*words, "data.train=old.csv")
    trainkit.run("command=export", f"checkpoint.load={old['folder']}", "output=m.safetensors")
    assert json.loads(Path("m.vocabularies.json").read_text())["vocabularies"] == {"household": ["a", "b", "c"]}
    tuned = trainkit.run(*words, "data.train=new.csv", "checkpoint.weights=m.safetensors", "trainer.epochs=1")
    changed = (weights(tuned)["embeddings.household.weight"] != weights(old)["embeddings.household.weight"]).any(1)
    assert changed.tolist() == [False, False, True, True] and tuned["steps"] == 1


KEYS = st.text(max_size=3) | st.just("$tensor") | st.integers()
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)


@pytest.mark.slow
@given(VALUES)
def test_plain_values_survive_json(value):
    tensors = {}
    text = json.dumps(codec.encode([value, np.arange(3)], "state", tensors), allow_nan=False)
    decoded, array = codec.decode(json.loads(text), tensors.__getitem__)
    assert repr(decoded) == repr(value) and array.tolist() == [0, 1, 2]


FIXTURE = *CLICKS, *TABLES, "tables.optimizer=adagrad", "data.shuffle=false", "model.rows=100", "data.train=clicks.csv"
FIXTURE += ("data.fields={user:0,tags:[1,2,3,4],x:[5,6,7],y:8}",)


def test_format_1_resumes():
    """tests/fixtures/format-1 holds steps 2 and 3 of this run, by two processes. It is never made again."""
    shutil.copytree(ROOT / "tests/fixtures/format-1", ".", dirs_exist_ok=True)
    table = torch.from_numpy(np.loadtxt("clicks.csv", np.float32, delimiter=","))
    data = torch.utils.data.StackDataset(
        user=table[:, 0].long(), tags=table[:, 1:5].long(), x=table[:, 5:8], y=table[:, 8]
    )
    plain = seeded(Clicks, 100, sparse=True)
    tables = torch.optim.Adagrad([plain.users.weight, plain.tags.weight], 0.1)
    plain_loop(plain, data, [torch.optim.SGD(plain.tower.parameters(), 0.05, 0.9), tables], click_loss, 8)
    close(weights(trainkit.run(*FIXTURE, HERE, "checkpoint.load=auto")), on_cpu(plain), 1e-4)
    assert [line["step"] for line in lines("run")] == [4, 5]


class Jittered(torch.utils.data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return np.random.default_rng().random(4, np.float32), np.float32(index)


def test_a_dataset_with_its_own_randomness_resumes():
    words = "model=models.mlp", "task.loss=torch.nn.MSELoss", HERE, "checkpoint.load=auto"
    trainkit.run(*words, train=Jittered())
    assert trainkit.run(*words, "trainer.epochs=2", train=Jittered())["steps"] == 2


def sloped(slope=0.5):
    return torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.LeakyReLU(slope), torch.nn.Linear(3, 1))


@pytest.mark.parametrize("key", ["load", "weights"])
def test_a_forgotten_model_setting_is_refused_in_scoring(key):
    data = torch.utils.data.TensorDataset(torch.randn(8, 4), torch.randn(8, 1))
    words = "model._target_=test_checkpoints.sloped", "task.loss=torch.nn.MSELoss"
    run = trainkit.run(*words, "model.slope=0.1", "hydra.run.dir=run", train=data, val=data)
    words += "command=evaluate", f"checkpoint.{key}=run"
    assert "trained with other settings" in refusal(*words, val=data)
    assert trainkit.run(*words, "model.slope=0.1", val=data)["metrics"]["val/loss"] == run["metrics"]["val/loss"]
