"""Pickling tensors through a pipe, where `torch.save` needs a file."""

import ctypes
import io
import pickle
from collections.abc import Callable
from typing import IO, Any

import cloudpickle
import torch
from torch import UntypedStorage
from torch.storage import TypedStorage


def send(value: Any, pipe: IO[bytes], is_blank: Callable[[UntypedStorage], bool]) -> None:
    """Write a value, and then the bytes of its tensors. Of a blank storage, only the size is written."""
    storages: dict[int, UntypedStorage] = {}

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, item: Any) -> tuple[int, torch.dtype] | None:
            if not isinstance(item, TypedStorage | UntypedStorage):
                return None
            storage = item._untyped_storage if isinstance(item, TypedStorage) else item
            storages[storage._cdata] = storage
            return storage._cdata, getattr(item, "dtype", torch.uint8)

    pickled = io.BytesIO()
    Pickler(pickled).dump(value)
    pickle.dump(([(key, len(storage), is_blank(storage)) for key, storage in storages.items()], pickled), pipe)
    for storage in storages.values():
        if not is_blank(storage):
            on_host = storage.cpu()
            pipe.write(_bytes_of(on_host))
    pipe.flush()


def receive(pipe: io.BufferedReader, allocate: Callable[[int], UntypedStorage]) -> Any:
    """Read what `send` wrote. `allocate` gives a storage of so many zero bytes."""
    contents, pickled = pickle.load(pipe)
    storages = {}
    for key, length, is_blank in contents:
        storages[key] = allocate(length)
        if not is_blank:
            pipe.readinto(_bytes_of(storages[key]))

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, saved: tuple[int, torch.dtype]) -> TypedStorage:
            return TypedStorage(wrap_storage=storages[saved[0]], dtype=saved[1], _internal=True)

    pickled.seek(0)
    return Unpickler(pickled).load()


def _bytes_of(storage: Any) -> Any:
    return (ctypes.c_char * len(storage)).from_address(storage.data_ptr())
