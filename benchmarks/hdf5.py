"""One shuffled epoch from HDF5, beside hand-written loaders; and memory as data grows. Arguments choose parts."""

import functools
import glob
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sized

import h5py
import loaders
import numpy as np
import psutil
from common import interleaved, ratios, report, scratch
from torch.utils.data import DataLoader, Dataset

from trainkit.base.memory import PeakWatch
from trainkit.config.parse import parse
from trainkit.data.sources.source import Source
from trainkit.data.splits import Splits

ROWS, BATCH = 2_000_000, 1024
BUFFER = ROWS * 64 * 4 // 4  # bytes: a quarter of the file
GZIP = {"compression": "gzip", "compression_opts": 1}
STORAGE = {"contiguous": {}, "chunked": {"chunks": (1024, 64)}, "gzip": {"chunks": (1024, 64), **GZIP}}
CUBES = {"layout": "files", "fields": {"x": "dataset", "y": "label"}, "batch_size": 4}
Rate = Callable[[], float]  # samples a second


def opened(path: str, **options: object) -> Source:
    return Splits(parse({"data": {"train": path, "batch_size": BATCH, **options}}).data, 0).get("train")


def ours(path: str, **options: object) -> float:
    """From opening the file to the last batch."""
    start = time.perf_counter()
    return sum(batch[0].rows for batch in opened(path, **options).batches(0, 0, 0, 1)) / (time.perf_counter() - start)


def of_an_epoch(loader: Callable[..., Iterable[Sized]], *arguments: object) -> float:
    start = time.perf_counter()
    return sum(map(len, loader(*arguments))) / (time.perf_counter() - start)


def of_a_dataloader(dataset: Dataset, batch_size: int, workers: int) -> float:
    """For a second or two, once its workers have started."""
    batches = iter(DataLoader(dataset, batch_size, shuffle=True, num_workers=workers))
    for _ in range(max(workers, 1)):
        next(batches)
    start, count = time.perf_counter(), 0
    for _ in batches:
        count += batch_size
        if time.perf_counter() > start + 1.5 and count % (batch_size * max(workers, 1)) == 0:
            break
    loaders.kept_open.cache_clear()
    return count / (time.perf_counter() - start)


def at_its_best(make: Callable[[], Dataset], batch_size: int) -> Rate:
    sides = {count: lambda count=count: of_a_dataloader(make(), batch_size, count) for count in (0, 2, 4)}
    trials = interleaved(sides, 2, 0)
    return sides[max(trials, key=lambda count: max(trials[count]))]


def when_cold(path: str, rate: Rate) -> float:
    for name in glob.glob(f"{path}/*") or [path]:
        with open(name) as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return rate()


def compare(name: str, path: str, sides: Mapping[str, Rate], target: str = "") -> None:
    cold = {side: functools.partial(when_cold, path, rate) for side, rate in sides.items()}
    for state, rates in (("warm", interleaved(sides, 7)), ("cold", interleaved(cold, 7, 0))):
        for peer in list(rates)[1:]:
            detail = ", ".join(f"{side} {statistics.median(rates[side]):,.0f}/s" for side in ("ours", peer))
            found = ratios(rates["ours"], rates[peer])
            report(f"hdf5/{name}, {state}, beside {peer} code", found, target * (peer == "careful"), detail)


def write_rows(path: str, rows: int, **storage: object) -> str:
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=np.random.default_rng(0).random((rows, 64), np.float32), **storage)
    return path


def write_cubes(folder: str, count: int, side: int) -> str:
    os.mkdir(folder)
    cube = np.random.default_rng(0).random((side,) * 3)
    for index in range(count):
        with h5py.File(f"{folder}/{index}.h5", "w") as file:
            file.update(dataset=cube + index, label=float(index))
    return folder


def fitting() -> None:
    for kind, storage in STORAGE.items():
        path = write_rows(f"{kind}.h5", ROWS, **storage)
        careful = functools.partial(of_an_epoch, loaders.loaded_whole, path, BATCH)
        compare(f"{kind} rows that fit", path, {"ours": functools.partial(ours, path), "careful": careful})


def beyond() -> None:
    for kind, storage in STORAGE.items():
        path = write_rows(f"{kind}.h5", ROWS, **storage)
        sides = {
            "ours": functools.partial(ours, path, shuffle_buffer=BUFFER),
            "careful": functools.partial(of_an_epoch, loaders.by_blocks, path, BATCH, BUFFER),
            "usual": at_its_best(functools.partial(loaders.Rows, path), BATCH),
        }
        compare(f"{kind} rows beyond the buffer", path, sides, ">= 2")


def volumes() -> None:
    path = write_cubes("cubes", 128, 128)
    sides = {"ours": lambda: ours(path, **CUBES), "careful": at_its_best(lambda: loaders.Cubes(path), 4)}
    compare("volumes", path, sides)


def patches() -> None:
    scan = np.random.default_rng(0).normal(size=(256,) * 3).astype(np.float32).round(1)
    for kind, storage, per_file in (("chunked", {}, 128), ("gzip", GZIP, 16)):
        os.mkdir(kind)
        for index in range(8):
            with h5py.File(f"{kind}/{index}.h5", "w") as file:
                for name, values in {"scan": scan, "mask": (scan > 1).astype(np.uint8)}.items():
                    file.create_dataset(name, data=values, chunks=(32,) * 3, **storage)
        options = {"layout": "files", "batch_size": 4, "patch": {"size": [64] * 3, "per_sample": per_file}}
        sides = {
            "ours": functools.partial(ours, kind, **options),
            "careful": at_its_best(functools.partial(loaders.Patches, kind, 64, per_file), 4),
        }
        compare(f"{kind} patches", kind, sides, ">= 1.5")


def footprint(path: str, options: dict[str, object]) -> tuple[int, int]:
    with PeakWatch() as watch:
        source = opened(path, **options)
        descriptors = [psutil.Process().num_fds() for epoch in range(2) for _ in source.batches(epoch, 0, 0, 1)]
        return watch.peak(), int(statistics.median(descriptors))


def growth() -> None:
    buffered = {"shuffle_buffer": "64MiB"}
    cases = {
        "rows": [(write_rows(f"{n}.h5", n), buffered) for n in (500_000, 5_000_000)],
        "files": [(write_cubes(f"c{n}", n, 32), CUBES) for n in (400, 4000)],
    }
    for name, pair in cases.items():
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            few, many = pool.starmap(footprint, pair, 1)
        detail = f"{few[0] / 1e6:.0f} to {many[0] / 1e6:.0f} MB, {few[1]} to {many[1]} descriptors"
        report(f"hdf5/peak private memory with ten times the {name}", many[0] / few[0], "< 1.1", detail)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["beyond", "fitting", "volumes", "patches", "growth"]:
        with scratch():
            globals()[part]()
