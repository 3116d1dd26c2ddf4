"""One shuffled epoch from HDF5, beside a per-sample h5py Dataset in a DataLoader; and memory as data grows."""

import functools
import glob
import multiprocessing
import os
import statistics
import sys
import time

import h5py
import numpy as np
import psutil
import torch
from common import interleaved, ratios, report, scratch, seconds
from torch.utils.data import DataLoader, Dataset

from trainkit.base.memory import PeakWatch
from trainkit.config.parse import parse
from trainkit.data.splits import Splits

ROWS, BATCH = 2_000_000, 1024
STORAGE = {
    "contiguous": {},
    "chunked": {"chunks": (1024, 64)},
    "gzip": {"chunks": (1024, 64), "compression": "gzip", "compression_opts": 1},
}
CUBES = {"layout": "files", "fields": {"x": "dataset", "y": "label"}, "batch_size": 4}


class Rows(Dataset):
    def __init__(self, path: str) -> None:
        self.path, self.x = path, None

    def __len__(self) -> int:
        return ROWS

    def __getitem__(self, index: int) -> torch.Tensor:
        if self.x is None:  # one handle for each worker, kept open
            self.x = h5py.File(self.path)["x"]
        return torch.from_numpy(self.x[index])


class Cubes(Dataset):
    def __init__(self, folder: str) -> None:
        self.files = sorted(glob.glob(f"{folder}/*"))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, float]:
        with h5py.File(self.files[index]) as file:
            return torch.from_numpy(file["dataset"][()]).float(), file["label"][()]


def forget(path: str, cold: bool) -> None:
    for name in (glob.glob(f"{path}/*") or [path]) if cold else []:
        with open(name) as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def ours(path: str, cold: bool = False, **options: object) -> float:
    """Samples a second, from opening the file to the last batch."""
    forget(path, cold)
    start = time.perf_counter()
    source = Splits(parse({"data": {"train": path, "batch_size": BATCH, **options}}).data, 0).get("train")
    return sum(batch[0].rows for batch in source.batches(0, 0, 0, 1)) / (time.perf_counter() - start)


def peer(make: type, path: str, batch_size: int, workers: int, cold: bool = False) -> float:
    """Samples a second, for a second or two after its first batch."""
    forget(path, cold)
    batches = iter(DataLoader(make(path), batch_size, shuffle=True, num_workers=workers))
    for _ in range(max(workers, 1)):
        next(batches)
    start, count = time.perf_counter(), 0
    for _ in batches:
        count += batch_size
        if time.perf_counter() > start + 1.5 and count % (batch_size * max(workers, 1)) == 0:
            break
    return count / (time.perf_counter() - start)


def raw(path: str, samples: int, cold: bool) -> float:
    forget(path, cold)
    buffer = bytearray(8 << 20)

    def read() -> None:
        for name in glob.glob(f"{path}/*") or [path]:
            with open(name, "rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    return samples / seconds(read)


def compare(name: str, make: type, path: str, samples: int, target: str, **options: object) -> None:
    theirs = functools.partial(peer, make, path, options.get("batch_size", BATCH))
    trials = interleaved({count: functools.partial(theirs, count) for count in (0, 2, 4)}, 3, 0)
    workers = max(trials, key=lambda count: statistics.median(trials[count]))
    for cold in (False, True):
        sides = {
            "ours": lambda cold=cold: ours(path, cold, **options),
            "peer": lambda cold=cold: theirs(workers, cold),
            "raw": lambda cold=cold: raw(path, samples, cold),
        }
        rates = interleaved(sides, 7, not cold)
        share = statistics.median(ratios(rates["ours"], rates["raw"]))
        speed, other = (statistics.median(rates[side]) for side in ("ours", "peer"))
        detail = f"{speed:,.0f} samples/s, {share:.2f} of a raw read; the peer {other:,.0f}, with {workers} workers"
        report(
            f"hdf5/{name}, {'cold' if cold else 'warm'}",
            ratios(rates["ours"], rates["peer"]),
            "" if cold else target,
            detail,
        )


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


def footprint(path: str, options: dict[str, object]) -> tuple[int, int]:
    with PeakWatch() as watch:
        source = Splits(parse({"data": {"train": path, "batch_size": BATCH, **options}}).data, 0).get("train")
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
    with scratch():
        for kind in sys.argv[1:] or [*STORAGE, "volumes", "growth"]:
            if kind in STORAGE:
                compare(kind, Rows, write_rows("rows.h5", ROWS, **STORAGE[kind]), ROWS, ">= 50")
                report(
                    f"hdf5/{kind}, samples/s through a 128 MiB buffer",
                    [ours("rows.h5", shuffle_buffer="128MiB") for _ in range(3)],
                )
            elif kind == "volumes":
                compare(kind, Cubes, write_cubes("cubes", 128, 128), 128, ">= 2.5", **CUBES)
            else:
                growth()
