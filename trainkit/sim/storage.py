"""Seeing the same bytes as a CPU tensor or as a simulated one."""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from trainkit.sim.counters import Allocation

aten: Any = torch.ops.aten
CPU = torch.device("cpu")
DENSE_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
SPARSE_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.SparseCPU)
COMPRESSED_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.SparseCsrCPU)
_DLPACK_EXTENSION_DEVICE = 12
storage_at: Any = torch._C._construct_storage_from_data_pointer


def adopt(host: torch.UntypedStorage, device: torch.device, charged: bool = True) -> torch.UntypedStorage:
    """A device's storage over host bytes, which it keeps alive."""
    storage = storage_at(host.data_ptr(), device, host.nbytes())
    storage.host, storage.allocation = host, Allocation(device.index, host.nbytes() * charged)
    storage.clone = lambda: _cloned(host, device)  # for deepcopy: the backend has no allocator
    return storage


def _cloned(host: torch.UntypedStorage, device: torch.device) -> torch.UntypedStorage:
    from trainkit.sim import streams  # which imports this module

    streams.wait(device.index)  # a copy into these bytes may still be queued
    return adopt(host.clone(), device)


@functools.cache
def _template(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Python can give a plain tensor a device index only by editing a DLPack record."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    open_capsule = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
    with torch.inference_mode(False):
        capsule = torch.utils.dlpack.to_dlpack(torch.empty(1, dtype=dtype, device=CPU))
        device_field = open_capsule(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
        (ctypes.c_int32 * 2).from_address(device_field)[:] = [_DLPACK_EXTENSION_DEVICE, device.index]
        return torch.utils.dlpack.from_dlpack(capsule)


def _point(tensor: Tensor, storage: torch.UntypedStorage, like: Tensor) -> Tensor:
    geometry = like.storage_offset(), like.size(), like.stride()
    aten.set_.source_Storage_storage_offset.redispatch(DENSE_CPU, tensor, storage, *geometry)
    return tensor


def aliasing(host: torch.UntypedStorage, like: Tensor) -> Tensor:
    """A CPU tensor over these bytes, with the type and geometry of `like`."""
    return _point(torch.empty(0, dtype=like.dtype, device=CPU), host, like)


def _compressed_parts(tensor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def on_host(tensor: Tensor) -> Tensor:
    if tensor.layout not in (torch.strided, torch.sparse_coo):
        starts, places, values = map(on_host, _compressed_parts(tensor))
        return torch.sparse_compressed_tensor(
            starts, places, values, tensor.shape, layout=tensor.layout, check_invariants=False
        )
    if tensor.is_sparse:
        indices, values = on_host(tensor._indices()), on_host(tensor._values())
        return torch.sparse_coo_tensor(
            indices, values, tensor.shape, device=CPU, is_coalesced=tensor.is_coalesced(), check_invariants=False
        )
    storage = tensor.untyped_storage()
    host = getattr(storage, "host", None)
    if host is None:  # C++ made this storage over our bytes
        host = storage_at(storage.data_ptr(), CPU, storage.nbytes())
    alias = aliasing(host, tensor)
    if tensor.is_conj() or tensor.is_neg():
        torch._C._set_conj(alias, tensor.is_conj())
        torch._C._set_neg(alias, tensor.is_neg())
    return alias


def on_device(host: Tensor, device: torch.device, charged: bool = True) -> Tensor:
    if host._is_zerotensor():  # has no bytes
        host = torch.zeros(host.shape, dtype=host.dtype, device=CPU)
    if host.is_sparse:
        parts = on_device(host._indices(), device), on_device(host._values(), device)
        options = {"dtype": host.dtype, "layout": host.layout, "is_coalesced": host.is_coalesced()}
        return aten._sparse_coo_tensor_with_dims_and_tensors(
            host.sparse_dim(), host.dense_dim(), host.shape, *parts, device=device, **options
        )
    if host.layout != torch.strided:
        compressed = (on_device(part, device) for part in _compressed_parts(host))
        options = {"dtype": host.dtype, "layout": host.layout, "device": device}
        return aten._sparse_compressed_tensor_unsafe(*compressed, host.shape, **options)
    blank = aten.alias.default.redispatch(DENSE_CPU, _template(device, host.dtype))
    return _point(blank, adopt(host.untyped_storage(), device, charged), host)


def follow(tensor: Tensor, alias: Tensor) -> None:
    """Catch up with an operator that resized or refilled the tensor's host alias."""
    if tensor.is_sparse:
        aten.copy_sparse_to_sparse_.default.redispatch(SPARSE_CPU, tensor, on_device(alias, tensor.device))
        return
    if tensor.layout != torch.strided:  # its values were changed in place
        return
    storage, host = tensor.untyped_storage(), alias.untyped_storage()
    if (host.data_ptr(), host.nbytes()) != (storage.data_ptr(), storage.nbytes()):
        _point(tensor, adopt(host, tensor.device), alias)
    elif (alias.size(), alias.stride(), alias.storage_offset()) != (
        tensor.size(),
        tensor.stride(),
        tensor.storage_offset(),
    ):
        _point(tensor, storage, alias)
