"""Saving and loading tables, beside a raw synced write and torch.save. Needs 14 GB of memory and 26 GB of disk."""

import contextlib
import itertools
import os
import shutil
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from common import interleaved, ratios, report, scratch, seconds
from torch import nn

from trainkit.base import memory
from trainkit.base.world import World
from trainkit.checkpoint.reader import Checkpoint
from trainkit.checkpoint.writer import Writer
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


def save(writer: Writer, model: nn.Module) -> Path:
    return writer.save(next(STEPS), model.state_dict(keep_vars=True), {}, Encoding())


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
            return seconds(lambda: save(Writer(Path("whole"), [table], World()), model))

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
        writer, generator = Writer(Path("changes"), [table], World()), np.random.default_rng(0)
        save(writer, model)
        for _ in range(200):
            tables.backward(model["table"](torch.from_numpy(zipf_ids(generator, rows, 8192))).sum())
            tables.end_backward()
            tables.step()
        contents = {"weight": table.weight.data, **table.state}
        sides = {
            "torch": lambda: synced(lambda file: torch.save(contents, file)),
            "ours": lambda: seconds(lambda: save(writer, model)),
        }
        times = interleaved(sides, 2, 0)
        written = sum(each.stat().st_size for each in save(writer, model).iterdir())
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


if __name__ == "__main__":
    with scratch():
        whole_saves()
        incremental_saves()
