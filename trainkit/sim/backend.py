"""Registering the simulated backend with torch."""

import ctypes
import functools
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import comm
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from trainkit.sim import composites, recurrent, runtime, streams
from trainkit.sim.counters import counters
from trainkit.sim.kernel import Kernel, each_tensor
from trainkit.sim.storage import COMPRESSED_CPU, CPU, DENSE_CPU, SPARSE_CPU, adopt

_C: Any = torch._C
_libraries: list[torch.library.Library] = []  # kernels stay registered while these live
_thread = threading.local()

_VIEWS = {"view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to"}
_ALSO_COMPUTED = {"copy_", "_to_copy", "convolution", "convolution_backward", "arange"}
_SPARSE_BOOKKEEPING = {
    *("_indices", "_values", "indices", "values", "_nnz", "sparse_dim", "dense_dim", "_dimI", "_dimV"),
    *("crow_indices", "col_indices", "ccol_indices", "row_indices"),
    *("is_coalesced", "_coalesced_", "copy_sparse_to_sparse_"),
    *("_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors"),
}
_AUTOCAST_DOWN = {
    *("linear", "mm", "bmm", "addmm", "baddbmm", "matmul", "einsum", "prelu"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    "scaled_dot_product_attention",
}
_AUTOCAST_UP = {
    *("layer_norm", "group_norm", "softmax", "log_softmax", "exp", "log", "pow"),
    *("nll_loss", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy_with_logits"),
}


@functools.cache
def install() -> None:
    # Autograd starts a thread for each accelerator at its first pass, and then refuses to work in forked children.
    # Simulated devices need no threads, so let it start before they exist.
    with torch.inference_mode(False), torch.enable_grad():
        torch.zeros((), device=CPU, requires_grad=True).backward()
    _hide_from_other_libraries()
    _setup_privateuseone_for_python_backend("sim", backend_module=runtime, device_guard=_Guard())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about replacing kernels
        _register_operators()
        _register_autocast()
        _register_pinning()
    _patch_single_device_assumptions()
    _patch_data_parallel()
    torch.serialization.register_package(15, lambda _: None, _unpickle)


def _hide_from_other_libraries() -> None:
    """Torch takes its spare backend for the machine's accelerator, and its DataParallel needs that answer.

    Any other code that asks, to choose where to load weights for instance, gets the answer from before.
    """
    ask = _C._accelerator_getAccelerator
    real = ask()

    def accelerator() -> torch.device | None:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
        caller = next((name for name in modules if not name.startswith("torch.accelerator")), "")
        return ask() if caller.startswith("torch.") else real

    _C._accelerator_getAccelerator = accelerator


def _unpickle(storage: Any, where: str) -> Any:
    return adopt(storage.clone(), runtime.indexed(where)) if where.startswith("sim") else None


def _library(namespace: str) -> torch.library.Library:
    _libraries.append(torch.library.Library(namespace, "IMPL"))
    return _libraries[-1]


def _operators(namespace: str) -> Iterator[tuple[str, str, Callable[[str], bool]]]:
    """Each overload's name, its full name, and a test for which kernels it has."""
    for qualified in _C._dispatch_get_all_op_names():
        space, _, full = qualified.partition("::")
        if space == namespace:
            yield (full.partition(".")[0], full, functools.partial(_C._dispatch_has_kernel_for_dispatch_key, qualified))


def _overload(full: str, namespace: str = "aten") -> Any:
    name, _, overload = full.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")


def _lazily(make: Callable[[Any], Any], full: str, namespace: str = "aten") -> Callable[..., Any]:
    """Thousands of operators are registered, and a run uses a hundred."""
    kernel = functools.cache(lambda: make(_overload(full, namespace)))
    return lambda *args, **kwargs: kernel()(*args, **kwargs)


def _view(operator: Any) -> Callable[..., Any]:
    return functools.partial(operator.redispatch, DENSE_CPU)


def _sparse_bookkeeping(keys: Any, operator: Any) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with runtime.device(kwargs.get("device") or args[0].device):
            return operator.redispatch(keys, *args, **kwargs)

    return kernel


def _register_operators() -> None:
    aten = _library("aten")
    for name, full, has in _operators("aten"):
        if has("CompositeImplicitAutograd"):
            continue
        if (name in _VIEWS and has("CPU")) or (name == "set_" and full != name):
            aten.impl(full, _lazily(_view, full), "PrivateUse1")
        elif has("CPU") or (name in _ALSO_COMPUTED and not full.endswith("out")):
            aten.impl(full, _lazily(Kernel, full), "PrivateUse1")
        for layout, keys in (("Sparse", SPARSE_CPU), ("SparseCsr", COMPRESSED_CPU)):
            if has(f"{layout}CPU") or full == "_to_copy":
                make = functools.partial(_sparse_bookkeeping, keys) if name in _SPARSE_BOOKKEEPING else Kernel
                aten.impl(full, _lazily(make, full), f"{layout}PrivateUse1")
    aten.impl("_copy_from", lambda source, target, non_blocking=False: target.copy_(source), "PrivateUse1")
    aten.impl("record_stream", lambda tensor, stream: None, "PrivateUse1")
    for name, composite in (composites.BY_NAME | recurrent.BY_NAME).items():
        aten.impl(name, composite, "AutogradPrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # lets `tensor.data = ...` change device, as with CUDA
        aten.impl("_has_compatible_shallow_copy_type", _can_swap_data, key)
    collectives = _library("c10d")  # gloo works in place, on the host alias
    for _, full, has in _operators("c10d"):
        if has("CPU"):
            collectives.impl(full, _lazily(Kernel, full, "c10d"), "PrivateUse1")


def _can_swap_data(one: Tensor, other: Tensor) -> bool:
    return one.layout == other.layout and not one.is_meta and not other.is_meta


def _register_pinning() -> None:
    aten = _library("aten")
    aten.impl("is_pinned", lambda tensor, device=None: streams.is_pinned(tensor), "CPU")
    aten.impl("_pin_memory", lambda tensor, device=None: streams.pinned_like(tensor).copy_(tensor), "CPU")


def _without_autocast() -> Any:
    return _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_C.DispatchKey.AutocastPrivateUse1))


def _binary_cross_entropy(*args: Any, **kwargs: Any) -> Tensor:
    if counters.strict:
        raise RuntimeError("torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast.")
    with _without_autocast():
        return torch.ops.aten.binary_cross_entropy.default(*args, **kwargs)


def _register_autocast() -> None:
    def casting(operator: Any) -> Callable[..., Any]:
        def cast(tensor: Tensor) -> Tensor:
            if tensor.is_cpu or not tensor.is_floating_point() or tensor.dtype == torch.float64:
                return tensor
            return tensor.to(torch.get_autocast_dtype("sim") if operator._opname in _AUTOCAST_DOWN else torch.float32)

        def kernel(*args: Any, **kwargs: Any) -> Any:
            with _without_autocast():
                return operator(*each_tensor(cast, args), **{k: each_tensor(cast, v) for k, v in kwargs.items()})

        return kernel

    _library("_").fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    aten = _library("aten")
    for name, full, has in _operators("aten"):
        if name in _AUTOCAST_DOWN | _AUTOCAST_UP and has("AutocastCUDA"):
            aten.impl(full, _lazily(casting, full), "AutocastPrivateUse1")
    aten.impl("binary_cross_entropy", _binary_cross_entropy, "AutocastPrivateUse1")


class _Guard(_C._acc.DeviceGuard):
    def type_(self, raise_pending: Any = ctypes.pythonapi.PyErr_Occurred) -> Any:
        # C++ asks this from a destructor, and aborts if a backward hook's exception is still pending.
        try:
            raise_pending()
        except BaseException as error:
            _thread.error = error  # the backward pass raises it again
        return _C._autograd.DeviceType.PrivateUse1


def _patch_single_device_assumptions() -> None:
    """Torch takes a Python backend to have one device, with index 0, and no streams."""
    autograd: Any = torch.autograd
    run_backward, new_tensor, new = autograd._engine_run_backward, Tensor.new_tensor, Tensor.new

    def backward_on_this_thread(*args: Any, **kwargs: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            try:
                return run_backward(*args, **kwargs)
            except SystemError as error:
                raise vars(_thread).pop("error", error) from None

    def on_own_device(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def patched(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            made = method(self, *args, **kwargs)
            return made.to(self.device) if self.device.type == "sim" and kwargs.get("device") is None else made

        return patched

    def record_stream(self: Tensor, stream: Any, own: Any = Tensor.record_stream) -> None:
        if not isinstance(stream, runtime.Stream):
            own(self, stream)

    autograd._engine_run_backward = backward_on_this_thread
    Tensor.record_stream = record_stream  # type: ignore[method-assign, assignment]
    Tensor.new_tensor, Tensor.new = on_own_device(new_tensor), on_own_device(new)  # type: ignore[method-assign, assignment]


def _patch_data_parallel() -> None:
    """Torch writes these three in CUDA's terms."""

    def device(index: Any) -> torch.device:
        return CPU if index in (-1, "cpu") else runtime.indexed(index)

    def scatter(tensor: Tensor, devices: Any, sizes: Any = None, dim: int = 0, streams: Any = None) -> Any:
        chunks = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(devices), dim)
        return tuple(chunk.to(device(index)) for chunk, index in zip(chunks, devices, strict=False))

    def gather(tensors: Any, dim: int = 0, destination: Any = None) -> Tensor:
        return torch.cat([tensor.to(device(destination)) for tensor in tensors], dim)

    def broadcast(tensors: Any, devices: Any, buffer_size: int = 0) -> Any:
        return [[tensor.to(device(index)) for tensor in tensors] for index in devices]

    warnings.filterwarnings("ignore", "PyTorch is not compiled with NCCL")  # it then adds gradients up itself
    vars(comm).update(scatter=scatter, gather=gather, broadcast_coalesced=broadcast)
