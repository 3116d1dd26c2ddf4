"""A small recommender, and its days."""

import json
import tempfile
from pathlib import Path

import torch
from reading import text
from safetensors.torch import load_file
from support import DDP
from torch import nn

import trainkit

WORDS = (
    "model={_target_:daily.Rated,users:'${vocab:user}',items:'${vocab:item}'}",
    "data.fields={user:{category:true},item:{category:true},y:{dtype:float32}}",
    *("task.loss=torch.nn.MSELoss", "task.target=y", "data.batch_size=4", "data.shuffle=false"),
    "optimizer={_target_:torch.optim.Adagrad,lr:0.1,weight_decay:0.01}",
)
TABLES = "tables={modules:[users,items],optimizer:adagrad,lr:0.1}"
LAYOUTS = {
    "dense": (),
    "tables": (TABLES,),
    "bf16": (TABLES, "tables.dtype=bf16", "tables.init_scale=0.5"),
    "offloaded": (TABLES, "placement=sim:0", "offload.users=weights"),
    "dense, offloaded": ("placement=sim:0", "offload.users=weights"),
    "two processes": (TABLES, *DDP),
    "dense, two processes": DDP,
}


class Rated(nn.Module):
    """Its hidden layer has as many rows as a vocabulary of four ids."""

    def __init__(self, users, items, width=3):
        super().__init__()
        self.users, self.items = nn.Embedding(users, width), nn.Embedding(items, width)
        self.bias = nn.Parameter(torch.zeros(items))
        self.hidden, self.head = nn.Linear(2 * width, 5), nn.Linear(5, 1)

    def forward(self, user, item):
        vectors = torch.cat([self.users(user), self.items(item)], 1)
        return self.head(self.hidden(vectors).tanh()).squeeze(1) + self.bias[item]


def day(users, items=None):
    """A file with a row for each user. Returns its name."""
    users = list(users)
    items = list(items or "x" * len(users))
    rows = "".join(f"{user},{item},{row % 5 / 4}\n" for row, (user, item) in enumerate(zip(users, items, strict=True)))
    return str(text("user,item,y\n" + rows, f"{len(list(Path().glob('*.csv')))}.csv"))


def runner(layout, ranks, *words):
    """A function that trains on a file, or extends a run with it, and returns the new run's folder."""

    def train(file, earlier=None, *more):
        given = *WORDS, *LAYOUTS[layout], *words, f"data.train={file}", *more
        given += (f"checkpoint.extend={earlier}",) if earlier else ()
        return (ranks(lambda: trainkit.run(*given)) if "processes" in layout else trainkit.run(*given))["folder"]

    return train


def exported(run):
    """A run's exported weights and vocabularies."""
    with tempfile.TemporaryDirectory() as folder:
        trainkit.run("command=export", f"checkpoint.load={run}", f"output={folder}/m.safetensors")
        weights = {name: each.clone() for name, each in load_file(f"{folder}/m.safetensors").items()}
        return weights, json.loads(Path(folder, "m.vocabularies.json").read_text())["vocabularies"]


def stored(run, name):
    """A tensor and its Adagrad state, straight from the files of a whole checkpoint."""
    last = Path(run, "checkpoints/last")
    shards = [load_file(path) for path in sorted(last.glob("tables-*"))]
    if shards and f"{name}/weight" in shards[0]:
        return [torch.cat([each[f"{name}/{part}"] for each in shards]) for part in ("weight", "sum")]
    (state,) = (each for key, each in load_file(last / "state.safetensors").items() if key.endswith(f"/{name}/sum"))
    return [load_file(last / "model.safetensors")[name], state]
