"""Stochastic rounding from float32 to a 16-bit table, in torch operators. The kernels do the same, bit for bit.

Random bits are added below the last bit that is kept, and cut off. So a value goes to one of its two neighbours, and
is right on average however small an update is. The bits come from two words, which are SplitMix64 of the step's key
and the row: for column `c` they are the top of `low + c * high`, which makes any two columns independent.
"""

import torch
import xxhash
from torch import Tensor

DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of a float32
FP16_NORMAL = 2.0**-14  # below this, fp16's numbers are as far apart as between it and its double
ROW_STRIDE, FIRST_MIX, SECOND_MIX = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_WORD = 0xFFFFFFFF


def step_key(seed: int, name: str, step: int, first_row: int) -> int:
    """The key of one step of a table, for rows that are counted from `first_row`."""
    return _signed(xxhash.xxh3_64_intdigest(f"{seed} {name} {step}".encode()) + first_row * ROW_STRIDE)


def rounded(values: Tensor, dtype: torch.dtype, key: int | Tensor, rows: Tensor) -> Tensor:
    """The new values of some rows, in the table's type."""
    if dtype not in DROPPED_BITS:
        return values
    dropped, sizes = DROPPED_BITS[dtype], values.abs()
    lift = (sizes < FP16_NORMAL) * FP16_NORMAL if dtype == torch.float16 else 0.0
    noise = (_random_words(key, rows, values.shape[1]) >> (32 - dropped)).int()
    bits = ((sizes + lift).view(torch.int32) + noise) >> dropped << dropped
    return (bits.view(torch.float32) - lift).copysign(values).where(values.isfinite(), values).to(dtype)


def _random_words(key: int | Tensor, rows: Tensor, width: int) -> Tensor:
    bits = rows * _signed(ROW_STRIDE) + key
    bits = _folded(bits, 30) * _signed(FIRST_MIX)
    bits = _folded(bits, 27) * _signed(SECOND_MIX)
    bits = _folded(bits, 31)[:, None]
    return (bits + torch.arange(width, device=rows.device) * (bits >> 32)) & _WORD


def _folded(bits: Tensor, shift: int) -> Tensor:
    """`bits ^ (bits >> shift)` for unsigned numbers, which torch cannot shift."""
    return bits ^ ((bits >> shift) & ((1 << (64 - shift)) - 1))


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63
