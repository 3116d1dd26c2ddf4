"""Saving and loading tables, beside a raw synced write and torch.save. Needs 14 GB of memory and 26 GB of disk."""

import contextlib
import itertools
import os
import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from common import interleaved, quietly, ratios, report, scratch, seconds
from torch import nn

from trainkit.base import memory
from trainkit.base.world import World
from trainkit.checkpoint.disk import DiskStore
from trainkit.checkpoint.reader import Checkpoint
from trainkit.checkpoint.staging import Contents, Stager
from trainkit.config.schema import TablesConfig
from trainkit.data.encoding import Encoding
from trainkit.recipes.recsys.zipf import zipf_ids
from trainkit.tables import setup
from trainkit.tables.optimizer import RowOptimizer

STEPS = itertools.count(1)


@contextlib.contextmanager
def table_of(rows: int) -> Iterator[tuple[nn.Module, RowOptimizer]]:
    model = nn.ModuleDict({"table": nn.Embedding(rows, 128, _weight=torch.empty(rows, 128))})
    setup.make_rows(model, 0.01, 0, World())
    with setup.attached(model, TablesConfig(), World(), overlap=False) as tables:
        tables.tables[0].state["sum"].fill_(0.1)
        yield model, tables


def saver(folder: str, model: nn.Module, tables: RowOptimizer) -> Callable[[], Path]:
    store = DiskStore(Path(folder), 2, World())
    stager = Stager(store, World())

    def save() -> Path:
        contents = Contents(next(STEPS), model.state_dict(keep_vars=True), tables.shards(), {}, Encoding())
        store.write(stager.stage(contents))
        return store.path_of(contents.step)

    return save


def synced(write: Callable[..., object]) -> float:
    with open("peer", "wb") as file:
        taken = seconds(lambda: (write(file), file.flush(), os.fsync(file.fileno())))
    os.remove("peer")
    return taken


def extra_memory(work: Callable[[], object]) -> float:
    with memory.PeakWatch() as watch:
        before = watch.peak()
        work()
        return (watch.peak() - before) / 1e6


def whole_saves() -> None:
    with table_of(4_000_000) as (model, tables):
        (table,) = tables.tables
        contents = {"weight": table.weight.data, **table.state}

        def ours() -> float:
            shutil.rmtree("whole", ignore_errors=True)
            return seconds(lambda: saver("whole", model, tables)())

        def raw() -> float:
            return synced(lambda file: [file.write(each.numpy().data) for each in contents.values()])

        times = interleaved(
            {"ours": ours, "raw": raw, "torch": lambda: synced(lambda file: torch.save(contents, file))}
        )
        report(
            "checkpoints/whole save over a raw synced write",
            ratios(times["ours"], times["raw"]),
            "<= 1.25",
            f"{statistics.median(times['ours']):.1f} s",
        )
        report("checkpoints/whole save over torch.save", ratios(times["ours"], times["torch"]), "< 1")
        report("checkpoints/extra MB to save", extra_memory(ours), "< 100")
        checkpoint = Checkpoint(next(Path("whole").iterdir()))
        report(
            "checkpoints/extra MB to load",
            extra_memory(lambda: checkpoint.read_into(table.name, table.weight)),
            "< 100",
        )


def incremental_saves(rows: int = 24_000_000) -> None:
    with table_of(rows) as (model, tables):
        (table,) = tables.tables
        save, generator = saver("changes", model, tables), np.random.default_rng(0)
        save()
        for _ in range(200):
            tables.backward(model["table"](torch.from_numpy(zipf_ids(generator, rows, 8192))).sum())
            tables.end_backward()
            tables.step()
        contents = {"weight": table.weight.data, **table.state}
        sides = {
            "torch": lambda: synced(lambda file: torch.save(contents, file)),
            "ours": lambda: seconds(save),
        }
        times = interleaved(sides, 2, 0)
        written = sum(each.stat().st_size for each in save().iterdir())
        report(
            "checkpoints/incremental save, times smaller",
            sum(each.nbytes for each in contents.values()) / written,
            ">= 15",
            f"{written / 1e6:.0f} MB",
        )
        report(
            "checkpoints/incremental save, times quicker",
            ratios(*times.values()),
            ">= 10",
            f"{statistics.median(times['ours']):.2f} s",
        )


class Pauses:
    """Times the gap between a step's end and the next forward pass, where the save is, and then lets it finish."""

    gaps: ClassVar[list[float]] = []

    def on_start(self, run) -> None:
        self.ended = None
        run.model.register_forward_pre_hook(self.before_forward)

    def on_step(self, run) -> None:
        self.ended, self.path = time.perf_counter(), run.folder / f"checkpoints/step-{run.step:08}"

    def before_forward(self, *_: object) -> None:
        if self.ended:
            self.gaps.append(time.perf_counter() - self.ended)
            while not self.path.exists():
                time.sleep(0.05)


def held_up() -> None:
    """1 GB of weights and AdamW state."""
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(20)))
    data = torch.utils.data.TensorDataset(torch.randn(7, 2048), torch.randn(7, 2048))
    words = "task.loss=torch.nn.MSELoss", "data.batch_size=1", "checkpoint.every=1", "callbacks.gaps=__main__.Pauses"
    quietly(*words, model=model, train=data)
    state = [[each.data.clone() for each in model.parameters()] for _ in range(3)]
    peer = statistics.median(synced(lambda file: torch.save(state, file)) for _ in range(5))
    first, *later = (gap / peer for gap in Pauses.gaps)
    report(
        "checkpoints/training held up, over torch.save", later, "<= 0.25", f"{peer:.2f} s; the first save {first:.2f}"
    )


if __name__ == "__main__":
    with scratch():
        held_up()
        whole_saves()
        incremental_saves()
