"""Small models and datasets, written as a user would: none of them knows about devices or trainkit."""

import os
import signal
import time

import torch
import torch.nn.functional as F
from torch import nn

CLICKS = (
    *("model=models.Clicks", "data.train={_target_:models.clicks}", "task.target=y", "task.loss=torch.nn.MSELoss"),
    *("data.batch_size=8", "optimizer={_target_:torch.optim.SGD,lr:0.05,momentum:0.9}", "trainer.log_every=1"),
)
TABLES = "tables.modules=[users,tags]", "tables.lr=0.1"


class Clicks(nn.Module):
    def __init__(self, rows=40, dropout=0.0, width=16, sparse=False):
        super().__init__()
        self.users = nn.Embedding(rows, 8, sparse=sparse)
        self.tags = nn.EmbeddingBag(30, 8, mode="mean", padding_idx=0, sparse=sparse)
        self.tower = nn.Sequential(
            nn.Linear(19, width),
            nn.Tanh(),
            nn.Dropout(dropout),
            nn.Linear(width, width),
            nn.Tanh(),
            nn.Linear(width, 1),
        )

    def forward(self, user, tags, x):
        return self.tower(torch.cat([self.users(user), self.tags(tags), x], 1)).squeeze(1)


def clicks(count=34, seed=0):
    generator = torch.Generator().manual_seed(seed)
    user, tags = (torch.randint(40, (count,), generator=generator), torch.randint(30, (count, 4), generator=generator))
    x = torch.randn(count, 3, generator=generator)
    return torch.utils.data.StackDataset(user=user, tags=tags, x=x, y=x.sum(1).tanh() + user % 2)


def click_loss(model, batch):
    return F.mse_loss(model(batch["user"], batch["tags"], batch["x"]), batch["y"])


def seeded(make, *args, **kwargs):
    torch.manual_seed(0)
    return make(*args, **kwargs)


def vectors(count=20, width=4, classes=None):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(count, width, generator=generator)
    y = torch.randint(classes, (count,), generator=generator) if classes else x.sum(1, keepdim=True).sin()
    return torch.utils.data.TensorDataset(x, y)


def mlp(width=8, depth=1, outputs=1):
    return nn.Sequential(
        nn.Linear(4, width),
        *(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)),
        nn.Linear(width, outputs),
    )


class Residual(nn.Module):
    def __init__(self, depth=4, width=8):
        super().__init__()
        self.first = nn.Linear(4, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.last = nn.Linear(width, 1)

    def forward(self, x):
        h = self.first(x)
        for layer in self.layers:
            h = h + layer(h).tanh()
        return self.last(h)


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


def coupled():
    return nn.Sequential(nn.Linear(4, 8), Centred(), nn.Tanh(), nn.Linear(8, 1))


class Sections(nn.Module):
    """Encodes one document's sections, sums over the batch dimension and classifies the sum."""

    def __init__(self):
        super().__init__()
        self.encoder = mlp(32, 2, 32)
        self.head = nn.Linear(32, 1)

    def forward(self, x):
        return self.head(self.encoder(x).sum(0, keepdim=True))


def document_step(model, batch):
    return {"loss": F.mse_loss(model(batch[0]), batch[1].mean(0, keepdim=True))}


class Branching(Clicks):
    """Uses a layer and a table for some rows only, and one layer never."""

    def __init__(self):
        super().__init__()
        self.rare, self.never, self.frozen = (nn.Linear(3, 1), nn.Linear(2, 2), nn.Linear(3, 1).requires_grad_(False))
        self.extra = nn.Embedding(40, 1)
        self.loose = nn.Embedding(40, 1, sparse=True)

    def forward(self, user, tags, x):
        chosen = user % 7 == 0
        bonus = torch.zeros(len(x))
        if chosen.any():
            bonus = chosen * (self.rare(x) + self.extra(user) + self.loose(user)).squeeze(1)
        return super().forward(user, tags, x) + bonus + self.frozen(x).squeeze(1)


class Fault:
    """A callback that fails on one rank, or sends the process a signal."""

    def __init__(self, how, step=2, rank=0):
        self.how, self.step, self.rank = how, step, rank

    def on_step(self, run):
        (run.folder / f"pid{run.rank}").write_text(str(os.getpid()))
        if (run.step, run.rank) != (self.step, self.rank):
            return
        if self.how == "raise":
            raise ZeroDivisionError("the user's own bug")
        if self.how == "hang":
            time.sleep(600)
        if self.how == "stop":
            return run.stop()
        os.kill(os.getpid(), getattr(signal, self.how))


class Average:
    """A running mean of the weights."""

    def on_start(self, run):
        self.mean = getattr(self, "mean", None) or {
            name: torch.zeros(each.shape) for name, each in run.model.tower.state_dict().items()
        }

    def on_step(self, run):
        for name, each in run.model.tower.state_dict().items():
            self.mean[name] += (each.cpu() - self.mean[name]) / run.step

    def on_end(self, run):
        torch.save(self.mean, run.folder / f"mean{run.rank}.pt")

    def state_dict(self):
        return getattr(self, "mean", {})

    def load_state_dict(self, state):
        self.mean = state


def ids(count=24, rows=10):
    generator = torch.Generator().manual_seed(1)
    return torch.utils.data.TensorDataset(
        torch.randint(rows, (count,), generator=generator), torch.randn(count, 1, generator=generator)
    )
