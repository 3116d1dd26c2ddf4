"""Host memory: what there is, what this process uses, and allocations that cost nothing until touched."""

import contextlib
import gc
import math
import mmap
import os
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch
from torch import Tensor

from trainkit.base.nested import nbytes

_HUGE_PAGE = 2 << 20
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0


def limit(root: Path = Path("/")) -> int:
    """The memory that this process may use: the machine's, or its cgroup's if that is less."""
    return min(limits(root).values())


def limits(root: Path = Path("/")) -> dict[int, int]:
    """The memory limits that apply: the machine's under key 0, and each enclosing cgroup's under its inode."""
    found = {0: psutil.virtual_memory().total}
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            for ancestor in (Path(group), *Path(group).parents):
                with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                    folder = root / "sys/fs/cgroup" / mount / ancestor.relative_to("/")
                    found[folder.stat().st_ino] = int((folder / name).read_text())
    return found


def usage() -> tuple[int, int]:
    """Bytes of private memory, and of mapped file cache, which the system takes back when it needs to."""
    try:
        with open("/proc/self/statm", "rb") as statm:
            resident, shared = (int(pages) * mmap.PAGESIZE for pages in statm.read().split()[1:3])
    except FileNotFoundError:
        return psutil.Process().memory_info().rss, 0
    return resident - shared, shared


def release() -> None:
    """Free a finished run's large tensors now. They hang in cycles, and Python collects by count, not by size."""
    if usage()[0] > 2 << 30:
        gc.collect()


class PeakWatch:
    """Samples private memory in the background. The kernel's own high-water mark counts file cache too."""

    def __init__(self) -> None:
        self._peak = 0
        self._done = threading.Event()

    def __enter__(self) -> "PeakWatch":
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()

    def peak(self) -> int:
        self._peak = max(self._peak, usage()[0])
        return self._peak

    def _watch(self) -> None:
        while not self._done.wait(0.05):
            self.peak()


def lazy_zeros(shape: Sequence[int], dtype: torch.dtype, huge_pages: bool = True) -> Tensor:
    """Zeros that take memory only where they are written."""
    count = math.prod(shape)
    length = count * dtype.itemsize
    if length < _HUGE_PAGE:
        return torch.zeros(tuple(shape), dtype=dtype, device="cpu")
    whole_pages = -(-length // _HUGE_PAGE) * _HUGE_PAGE
    pages = mmap.mmap(-1, whole_pages, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    if huge_pages:
        with contextlib.suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype, count=count).view(tuple(shape)).detach()


def is_in_file(tensor: Tensor) -> bool:
    """Whether a host tensor lies in a private mapping of a file, as what safetensors and `torch.load` map does."""
    address = tensor.data_ptr()
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for span, rights, _, _, inode, *_ in map(bytes.split, maps):
            if address < int(span.partition(b"-")[2], 16):
                return rights.endswith(b"p") and inode != b"0"
    return False


def resident(tensor: Tensor) -> int:
    """The bytes of a host tensor that are in private memory, judged by a sample of its pages."""
    length = nbytes(tensor)
    if not tensor.is_cpu or tensor.layout != torch.strided or length < _HUGE_PAGE:
        return length * tensor.is_cpu
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            pages = ((tensor.data_ptr() + length * index // 64) // mmap.PAGESIZE for index in range(64))
            flags = [os.pread(pagemap.fileno(), 8, page * 8)[7] for page in pages]
    except (OSError, IndexError):
        return length
    return length * sum(flag & 0xA1 == 0x81 for flag in flags) // 64  # present and ours alone, not a file's
