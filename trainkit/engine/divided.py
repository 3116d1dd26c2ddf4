"""Optimizers on parameters of which each process holds only some rows."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.base import randomness
from trainkit.base.nested import tensors
from trainkit.base.shards import division_of
from trainkit.errors import TrainkitError
from trainkit.internals import pytorch
from trainkit.offload.slices import ELEMENTWISE
from trainkit.sharding.guard import guarded

TAKE_WHOLE_MATRICES = torch.optim.Adafactor, torch.optim.Muon
REPLICATED_STATE = "row_var", "col_var"  # Adafactor's, which is small


def is_divided(parameter: Tensor, key: str, state: Any) -> bool:
    """Whether this entry of a sharded parameter's optimizer state has a number for each of its numbers."""
    return isinstance(state, Tensor) and state.shape == parameter.shape and key not in REPLICATED_STATE


def whole_size(parameter: Tensor) -> int:
    return math.prod(division.shape) if (division := division_of(parameter)) else parameter.numel()


def check_optimizer(optimizer: Any, make: Callable[..., Any], key: str) -> None:
    """Refuse one whose step on some rows is not its step on all."""
    groups = [each for each in optimizer.param_groups if any(map(division_of, each["params"]))]
    if type(optimizer) not in (*ELEMENTWISE, *TAKE_WHOLE_MATRICES) and not all(
        _is_elementwise(make, each) for each in groups
    ):
        raise TrainkitError(
            f"{key}: {type(optimizer).__name__} needs more than each number's own gradient and state, and under "
            "parallel.shard a process has only some rows. Choose another optimizer for the sharded modules (all of "
            "torch's but L-BFGS work), or leave its modules out of parallel.shard."
        )


def _is_elementwise(make: Callable[..., Any], group: dict[str, Any]) -> bool:
    options = {name: each for name, each in group.items() if name not in ("params", "param_names")} | {"lr": 0.01}
    weight, *gradients = (
        torch.randn(9, 96, 64, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 97)[:, None]
    )

    def update(rows: slice) -> Tensor:
        parameter = nn.Parameter(weight[rows].clone())
        optimizer = make([{**options, "params": [parameter]}])
        for gradient in gradients:
            parameter.grad = gradient[rows].clone()
            optimizer.step()
        own, state = pytorch.own_attributes(optimizer), optimizer.state[parameter]
        others = [each for name, each in state.items() if not is_divided(parameter, name, each)]
        if any(each.dim() for each in tensors((own, others))) or any(
            hasattr(each, "param_groups") for each in own.values()
        ):
            raise ValueError("It has state that a checkpoint cannot divide by rows.")
        return parameter.detach() - weight[rows]

    with contextlib.suppress(Exception), randomness.preserved():
        whole, parts = update(slice(None)), torch.cat([update(slice(7)), update(slice(7, None))])
        return bool(whole.any()) and torch.allclose(whole, parts, rtol=1e-4, atol=1e-4 * float(whole.abs().max()))
    return False


def step(optimizer: Any, parameters: Sequence[nn.Parameter], plain_step: Callable[[], None]) -> None:
    is_watched, takes_whole = pytorch.is_step_watched(optimizer), type(optimizer) in TAKE_WHOLE_MATRICES
    if is_watched and takes_whole:
        raise TrainkitError(
            f"parallel.shard steps {type(optimizer).__name__} once for each matrix, so a hook on its step would see "
            "one gradient at a time. Remove the hook; to clip, set trainer.clip_norm."
        )
    with contextlib.nullcontext() if is_watched else pytorch.without_subclasses():  # the guard is for the hooks
        if takes_whole:
            _step_on_whole_matrices(optimizer, parameters, plain_step)
        else:
            plain_step()
    guard_state(optimizer)


def guard_state(optimizer: Any) -> None:
    with pytorch.without_subclasses():
        for parameter, state in (getattr(optimizer, "state", None) or {}).items():
            if division := division_of(parameter):
                for key, each in state.items():
                    if type(each) is Tensor and is_divided(parameter, key, each):
                        guarded(each, division)


def _step_on_whole_matrices(optimizer: Any, parameters: Sequence[nn.Parameter], step: Callable[[], None]) -> None:
    """Every process steps each divided matrix whole, one at a time, and keeps its own rows of the result."""
    gradients = {each: each.grad for each in parameters if each.grad is not None}
    divided = [each for each in gradients if division_of(each)]
    for parameter in divided:
        parameter.grad = None
    step()
    for parameter in gradients:
        parameter.grad = None
    for parameter in divided:
        _step_whole(optimizer, parameter, gradients[parameter])
    for parameter, gradient in gradients.items():
        parameter.grad = gradient


def _step_whole(optimizer: Any, parameter: nn.Parameter, gradient: Tensor) -> None:
    division, own, state = division_of(parameter), parameter.data, optimizer.state[parameter]
    assert division
    state.update({key: division.whole(each) for key, each in state.items() if is_divided(parameter, key, each)})
    parameter.data = division.whole(own)
    parameter.grad = division.whole(gradient)
    optimizer.step()
    state.update({key: division.own(each).clone() for key, each in state.items() if is_divided(parameter, key, each)})
    parameter.grad, parameter.data = None, own.copy_(division.own(parameter.data))
