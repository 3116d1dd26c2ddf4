"""The four update rules, in torch operators. kernels.py holds their fused twins."""

import math

import torch
from torch import Tensor

FUSED_DTYPES = torch.float32, torch.bfloat16, torch.float16  # of the tables that have kernels
BETAS = 0.9, 0.999
EPS = {"sgd": 0.0, "adagrad": 1e-10, "rowwise_adagrad": 1e-8, "adam": 1e-8}


def state_shapes(rule: str, rows: int, width: int) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, dict[str, tuple[int, ...]]] = {
        "sgd": {},
        "adagrad": {"sum": (rows, width)},
        "rowwise_adagrad": {"sum": (rows,)},
        "adam": {"exp_avg": (rows, width), "exp_avg_sq": (rows, width)},
    }
    return shapes[rule]


def state_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of the optimizer state, gradients and arithmetic of a table that is stored in `dtype`."""
    return torch.promote_types(dtype, torch.float32)


def state_ratio(rule: str, width: int, dtype: torch.dtype = torch.float32) -> float:
    """Bytes of state for each byte of a table."""
    numbers = sum(math.prod(shape) for shape in state_shapes(rule, 1, width).values())
    return numbers * state_dtype(dtype).itemsize / (width * dtype.itemsize)


def step_size(rule: str, lr: float, step: int) -> float:
    return lr * math.sqrt(1 - BETAS[1] ** step) / (1 - BETAS[0] ** step) if rule == "adam" else lr


def direction(rule: str, state: dict[str, Tensor], ids: Tensor, grads: Tensor) -> Tensor:
    """Advance the state of these distinct rows, and return what to subtract from them per unit of step size."""
    if rule == "sgd":
        return grads
    if rule == "adam":
        mean = state["exp_avg"][ids] = torch.lerp(state["exp_avg"][ids], grads, 1 - BETAS[0])
        squares = state["exp_avg_sq"][ids] = torch.lerp(state["exp_avg_sq"][ids], grads.square(), 1 - BETAS[1])
        return mean / (squares.sqrt() + EPS[rule])
    squares = grads.square() if rule == "adagrad" else grads.square().mean(1)
    squares = state["sum"][ids] = state["sum"][ids] + squares
    return grads / (squares.sqrt().view(len(ids), -1) + EPS[rule])
