"""The private parts of torch's DataLoader workers, and of Hugging Face's streams."""

import contextlib
from typing import Any

from torch.utils.data._utils import worker


class WatchedWorkerInfo:
    """What `get_worker_info()` gives in a worker, with the user's dataset. It records which attributes are read."""

    def __init__(self, dataset: Any) -> None:
        self.names_read: set[str] = set()
        self._info, self._dataset = worker.get_worker_info(), dataset
        worker._worker_info = self  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Any:
        self.names_read.add(name)
        return self._dataset if name == "dataset" else getattr(self._info, name)


def end_workers(iterator: Any) -> None:
    """End the workers of a DataLoader's iterator now, not whenever Python collects it."""
    iterator._shutdown_workers()


def is_hugging_face(dataset: Any) -> bool:
    return any(
        each.__module__.startswith("datasets.") and each.__name__ == "DatasetInfoMixin"
        for each in type(dataset).__mro__
    )


def has_shuffle_buffer(stream: Any) -> bool:
    """Whether this is a Hugging Face stream with rows in a buffer, which its `state_dict` leaves out."""
    stages = [stream._ex_iterable] if is_hugging_face(stream) else []
    for stage in stages:
        if type(stage).__name__ == "BufferShuffledExamplesIterable":
            return True
        stages += getattr(stage, "ex_iterables", [])
        with contextlib.suppress(AttributeError):
            stages.append(stage.ex_iterable)
    return False


def forget_loaded_state(stream: Any) -> None:
    """A Hugging Face stream would start from a loaded state whenever it is in that epoch again."""
    if is_hugging_face(stream):
        stream._starting_state_dict = None
