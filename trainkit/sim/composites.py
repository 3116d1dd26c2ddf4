"""Operators that need more than the CPU's kernel.

Most are ones that torch would decompose differently for an unknown backend, written to round as on the CPU.
"""

from typing import Any

import torch
from torch import Tensor

from trainkit.sim.storage import aten

_FLASH = 1


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    learned_mask = attn_mask is not None and attn_mask.requires_grad
    if query.dim() != 4 or learned_mask or aten._fused_sdp_choice(*arguments, **options) != _FLASH:
        return aten.scaled_dot_product_attention.default.decompose(*arguments, **options)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.full_like(attn_mask, -torch.inf, dtype=query.dtype).masked_fill_(attn_mask, 0)
    return aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=options.get("scale")
    )[0]


def dropout(values: Tensor, p: float, train: bool) -> Tensor:
    if train and 0 < p < 1:
        return values * torch.empty_like(values).bernoulli_(1 - p).div_(1 - p)
    return aten.dropout.default.decompose(values, p, train)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def lstm_cell(
    inputs: Tensor, hidden: Tensor, cell: Tensor, input_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    admit, forget, candidate, emit = (_biased(inputs, input_bias) + _biased(hidden, hidden_bias)).chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def gru_cell(
    inputs: Tensor, hidden: Tensor, state: Tensor, input_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    new, old = _biased(inputs, input_bias).chunk(3, 1), _biased(hidden, hidden_bias).chunk(3, 1)
    reset, update = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
    candidate = (new[2] + reset * old[2]).tanh()
    return (state - candidate) * update + candidate, state.new_empty(0)


def histogram(values: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    """CUDA's `histc` takes integers too."""
    return torch.histc(values if values.is_floating_point() else values.double(), bins, low, high).to(values.dtype)


HOST_KERNELS = {"histc.default": histogram}  # to run on the host's aliases, in place of the operator
BY_NAME = {
    "scaled_dot_product_attention": attention,
    "dropout": dropout,
    "_thnn_fused_lstm_cell": lstm_cell,
    "_thnn_fused_gru_cell": gru_cell,
}
