"""Building a model with its large weights in a temporary file, in the process that hands them out to the others.

They are ordinary tensors with their real values, but the system can take their memory back whenever it needs to.
"""

import contextlib
import ctypes
import logging
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainkit.internals import pytorch
from trainkit.sharding.deferred import aten, is_large, large_copy, loading_in_turn, over

log = logging.getLogger(__name__)
_MAP_FIXED = 0x10
_MOST_MAPPINGS = 8192  # Linux allows a process 65,530


class _Region(NamedTuple):
    offset: int  # in the file
    length: int
    address: int
    pages: "weakref.ref[mmap.mmap]"  # which live as long as a tensor uses them


class Scratch(pytorch.TorchDispatchMode):
    def __init__(self, folder: Path) -> None:
        """The file has no name, and is gone once none of its weights is used."""
        super().__init__()
        self._folder, self._end, self._has_room = folder, 0, hasattr(os, "posix_fallocate")
        self._regions: list[_Region] = []

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Call `finish` at the end of the block."""
        with tempfile.TemporaryFile(dir=self._folder) as self._file, loading_in_turn(), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, func.overloadpacket
        if kind in (aten.empty, aten.empty_like) and not pytorch.mutates(func):
            made = func(*args, **kwargs)
            return kept if is_large(made) and (kept := self._empty_like(made)) is not None else made
        if (like := large_copy(func, args, kwargs)) is None or (kept := self._empty_like(like)) is None:
            return func(*args, **kwargs)
        return kind(*args, **kwargs, out=kept) if kind in (aten.cat, aten.stack) else kept.copy_(args[0])

    def _empty_like(self, like: Tensor) -> Tensor | None:
        length = like.untyped_storage().nbytes()
        if (offset := self._reserve(length)) is None:
            return None
        pages = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        region = _Region(offset, length, ctypes.addressof(ctypes.c_char.from_buffer(pages)), weakref.ref(pages))
        _remap(region, mmap.MAP_SHARED, self._file.fileno())
        self._regions.append(region)
        return over(torch.frombuffer(pages, dtype=torch.uint8).untyped_storage(), like)

    def _reserve(self, length: int) -> int | None:
        """Take room in the file now, since a write to a mapping on a full disk would kill the process."""
        slot = _slot(length)
        if freed := next((each for each in self._regions if each.pages() is None and _slot(each.length) == slot), None):
            self._regions.remove(freed)
        if not self._has_room or len(self._regions) >= _MOST_MAPPINGS:
            return None
        offset = freed.offset if freed else self._end
        try:
            os.posix_fallocate(self._file.fileno(), offset, length)
        except OSError as error:
            log.info(f"The rest of the initial weights wait in memory, and not in {self._folder} ({error.strerror}).")
            self._has_room = False
            return None
        self._end = max(self._end, offset + slot)
        return offset

    def finish(self, model: nn.Module) -> None:
        """From now on writes stay out of the file, or a probe's would reach its parent. Only weights keep it open."""
        weights = {each.untyped_storage().data_ptr() for each in model.parameters() if is_large(each)}
        for region in self._regions:
            if (pages := region.pages()) is None:
                continue
            if region.address in weights:
                _remap(region, mmap.MAP_PRIVATE, self._file.fileno())
            else:
                values = pages[:]
                _remap(region._replace(offset=0), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
                pages[:] = values


def _slot(length: int) -> int:
    """A power of two, so that tensors of about one size take turns in it. What they leave free takes no room."""
    return max(1 << (length - 1).bit_length(), mmap.PAGESIZE)


def _remap(region: _Region, flags: int, descriptor: int) -> None:
    """Put other pages at the region's address, where all views of its tensor then find them."""
    address, length, offset = map(ctypes.c_size_t, (region.address, region.length, region.offset))
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_size_t
    if call(address, length, mmap.PROT_READ | mmap.PROT_WRITE, flags | _MAP_FIXED, descriptor, offset) != address.value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
