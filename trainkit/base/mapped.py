"""Host memory that a card reads and writes in place.

To torch, a mapped tensor is an ordinary tensor of that card, so work on it is ordered like any other. It takes none
of the card's memory. Unlike `pin_memory()`, mapping does not round the size up to a power of two.
"""

import contextlib
import ctypes
import math
import mmap
import os
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from trainkit.base.devices import simulator
from trainkit.errors import TrainkitError, size

_PORTABLE_AND_MAPPED = 3  # flags of cudaHostRegister


def is_mapped(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), "mapped_from")


def on_host(tensor: Tensor) -> Tensor:
    """A mapped tensor as the host sees it, once the card has finished its work. Any other is returned as it is."""
    if not is_mapped(tensor):
        return tensor
    torch.get_device_module(tensor.device).synchronize(tensor.device)
    pages, view = vars(tensor.untyped_storage())["mapped_from"], torch.empty(0, dtype=tensor.dtype, device="cpu")
    return view.set_(pages, tensor.storage_offset(), tensor.shape, tensor.stride())


def zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    count = math.prod(shape)
    if not count:
        return torch.zeros(tuple(shape), dtype=dtype, device=device)
    pages = mmap.mmap(-1, count * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return _map(torch.frombuffer(pages, dtype=dtype).view(tuple(shape)), device)


def zeros_like(tensor: Tensor, device: torch.device) -> Tensor:
    strides = torch.empty_like(tensor, device="meta").stride()
    return zeros([tensor.numel()], tensor.dtype, device).as_strided(tensor.shape, strides).detach()


def of(tensor: Tensor, device: torch.device) -> Tensor:
    """These values in mapped memory. A host tensor with pages of its own, such as a large table, is not copied."""
    tensor = tensor.detach()
    if is_mapped(tensor) and tensor.device == device:
        return tensor
    return _map(tensor, device) if _has_own_pages(tensor) else zeros_like(tensor, device).copy_(tensor)


def _has_own_pages(tensor: Tensor) -> bool:
    """Whether the tensor shares no page with other data, as it must not, since a page can be registered only once."""
    storage = tensor.untyped_storage()
    is_whole = tensor.is_cpu and tensor.is_contiguous() and tensor.nbytes == storage.nbytes() >= mmap.PAGESIZE
    return is_whole and not (storage.resizable() or storage.data_ptr() % mmap.PAGESIZE or tensor.is_pinned())


def _map(host: Tensor, device: torch.device) -> Tensor:
    try:
        on_card = simulator().register(host, device) if device.type == "sim" else _register(host, device)
    except OSError as error:
        raise TrainkitError(
            f"offload: the host refused to register {size(host.nbytes)} of its memory for {device} ({error}). "
            "Registered memory cannot be swapped out, and WSL and some containers allow little of it. Free host "
            "memory, raise `ulimit -l`, name fewer modules under offload, or let them compute on the host with "
            "placement.<path>=cpu."
        ) from None
    vars(on_card.untyped_storage())["mapped_from"] = host.untyped_storage()
    return on_card.detach()


def _register(host: Tensor, device: torch.device) -> Tensor:
    with torch.cuda.device(device):  # the memory counts as that of the card which is current
        octets = torch.as_tensor(_Registration(host, device), device=device)
    if octets.data_ptr() != host.data_ptr():
        raise OSError("the card cannot use the host's addresses")
    return octets.view(host.dtype).view(host.shape)


class _Registration:
    """Host memory that is registered with CUDA. Torch keeps this alive for as long as any tensor uses it."""

    def __init__(self, host: Tensor, device: torch.device) -> None:
        address, runtime = host.data_ptr(), torch.cuda.cudart()
        if int(status := runtime.cudaHostRegister(address, host.nbytes, _PORTABLE_AND_MAPPED)):
            with contextlib.suppress(RuntimeError):  # CUDA repeats the error at the next launch, whoever makes it
                torch.ones(1, device=device)
            raise OSError(runtime.cudaGetErrorString(status))
        _share_with_children(host, False)
        weakref.finalize(self, _unregister, host, device, os.getpid()).atexit = False
        self.__cuda_array_interface__ = {
            "shape": (host.nbytes,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


def _unregister(host: Tensor, device: torch.device, process: int) -> None:
    if os.getpid() == process:
        torch.cuda.synchronize(device)
        torch.cuda.cudart().cudaHostUnregister(host.data_ptr())
        _share_with_children(host, True)


def _share_with_children(host: Tensor, shared: bool) -> None:
    """Keep a fork, as for a DataLoader's worker, from copying the registered pages or cutting the card off them."""
    advice = mmap.MADV_DOFORK if shared else mmap.MADV_DONTFORK
    ctypes.CDLL(None).madvise(ctypes.c_void_p(host.data_ptr()), ctypes.c_size_t(host.nbytes), advice)
