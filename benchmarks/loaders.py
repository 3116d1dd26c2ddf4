"""HDF5 as people read it by hand: the usual Datasets, and what a careful user would write instead."""

import functools
import glob
from collections.abc import Iterator

import h5py
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

BLOCK = 1024  # rows


@functools.cache
def kept_open(path: str) -> h5py.File:
    """One handle for each worker."""
    return h5py.File(path)


class Rows(Dataset):
    """The usual code: a read for each sample."""

    def __init__(self, path: str) -> None:
        self.path, self.x = path, None
        with h5py.File(path) as file:
            self.rows = len(file["x"])

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, index: int) -> Tensor:
        if self.x is None:
            self.x = kept_open(self.path)["x"]
        return torch.from_numpy(self.x[index])


def loaded_whole(path: str, batch_size: int) -> Iterator[Tensor]:
    """The careful code for a file that fits in memory."""
    with h5py.File(path) as file:
        x = torch.from_numpy(file["x"][:])
    for rows in torch.randperm(len(x)).split(batch_size):
        yield x.index_select(0, rows)


def by_blocks(path: str, batch_size: int, buffer_bytes: int) -> Iterator[Tensor]:
    """The careful code for a larger one: shuffled blocks are read into a buffer, which is permuted and sliced."""
    with h5py.File(path) as file:
        x = file["x"]
        buffer = np.empty((buffer_bytes // x[:BLOCK].nbytes * BLOCK, *x.shape[1:]), x.dtype)
        for starts in (torch.randperm(-(-len(x) // BLOCK)) * BLOCK).split(len(buffer) // BLOCK):
            filled = 0
            for start in sorted(starts.tolist()):
                count = min(BLOCK, len(x) - start)
                x.read_direct(buffer, np.s_[start : start + count], np.s_[filled : filled + count])
                filled += count
            for rows in torch.randperm(filled).split(batch_size):
                yield torch.from_numpy(buffer).index_select(0, rows)


class Cubes(Dataset):
    def __init__(self, folder: str) -> None:
        self.files = sorted(glob.glob(f"{folder}/*"))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, float]:
        with h5py.File(self.files[index]) as file:
            return torch.from_numpy(file["dataset"][()]).float(), file["label"][()]


class Patches(Dataset):
    def __init__(self, folder: str, side: int, per_file: int) -> None:
        self.files, self.side = sorted(glob.glob(f"{folder}/*")) * per_file, side

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        file = kept_open(self.files[index])
        scan, mask = file["scan"], file["mask"]
        corner = [int(torch.randint(length - self.side + 1, ())) for length in scan.shape]
        box = tuple(slice(at, at + self.side) for at in corner)
        return torch.from_numpy(scan[box]), torch.from_numpy(mask[box])
