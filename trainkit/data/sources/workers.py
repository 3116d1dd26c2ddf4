"""Reading a Dataset or a stream in the worker processes of a DataLoader."""

import functools
import signal
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from trainkit.base.signals import STOP_SIGNALS
from trainkit.data.sources.source import Batch, Reading
from trainkit.internals import pytorch


def in_workers(batcher: Any, workers: int, sampler: Any) -> Iterator[Batch]:
    """The batches of a `Batcher` that is also a torch Dataset."""
    loader = DataLoader(
        batcher,
        batch_size=None,
        sampler=sampler,
        num_workers=workers,
        collate_fn=_as_it_is,
        worker_init_fn=functools.partial(_start_worker, batcher.reading),
        generator=torch.Generator(),  # or it would draw its seed from dropout's
    )
    with pytorch.iterating(loader) as batches:
        yield from batches


def _as_it_is(batch: Batch) -> Batch:
    return batch


def _start_worker(reading: Reading, worker: int) -> None:
    """Make a worker ignore stop signals: the trainer finishes its step and saves, and then stops the workers."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if reading.loader is not None and reading.loader.worker_init_fn:
        info: Any = get_worker_info()
        object.__setattr__(info, "dataset", info.dataset.dataset)  # the user's, which such functions set up
        reading.loader.worker_init_fn(worker)
