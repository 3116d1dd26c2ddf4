"""Running compiled kernels on torch's own threads, which are awake and would compete with any other pool."""

import array
import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch

from trainkit.internals import pytorch

HEADER = 3  # a job starts with: the next task, the number of tasks, and an error flag


@functools.cache
def _openmp() -> Any:
    if parallel := pytorch.openmp_parallel():
        parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel


def run(kernel: Any, tasks: int, arguments: Sequence[int], threaded: bool = True) -> bool:
    """Each thread takes tasks until none is left. Returns whether all went well."""
    job = array.array("q", (0, tasks, 0, *arguments))
    address = job.buffer_info()[0]
    if threaded and tasks > 1 and torch.get_num_threads() > 1 and _openmp():
        _openmp()(kernel.address, address, torch.get_num_threads(), 0)
    else:
        kernel.ctypes(address)
    return not job[2]
