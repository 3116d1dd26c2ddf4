"""How the CPU kernels read and write a row, for each type that it may be stored in. rounding.py has the method.

`kind` is a constant in each kernel, so its branches are compiled away. fp16 is converted by its bits, since not every
processor has an instruction for it.
"""

from typing import Any

import numba
import numpy as np
import torch

from trainkit.tables import rounding
from trainkit.tables.intrinsics import as_bits, as_float, floats, shorts

FLOAT32, BF16, FP16 = range(3)
KINDS = {torch.float32: FLOAT32, torch.bfloat16: BF16, torch.float16: FP16}
OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
inline = numba.njit(forceinline=True, **OPTIONS)

_U32, _U64 = np.uint32, np.uint64  # Numba widens every integer result to 64 bits, which would halve the vectors
_ROW_STRIDE, _FIRST_MIX, _SECOND_MIX = map(_U64, (rounding.ROW_STRIDE, rounding.FIRST_MIX, rounding.SECOND_MIX))
_FP16_NORMAL, _FP16_STEP = np.float32(rounding.FP16_NORMAL), np.float32(2.0**-24)
_REBIAS = (127 - 15) << 23  # between the exponents of float32 and fp16


@inline
def row_key(key: int, row: int) -> np.uint64:
    """SplitMix64."""
    bits = _U64(key) + _U64(row) * _ROW_STRIDE
    bits = (bits ^ (bits >> _U64(30))) * _FIRST_MIX
    bits = (bits ^ (bits >> _U64(27))) * _SECOND_MIX
    return bits ^ (bits >> _U64(31))


@inline
def read(kind: int, row: int, column: int) -> np.float32:
    """One number of the row at an address."""
    if kind == FLOAT32:
        return floats(row)[column]
    bits = _U32(shorts(row)[column])
    return as_float(_U32(bits << 16)) if kind == BF16 else _from_fp16(bits)


@inline
def subtract(kind: int, row: int, width: int, rate: float, change: Any, key: np.uint64) -> None:
    """Take `rate * change` from the row at an address. `key` is the row's, for rounding."""
    word, stride = _U32(key), _U32(key >> _U64(32))
    for column in range(width):
        value = read(kind, row, column) - rate * change[column]
        if kind == FLOAT32:
            floats(row)[column] = value
        else:
            shorts(row)[column] = _to_bf16(value, word) if kind == BF16 else _to_fp16(value, word)
            word = _U32(word + stride)


@inline
def _to_bf16(value: np.float32, word: np.uint32) -> np.uint16:
    noise = _U32(word >> 16) if value == value else _U32(0)  # a NaN could carry over into zero
    return np.uint16(_U32(as_bits(value) + noise) >> 16)


@inline
def _from_fp16(bits: np.uint32) -> np.float32:
    size = _U32(bits & 0x7FFF)
    wide = _U32(_U32(size << 13) + _U32(2 * _REBIAS if size >= 0x7C00 else _REBIAS))
    if size < 0x400:
        wide = as_bits(np.float32(np.int32(size)) * _FP16_STEP)
    return as_float(_U32(wide | _U32(_U32(bits & 0x8000) << 16)))


@inline
def _to_fp16(value: np.float32, word: np.uint32) -> np.uint16:
    size, bias = abs(value), _U32(_REBIAS)
    if size < _FP16_NORMAL:
        size, bias = size + _FP16_NORMAL, _U32(_REBIAS + (1 << 23))
    bits = min(_U32(_U32(as_bits(size) + _U32(word >> 19) - bias) >> 13), _U32(0x7C00))
    return np.uint16(_U32(bits | _U32(_U32(as_bits(value) >> 16) & 0x8000)) if value == value else _U32(0x7E00))
