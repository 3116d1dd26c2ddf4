"""`tables.dtype`: rows that are stored in a narrower type than the model was built with."""

from collections.abc import Iterable

import torch
from torch import Tensor

from trainkit.base import mapped
from trainkit.base.memory import lazy_zeros

_BUILT_AS = "trainkit_built_as"  # an attribute of a narrowed weight


def built_dtype(weight: Tensor) -> torch.dtype:
    """The type that the model made this weight in, and gets its rows in."""
    return vars(weight).get(_BUILT_AS, weight.dtype)


def narrow(weights: Iterable[Tensor], keep_values: bool) -> None:
    """Store these weights in bf16. Without `keep_values` they are zeros, which take no memory yet."""
    for weight in weights:
        if weight.dtype != torch.bfloat16:
            vars(weight)[_BUILT_AS] = weight.dtype
            rows = lazy_zeros(weight.shape, torch.bfloat16)
            weight.data = rows.copy_(weight.data) if keep_values else rows


def widen(weights: Iterable[Tensor]) -> None:
    """Give narrowed weights their own type again, so that the model runs in plain PyTorch."""
    for weight in weights:
        if dtype := vars(weight).pop(_BUILT_AS, None):
            if mapped.is_mapped(weight):
                weight.data = mapped.of(mapped.on_host(weight.data).to(dtype), weight.device)
            else:
                weight.data = weight.data.to(dtype)
