"""What cuDNN does to RNNs, for strict simulation: a dropout state of its own, and no backward pass in eval mode."""

import functools
from typing import Any

import torch
from torch import Tensor

from trainkit.sim import generators
from trainkit.sim.counters import counters
from trainkit.sim.storage import aten


def _like_cudnn(operator: Any, dropout_slot: int, *args: Any) -> tuple[Tensor, ...]:
    dropout, is_training = args[dropout_slot : dropout_slot + 2]
    compute = functools.partial(operator._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)
    if not (counters.strict and torch.backends.cudnn.enabled):
        return compute(*args)
    if is_training and dropout:
        with generators.rnn_state_of(args[0].device.index):
            return compute(*args)
    outputs = compute(*args)
    if not is_training:
        for output in outputs:
            if output.requires_grad:
                output.register_hook(_refuse_backward)
    return outputs


def _refuse_backward(_: Tensor) -> None:
    raise RuntimeError("cudnn RNN backward can only be called in training mode")


BY_NAME = {
    f"{name}.{overload}": functools.partial(_like_cudnn, getattr(getattr(aten, name), overload), dropout_slot)
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    for overload, dropout_slot in (("input", 5), ("data", 6))
}
