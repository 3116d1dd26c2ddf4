"""Building a model without filling its large weights, in the processes that get their values from the first."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.base.memory import lazy_zeros
from trainkit.base.nested import tensors
from trainkit.internals import pytorch

_LARGE = 1 << 14  # elements
aten: Any = torch.ops.aten


class Deferred(pytorch.TorchDispatchMode):
    """Holds back what would write a large parameter, until something reads it. Pages that nothing writes are free."""

    def __init__(self) -> None:
        super().__init__()
        self._waiting: dict[int, tuple[Tensor, list[Any]]] = {}  # by storage: a tensor over it, and the calls

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Call `finish` afterwards. Transformers would otherwise convert weights on threads, which no mode reaches."""
        hook = nn.modules.module.register_module_parameter_registration_hook(self._registered)
        with hook, _variable_set("HF_DEACTIVATE_ASYNC_LOAD"), self:
            yield

    def _registered(self, module: nn.Module, name: str, weight: nn.Parameter | None) -> None:
        if type(weight) is nn.Parameter and _is_large(weight):
            self._waiting.setdefault(pytorch.storage_key(weight), (weight, []))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        inputs = tensors((args, kwargs))
        if func is pytorch.TO_COPY and _is_conversion(args[0], kwargs):
            converted = lazy_zeros(args[0].shape, kwargs["dtype"], huge_pages=False)
            self._waiting[pytorch.storage_key(converted)] = converted, [(aten.copy_.default, (converted, args[0]), {})]
            return converted
        is_held_back = len(inputs) == 1 and pytorch.is_in_place(func) and torch.Tag.inplace_view not in func.tags
        if is_held_back and (waiting := self._waiting.get(pytorch.storage_key(args[0]))):
            waiting[1].append((func, args, kwargs))
            return args[0]
        for each in inputs:
            self._fill(each)
        return func(*args, **kwargs)

    def _fill(self, tensor: Tensor) -> None:
        _, calls = self._waiting.pop(pytorch.storage_key(tensor), (None, []))
        for func, args, kwargs in calls:
            for source in tensors(args[1:]):
                self._fill(source)
            with torch.no_grad():
                func(args[0].data, *args[1:], **kwargs)

    def finish(self, model: nn.Module) -> None:
        """Fill what has not become a parameter of the model after all, unless nothing uses it any more."""
        unfilled = set(map(pytorch.storage_key, model.parameters()))
        for key, (tensor, calls) in list(self._waiting.items()):
            is_replaced = isinstance(tensor, nn.Parameter) and pytorch.storage_key(tensor) != key
            if key not in unfilled and calls and not is_replaced:
                self._fill(tensor)
        self._waiting = {}


@contextlib.contextmanager
def _variable_set(name: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), "1"
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})


def _is_large(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided and tensor.is_floating_point() and tensor.numel() >= _LARGE


def _is_conversion(source: Tensor, options: dict[str, Any]) -> bool:
    """Of one floating-point type to another, as when pretrained weights are loaded."""
    dtype = options.get("dtype")
    is_other = dtype is not None and dtype != source.dtype and dtype.is_floating_point
    return is_other and _is_large(source) and source.is_contiguous() and str(options.get("device") or "cpu") == "cpu"
