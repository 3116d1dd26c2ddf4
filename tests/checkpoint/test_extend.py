"""`checkpoint.extend`, and what checkpoints store once."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import xxhash
from models import seeded
from reading import text
from safetensors.torch import load_file
from support import DDP, ROOT, close, on_cpu, plain_loop, refusal, warnings_of, weights
from torch import nn

import trainkit

WORDS = (
    *("model={_target_:test_extend.Rated,users:'${vocab:user}'}", "task.loss=torch.nn.MSELoss", "task.target=y"),
    *("data.fields={user:{category:true},y:{dtype:float32}}", "data.batch_size=4", "data.shuffle=false"),
    "optimizer={_target_:torch.optim.Adagrad,lr:0.1}",
)
TABLE = "tables.modules=[users]", "tables.optimizer=adagrad", "tables.lr=0.1"
DAYS = {"first.csv": "bdfbdfbbhddf", "second.csv": "abcdeaabcgee"}
LAYOUTS = {
    "dense": (),
    "table": TABLE,
    "on a card": (*TABLE, "placement=sim:0"),
    "offloaded": (*TABLE, "placement=sim:0", "offload.users=weights"),
    "two processes": (*TABLE, *DDP),
    "dense, two processes": DDP,
}


class Rated(nn.Module):
    def __init__(self, users, width=4):
        super().__init__()
        self.users, self.head = nn.Embedding(users, width), nn.Linear(width, 1)

    def forward(self, user):
        return self.head(self.users(user)).squeeze(1)


@pytest.fixture(autouse=True)
def days(in_own_folder):
    for name, users in DAYS.items():
        text("user,y\n" + "".join(f"{user},{row / 10}\n" for row, user in enumerate(users)), name)


def day(name, vocabulary):
    rows = [vocabulary.index(each) if each in vocabulary else len(vocabulary) for each in DAYS[name]]
    return torch.utils.data.TensorDataset(torch.tensor(rows), torch.arange(len(rows)) / 10)


def train(model, optimizer, data, epochs=1):
    plain_loop(model, data, [optimizer], lambda model, batch: F.mse_loss(model(batch[0]), batch[1]), 4, epochs)


def saved_rows(run):
    """The table and its Adagrad state, straight from the files."""
    last = Path(run["folder"], "checkpoints/last")
    if shards := [load_file(path) for path in sorted(last.glob("tables-*"))]:
        return [
            torch.cat([each[key] for each in shards]) for key in sorted(shards[0], key=lambda k: "/weight" not in k)
        ]
    (state,) = (each for key, each in load_file(last / "state.safetensors").items() if key.endswith("users.weight/sum"))
    return [load_file(last / "model.safetensors")["users.weight"], state]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_extending_is_growing_the_table_by_hand(layout, two_ranks):
    def run(*words):
        job = lambda: trainkit.run(*WORDS, *LAYOUTS[layout], "data.fields.user.min_count=2", *words)  # noqa: E731
        return two_ranks(job) if "processes" in layout else job()

    first = run("data.train=first.csv")
    again = "data.train=second.csv", f"checkpoint.extend={first['folder']}"
    extended = run(*again, "trainer.max_steps=0")
    for old, new in zip(saved_rows(first), saved_rows(extended), strict=True):
        assert len(new) == 7 and torch.equal(new[[0, 1, 2, 6]], old) and old[-1].any()
    assert not saved_rows(extended)[1][3:6].any()

    plain = seeded(Rated, 4)
    start = run("data.train=first.csv", "trainer.max_steps=0")
    plain.load_state_dict(weights(start) | {"users.weight": saved_rows(start)[0]})  # with the unseen row as it is
    train(plain, optimizer := torch.optim.Adagrad(plain.parameters(), 0.1), day("first.csv", "bdf"))
    table, state = plain.users.weight, optimizer.state[plain.users.weight]
    table.data = torch.cat([table.data[:3], weights(extended)["users.weight"][3:6], table.data[3:]])
    state["sum"] = torch.cat([state["sum"][:3], torch.zeros(3, 4), state["sum"][3:]])
    grown = Rated(7)
    grown.load_state_dict(plain.state_dict())
    (carried_on := torch.optim.Adagrad(grown.parameters(), 0.1)).load_state_dict(optimizer.state_dict())
    train(grown, carried_on, day("second.csv", "bdface"), 2)

    whole = run(*again, "trainer.epochs=2")
    close(weights(whole), on_cpu(grown))
    here = "hydra.run.dir=run", "checkpoint.load=auto"
    run(*again, *here, "trainer.max_steps=4")
    close(weights(run(*again, *here, "trainer.epochs=2")), weights(whole), 0)


def test_what_cannot_be_extended_and_the_pointer_from_weights():
    trainkit.run(*WORDS, "data.train=first.csv", "hydra.run.dir=first")
    message = refusal(*WORDS, "data.train=second.csv", "checkpoint.extend=first", "model.width=5")
    assert "checkpoint.extend" in message and "users.weight" in message
    assert "checkpoint.extend" in warnings_of(trainkit.run(*WORDS, "data.train=second.csv", "checkpoint.weights=first"))


def test_a_new_id_never_takes_over_the_unseen_row():
    words = *WORDS, "model.users=500"
    trainkit.run(*words, "data.train=first.csv", "hydra.run.dir=first")
    assert "user has new ids" in refusal(*words, "data.train=second.csv", "checkpoint.extend=first")


def many_users():
    return text("user,y\n" + "".join(f"user-{row * 7 % 500},{row % 5 / 5}\n" for row in range(500)), "many.csv")


@pytest.mark.slow
def test_vocabularies_and_frozen_weights_are_stored_once():
    words = *WORDS, "trainer.freeze=[users]", "checkpoint.every=1", "hydra.run.dir=run", "checkpoint.load=auto"
    trainkit.run(*words, "trainer.max_steps=2", train=many_users())
    shared = {path: path.stat().st_size for path in Path("run/checkpoints/shared").iterdir()}
    shutil.move("run", "moved")
    resumed = trainkit.run(*words, "hydra.run.dir=moved", "trainer.max_steps=5", train="many.csv")
    assert len(shared) == 2 and sorted(each.name for each in shared) == sorted(
        each.name for each in Path("moved/checkpoints/shared").iterdir()
    )
    own = b"".join(path.read_bytes() for path in Path("moved/checkpoints/last").iterdir())
    assert b"user-499" not in own and "users.weight" not in load_file("moved/checkpoints/last/model.safetensors")
    close(weights(resumed), weights(trainkit.run(*words[:-2], "trainer.max_steps=5", train="many.csv")), 0)
    next(Path("moved/checkpoints/shared").iterdir()).unlink()
    assert "shared" in refusal("from_run=moved", "trainer.max_steps=6")


FORMAT_2 = *WORDS, "trainer.freeze=[users]", "data.train=many.csv", "hydra.run.dir=run", "checkpoint.load=auto"


def test_format_2_resumes():
    """tests/fixtures/format-2 holds step 2 of this run, and the model as it began. It is never made again."""
    shutil.copytree(ROOT / "tests/fixtures/format-2", ".", dirs_exist_ok=True)
    many_users()
    assert json.loads(Path("run/checkpoints/step-00000002/manifest.json").read_text())["format"] == 2
    plain, users = Rated(501), sorted(f"user-{each}" for each in range(500))
    plain.load_state_dict(load_file("start.safetensors"))
    rows = torch.tensor([users.index(f"user-{row * 7 % 500}") for row in range(20)])
    data = torch.utils.data.TensorDataset(rows, torch.arange(20) % 5 / 5)
    train(plain, torch.optim.Adagrad(plain.head.parameters(), 0.1), data)
    close(weights(trainkit.run(*FORMAT_2, "trainer.max_steps=5")), on_cpu(plain))


class Mixed(nn.Module):
    def __init__(self, users, places):
        super().__init__()
        self.users, self.places, self.head = nn.Embedding(users, 2), nn.Embedding(places, 2), nn.Linear(6, 1)

    def forward(self, user, place, x):
        return self.head(torch.cat([self.users(user), self.places(place), x], 1)).squeeze(1)


def test_an_export_is_all_that_serving_needs():
    text("u,p,a,b,y\n" + "".join(f"user-{i},p{i % 3},{i},{'' if i % 4 else i},{i % 2}\n" for i in range(600)))
    fields = "{user:{key:u,category:true},place:{key:p,hash:7},x:{key:[a,b],fill:1,standardize:true},y:y}"
    model = "model={_target_:test_extend.Mixed,users:'${vocab:user}',places:'${vocab:place}'}"
    trainkit.run(*WORDS, model, f"data.fields={fields}", "data.batch_size=300", "hydra.run.dir=run", train="table.csv")
    trainkit.run("from_run=run", "command=export", "output=m.safetensors")
    text("u,p,a,b\nuser-17,p1,3,\nstranger,p9,4,5\n", "new.csv")
    trainkit.run("from_run=run", "command=predict", "data.test=new.csv", "output=scores.csv")

    made = json.loads(Path("m.inputs.json").read_text())["fields"]
    known = json.loads(Path("m.vocabularies.json").read_text())["vocabularies"][made["user"]["vocabulary"]]
    served = Mixed(made["user"]["rows"], made["place"]["rows"])
    served.load_state_dict(load_file("m.safetensors"))
    users = torch.tensor([known.index("user-17"), made["user"]["unseen"]])
    places = torch.tensor([xxhash.xxh3_64_intdigest(each) % made["place"]["rows"] for each in (b"p1", b"p9")])
    x = (np.array([[3, made["x"]["fill"]], [4, 5]]) - made["x"]["mean"]) / made["x"]["std"]
    expected = served(users, places, torch.tensor(x).float()).tolist()
    assert np.loadtxt("scores.csv", skiprows=1).tolist() == pytest.approx(expected, abs=1e-6)
