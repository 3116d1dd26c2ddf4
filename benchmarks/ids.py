"""Opening Criteo-format text, beside pyarrow's own read, dictionary encoding and sort. Needs 6 GB of disk."""

import functools
import multiprocessing
import os
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from common import interleaved, quietly, ratios, report, scratch

from trainkit.config.parse import parse
from trainkit.data.splits import Splits

MILLION = 10**6
FIELDS = {"label": 0, "numbers": {"key": "{1..13}", "fill": 0}, "C{1..26}": {"key": 14, "category": True}}
# Each column's ids are drawn from this share of the rows. A few columns hold nearly all of them, as in Criteo's.
SHARES = [1.7, 1.5, 1.3, 1.1, 0.9, 0.3, 0.15, 0.1, *np.geomspace(0.02, 1e-5, 18)]
INDEX = 12  # bytes an id: its hash and its row
HEX = np.frombuffer(b"0123456789abcdef", np.uint8)


def write_criteo(path: str, rows: int) -> str:
    """A label, 13 counts and 26 ids of eight hexadecimal digits, with tabs, gaps and no header."""
    generator, count = np.random.default_rng(0), 250_000

    def ids(share: float) -> pa.Array:
        numbers = generator.integers(max(3, int(share * rows)), size=count) * 2654435761
        digits = HEX[numbers[:, None] >> np.arange(28, -1, -4) & 15]
        return pa.array(digits.view("S8")[:, 0], mask=generator.random(count) < 0.03).cast(pa.string())

    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with open(path, "wb") as file:
        for _ in range(rows // count):
            counts = [
                pa.array(generator.zipf(1.5, count) % 9999, mask=generator.random(count) < 0.2) for _ in range(13)
            ]
            columns = [pa.array(generator.integers(2, size=count)), *counts, *map(ids, SHARES)]
            pyarrow.csv.write_csv(pa.table(columns, list(map(str, range(40)))), file, options)
    return path


def by_pyarrow(path: str) -> tuple[int, int]:
    table = pyarrow.csv.read_csv(
        path,
        pyarrow.csv.ReadOptions(autogenerate_column_names=True),
        pyarrow.csv.ParseOptions(delimiter="\t"),
        pyarrow.csv.ConvertOptions(column_types={f"f{index}": pa.string() for index in range(14, 40)}),
    )
    vocabularies = [column.dictionary_encode().chunks[-1].dictionary for column in table.columns[14:]]
    vocabularies = [each.take(pc.sort_indices(each)) for each in vocabularies]
    return sum(map(len, vocabularies)), sum(each.nbytes for each in vocabularies)


def by_trainkit(path: str) -> tuple[int, int]:
    """The ids, and the bytes that their vocabularies hold once they have looked new data up."""
    splits = Splits(parse({"data": {"train": path, "fields": FIELDS, "cache": "cache"}}).data, 0)
    vocabularies = splits.fitted().vocabularies.values()
    return sum(each.unseen for each in vocabularies), sum(
        each.words.nbytes + INDEX * each.unseen for each in vocabularies
    )


def _measured(work: Callable[[str], tuple[int, int]], path: str) -> tuple[float, int, int, int]:
    start = time.process_time()
    ids, size = work(path)
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]  # getrusage counts the parent's
    return time.process_time() - start, ids, size, int(peak) * 1024


def measured(work: Callable[[str], tuple[int, int]], path: str, cached: bool = False) -> tuple[float, int, int, int]:
    """In a new process: the CPU seconds after its imports, the ids, their bytes, and its peak memory."""
    if not cached:
        shutil.rmtree("cache", ignore_errors=True)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_measured, (work, path))


def opening() -> None:
    path = write_criteo("day.txt", MILLION)
    sides = {"pyarrow": (by_pyarrow, path), "first": (by_trainkit, path), "again": (by_trainkit, path, True)}
    found = interleaved({name: functools.partial(measured, *each) for name, each in sides.items()}, 5, 0)
    assert found["first"][0][1] == found["again"][0][1] == found["pyarrow"][0][1]
    times = {name: [each[0] for each in runs] for name, runs in found.items()}
    detail = ", ".join(f"{name} {statistics.median(each):.2f} s" for name, each in times.items())
    detail += f", {found['first'][0][1]:,} ids"
    report("ids/CPU time to open, over pyarrow's", ratios(times["first"], times["pyarrow"]), "<= 2", detail)
    report("ids/CPU time to open again, over pyarrow's", ratios(times["again"], times["pyarrow"]), "<= 0.25")


def growth() -> None:
    sides = {
        rows: functools.partial(measured, by_trainkit, write_criteo(f"{rows}.txt", rows * MILLION)) for rows in (10, 1)
    }
    large, small = interleaved(sides, int(os.environ.get("REPEATS", 3)), 0).values()
    _, ids, size, peak = large[0]
    detail = (
        f"{large[0][0]:.0f} s for {ids:,} ids, at a peak of {peak / 1e9:.1f} GB; {small[0][3] / 1e9:.1f} GB at a tenth"
    )
    report(
        "ids/CPU time at ten times the size", [a[0] / b[0] for a, b in zip(large, small, strict=True)], "<= 11", detail
    )
    report("ids/bytes an id in the vocabularies", size / ids, "< 40")


def checkpoints() -> None:
    fields = "data.fields={label:0,numbers:{key:'{1..13}',fill:0}}", "data.fields.C{1..26}={key:14,category:true}"
    words = "recipe=recsys", *fields, "data.cache=cache", "checkpoint.every=10", "trainer.max_steps=20"
    run = quietly(*words, "data.val=0.001", train=write_criteo("day.txt", MILLION))
    sizes = {
        name: sum(path.stat().st_size for path in Path(run["folder"], "checkpoints").glob(pattern)) / 1e6
        for name, pattern in {"all": "last/*", "encoding": "last/encoding.json", "shared": "shared/*"}.items()
    }
    detail = f"of {sizes['all']:.1f} MB; stored once: {sizes['shared']:.0f} MB"
    report("ids/MB of vocabularies in an incremental checkpoint", sizes["encoding"], "0", detail)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["opening", "checkpoints", "growth"]:
        with scratch():
            globals()[part]()
