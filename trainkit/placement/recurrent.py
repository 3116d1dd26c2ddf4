"""Calling torch's RNN operators on a card so that they behave as on the CPU.

cuDNN draws dropout from a state of its own, which restoring the card's generator does not restore. So a recomputation
or a resumed run would get other masks. It also refuses the backward pass of an RNN that ran in eval mode.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainkit.base.nested import map_tensors, tensors

OPERATORS = {"lstm", "gru", "rnn_tanh", "rnn_relu"}


def run(operator: Callable[..., Any], *args: Any) -> tuple[Tensor, ...]:
    """As `operator(*args)`. cuDNN still does the work, but never the dropout."""
    if isinstance(args[3], bool):
        inputs, hidden, weights, has_bias, layers, dropout, is_training, is_bidirectional, is_batch_first = args
        before, after = [], [False]
    else:
        inputs, batch_sizes, hidden, weights, has_bias, layers, dropout, is_training, is_bidirectional = args
        before, after, is_batch_first = [batch_sizes], [], False
    if not (is_training and dropout and layers > 1):
        # Without dropout, training mode only keeps what the backward pass needs.
        needs_backward = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors(args))
        dropout_slot = 5 + len(before)
        return operator(*args[:dropout_slot], 0.0, is_training or needs_backward, *args[dropout_slot + 2 :])

    _allow_single_layers()
    values = inputs.transpose(0, 1) if is_batch_first else inputs
    weights_per_layer, final_states = len(weights) // layers, []
    for layer in range(layers):
        own_hidden = map_tensors(functools.partial(_part, layer, layers), hidden)
        own_weights = weights[layer * weights_per_layer : (layer + 1) * weights_per_layer]
        values = F.dropout(values, dropout) if layer else values
        values, *states = operator(
            values, *before, own_hidden, own_weights, has_bias, 1, 0.0, True, is_bidirectional, *after
        )
        final_states.append(states)
    return values.transpose(0, 1) if is_batch_first else values, *map(torch.cat, zip(*final_states, strict=True))


def _part(index: int, count: int, state: Tensor) -> Tensor:
    return state.chunk(count)[index]


@functools.cache
def _allow_single_layers() -> None:
    """cuDNN copies one layer's weights out of the module's flat buffer, and would advise flattening them."""
    warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
