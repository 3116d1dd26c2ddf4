"""Running PyTorch code for its shapes: large floating-point results are neither computed nor stored.

They are real CPU tensors over pages that nothing writes, so they read as zeros and cost no memory. Small and
integer results are computed, which keeps code that branches on ids, masks and lengths working.
"""

from typing import Any

import torch
from torch import Tensor

from trainkit.base.memory import lazy_zeros
from trainkit.base.nested import map_tensors, tensors
from trainkit.internals import pytorch
from trainkit.plan.inventory import Inventory

_LARGE = 1 << 19  # elements
_FORGOTTEN = "is_forgotten"


def _is_large(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.numel() >= _LARGE


def _shape_only(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _blank(like: Tensor) -> Tensor:
    length = like.untyped_storage().nbytes() // like.element_size()
    return lazy_zeros([length], like.dtype, huge_pages=False).as_strided(like.shape, like.stride())


def forget_large_values(inventory: Inventory) -> None:
    """Mark the model's tensors that a shape-only run does not read, so that nothing copies them for it."""
    for own in inventory.tensors.values():
        for tensor in own:
            if tensor.layout == torch.strided and _is_large(tensor):
                vars(tensor.untyped_storage())[_FORGOTTEN] = True


def is_forgotten(storage: torch.UntypedStorage) -> bool:
    return _FORGOTTEN in vars(storage)


class ShapeOnly(pytorch.TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = tensors((args, kwargs))
        on_cpu = all(tensor.is_cpu and tensor.layout == torch.strided for tensor in inputs)
        only_a_view = func.is_view or torch.Tag.inplace_view in func.tags
        if only_a_view or not on_cpu or str(kwargs.get("device") or "cpu") != "cpu":
            return func(*args, **kwargs)
        if pytorch.mutates(func):
            if args and isinstance(args[0], Tensor) and _is_large(args[0]) and pytorch.is_in_place(func):
                return args[0]
            return func(*args, **kwargs)
        try:
            meta_args, meta_kwargs = map_tensors(_shape_only, (args, kwargs))
            shapes = func(*meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        except Exception:  # the shape depends on the values, or the real call will explain what is wrong
            return func(*args, **kwargs)
        outputs = tensors(shapes)
        plain = outputs and all(tensor.is_meta and tensor.layout == torch.strided for tensor in outputs)
        if plain and any(map(_is_large, [*inputs, *outputs])):
            return map_tensors(_blank, shapes)
        return func(*args, **kwargs)
