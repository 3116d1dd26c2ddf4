"""The user's side of a job: a lopsided model, its data in each form, and a callback."""

import os
import signal
import zlib

import h5py
import pandas as pd
import torch
import torch.nn.functional as F
from torch import nn


class Lopsided(nn.Module):
    """Its first weights depend only on their place, so a table that has grown starts like the smaller one."""

    def __init__(self, tables, rows, tie, branch, masked, norm, wide, level, hooked=False, aloof=False):
        super().__init__()
        self.tables = nn.ModuleDict(
            {
                f"t{index}": nn.EmbeddingBag(rows[f"t{index}"], width)
                if bag
                else nn.Embedding(rows[f"t{index}"], width)
                for index, (_, width, bag) in enumerate(tables)
            }
        )
        self.first = nn.Linear(3 + sum(width for _, width, _ in tables), 7)
        self.body = nn.Sequential(nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 7))
        self.rare, self.never, self.head = nn.Linear(3, 7), nn.Linear(2, 50_000 if wide else 2), nn.Linear(7, 1)
        if tie:
            self.body[2].weight = self.body[0].weight
        self.norm = nn.BatchNorm1d(7) if norm else nn.Identity()
        self.branch, self.masked = branch, masked
        self.process = os.getpid() if aloof else None
        for name, each in self.named_parameters():
            places = torch.arange(each.numel()).view(each.shape) + zlib.crc32(name.encode()) % 1000
            each.data.copy_(0.4 * (places.double() ** 2 * 0.37).sin())
        self.register_buffer("level", self._level() if level else None)
        if hooked:
            self.body[0].weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))

    def _level(self):
        return (self.head.bias.detach() * 10).round() / 10

    def forward(self, x, **ids):
        assert self.process in (None, os.getpid())
        hidden = self.first(torch.cat([x, *(table(ids[name]) for name, table in self.tables.items())], 1)).tanh()
        if self.branch and (chosen := x[:, :1] > 1).any():
            hidden = hidden + chosen * self.rare(x)
        if self.level is not None and self.training:
            self.level.copy_(self._level())
        return self.head(self.norm(hidden + self.body(hidden)))[:, 0]


def squared(output, target):
    return F.mse_loss(output, target)


def squared_where_known(output, target):
    """A mean over some rows, as over the tokens that are no padding."""
    is_known = target > -0.5
    return ((output - target).square() * is_known).sum() / is_known.sum().clamp(min=1)


def loss_of(model, batch):
    inputs = {name: values for name, values in batch.items() if name != "y"}
    return (squared_where_known if model.masked else squared)(model(**inputs), batch["y"])


def as_lightning(**arguments):
    import lightning

    class Lit(Lopsided, lightning.LightningModule):
        def on_train_epoch_start(self):
            self.places = []

        def on_train_batch_end(self, outputs, batch, index):
            self.places.append(index)
            assert self.places == list(range(index + 1)), "a resume has lost what the epoch's steps collected"

        def training_step(self, batch, index):
            return loss_of(self, batch)

        def validation_step(self, batch, index):
            self.log("val/loss", loss_of(self, batch))

        def predict_step(self, batch, index):
            return self(**{name: values for name, values in batch.items() if name != "y"})

    return Lit(**arguments)


def columns(tables, samples, day):
    generator = torch.Generator().manual_seed(day)
    found = {"x": (torch.randn(samples, 3, generator=generator) * 256).round() / 256}  # exact as text, too
    for index, (rows, _, bag) in enumerate(tables):
        found[f"t{index}"] = torch.randint(rows, (samples, bag) if bag else (samples,), generator=generator)
    return found | {"y": (found["x"].sum(1).sin() * 256).round() / 256}


def dataset(tables, samples, day):
    return torch.utils.data.StackDataset(**columns(tables, samples, day))


def loader(batch_size, **arguments):
    return torch.utils.data.DataLoader(dataset(**arguments), batch_size)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, **arguments):
        self.rows = dataset(**arguments)

    def __iter__(self):
        return (self.rows[index] for index in range(len(self.rows)))


def write(found, kind, folder):
    """Save columns as two files of unequal length, with ids as text in tables. Returns each field's keys."""
    flat = {name: values.reshape(len(values), -1) for name, values in found.items()}
    frame = pd.DataFrame({f"{name}_{i}": each[:, i] for name, each in flat.items() for i in range(each.shape[1])})
    frame = frame.apply(lambda column: column.map("i{:03}".format) if column.name[0] == "t" else column.astype(float))
    folder.mkdir()
    for number, rows in enumerate([slice(len(frame) // 3), slice(len(frame) // 3, None)]):
        if kind == "csv":
            frame[rows].to_csv(folder / f"{number}.csv", index=False)
        elif kind == "parquet":
            frame[rows].to_parquet(folder / f"{number}.parquet", index=False)
        else:
            with h5py.File(folder / f"{number}.h5", "w") as file:
                for name, values in found.items():
                    file.create_dataset(name, data=values[rows].numpy(), compression="gzip" if number else None)
    if kind == "hdf5":
        return {name: name for name in found}
    keys = {name: [f"{name}_{i}" for i in range(each.shape[1])] for name, each in flat.items()}
    return {name: own if found[name].dim() > 1 else own[0] for name, own in keys.items()}


def meddle(model):
    """Change a few weights behind torch's back. They are chosen by value, so this works on any process's rows."""
    for module in (*model.tables.values(), model.head):
        values = module.weight.data
        values.copy_(values.where(values < 0.39, -values))


class Witness:
    """Writes down what each process holds in memory at each step, which is what a checkpoint must then hold."""

    def __init__(self, meddles_at, thaws_at, signals_at):
        self.meddles_at, self.thaws_at, self.signals_at = meddles_at, thaws_at, signals_at

    def on_step(self, run):
        if run.step == self.meddles_at:
            meddle(run.model)
        if run.step == self.thaws_at:
            run.model.first.requires_grad_()
        held = {name: _whole(each).cpu().clone() for name, each in run.model.state_dict().items()}
        for name, parameter in run.model.named_parameters():
            for key, values in run.optimizer.state.get(parameter, {}).items():
                held[f"optimizer/state/{name}/{key}"] = values.cpu().clone()
        torch.save(held, run.folder / f"held-{run.step}-{run.rank}.pt")
        if run.step == self.signals_at and run.rank == 0:
            os.kill(os.getpid(), signal.SIGTERM)


def _whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


class Recorder(nn.Module):
    """Tells in which order the samples come."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = nn.Parameter(torch.ones(())), []

    def forward(self, x, **_):
        self.seen.append(x)
        return self.weight * x.mean()
