"""What a call of one of torch's operators costs a card, for the simulator's clock and for the plan."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

_GATHERS = {"index", "index_select", "gather", "embedding"}
_BAG_GATHERS = {"_embedding_bag", "_embedding_bag_forward_only"}
_SCATTERS = {"index_copy_": 3, "index_add_": 3, "index_put_": 2, "_index_put_impl_": 2}  # the place of the values
_READS = {"_local_scalar_dense", "_unique2", "equal", "masked_select", "nonzero", "unique_consecutive", "unique_dim"}
_FORMULA_OF = {  # the CPU's attention does the same arithmetic as a card's
    "_scaled_dot_product_flash_attention_for_cpu": "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu_backward": "_scaled_dot_product_flash_attention_backward",
}


def launches_kernel(operator: Any) -> bool:
    """False for views, and for operators that only allocate."""
    name = operator._opname
    return not (operator.is_view or "empty" in name or name in ("resize_", "_unsafe_view"))


def flops(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> int:
    """The arithmetic of matrix products, convolutions and attention. Other operators are bound by memory."""
    from torch.utils.flop_counter import flop_registry  # which imports Triton

    name = operator._opname
    formula = flop_registry.get(
        getattr(torch.ops.aten, _FORMULA_OF[name]) if name in _FORMULA_OF else operator.overloadpacket
    )
    return formula(*args, **kwargs, out_val=result) if formula else 0


def bytes_used(operator: Any, args: Sequence[Any], result: Any, tensor: Tensor) -> int:
    """How much of one of its tensors the call reads or writes. A lookup uses only some rows of its table."""
    name = operator._opname
    if args and tensor is args[0]:
        if name in _GATHERS:
            return result.nbytes
        if name in _BAG_GATHERS:
            return args[1].numel() * tensor.shape[1] * tensor.element_size()
        if name in _SCATTERS:
            return args[_SCATTERS[name]].nbytes
    return tensor.nbytes


def seconds(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any, rates: Any) -> float:
    """The longer of the call's arithmetic and its use of memory, at `rates.flops` and `rates.memory` a second."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor)]
    used = sum(bytes_used(operator, args, result, tensor) for tensor in tensors if tensor.layout == torch.strided)
    return max(flops(operator, args, kwargs, result) / rates.flops, used / rates.memory)


def values_read(operator: Any, args: Sequence[Any]) -> list[Tensor]:
    """The tensors whose values the host needs before the call can return, for a number or for the result's shape."""
    if operator._opname == "index":
        return [index for index in args[1] if index is not None and index.dtype == torch.bool]
    return [args[0]] if operator._opname in _READS else []
