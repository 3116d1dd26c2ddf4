"""safetensors files, streamed. The library's own writer needs every tensor in host memory at once."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainkit.checkpoint import blocks
from trainkit.errors import TrainkitError

_CODES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8"},
    **{torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8", torch.bool: "BOOL"},
    **{torch.complex64: "C64", torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2"},
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


@dataclass(frozen=True)
class Stream:
    """A tensor that arrives a few rows at a time."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    slices: Iterable[Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> "Stream":
        rows = torch.atleast_1d(tensor.detach().to_dense())
        return cls(tensor.dtype, tuple(tensor.shape), rows.split(rows_at_once(rows.shape, rows.dtype)))

    def pieces(self) -> Iterator[np.ndarray]:
        return (_bytes(rows.cpu().resolve_conj().contiguous()) for rows in self.slices)


def rows_at_once(shape: Iterable[int], dtype: torch.dtype) -> int:
    return max(1, blocks.BLOCK // max(1, math.prod(list(shape)[1:]) * dtype.itemsize))


def _bytes(tensor: Tensor) -> np.ndarray:
    return tensor.reshape(-1).view(torch.uint8).numpy() if tensor.numel() else np.empty(0, np.uint8)


def check_storable(name: str, dtype: torch.dtype) -> None:
    if dtype not in _CODES:
        raise TrainkitError(f"{name} is {dtype}, which safetensors cannot store. Keep it in another type.")


class Buffers(NamedTuple):
    """The contents of a file."""

    length: int
    pieces: Iterable[Any]


def buffers(tensors: Mapping[str, Tensor | Stream]) -> Buffers:
    streams = {name: each if isinstance(each, Stream) else Stream.of(each) for name, each in tensors.items()}
    streams = dict(sorted(streams.items(), key=lambda item: -item[1].dtype.itemsize))  # keeps each one aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, stream in streams.items():
        check_storable(name, stream.dtype)
        end = offset + math.prod(stream.shape) * stream.dtype.itemsize
        header[name] = {"dtype": _CODES[stream.dtype], "shape": stream.shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    text += b" " * (-(len(text) + 8) % blocks.PAGE)
    values = (piece for stream in streams.values() for piece in stream.pieces())
    return Buffers(8 + len(text) + offset, itertools.chain([len(text).to_bytes(8, "little") + text], values))


class TensorFile:
    def __init__(self, reader: blocks.Reader) -> None:
        self.reader = reader
        length = int.from_bytes(reader.read(0, 8), "little")
        self.header, self.start = json.loads(reader.read(8, length)), 8 + length
        self.header.pop("__metadata__", None)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.header[name]["shape"])

    def dtype(self, name: str) -> torch.dtype:
        return _DTYPES[self.header[name]["dtype"]]

    def read(self, name: str) -> Tensor:
        return self.read_into(name, torch.empty(self.shape(name), dtype=self.dtype(name)))

    def rows(self, name: str, start: int, stop: int) -> Tensor:
        return self.read_into(name, torch.empty((stop - start, *self.shape(name)[1:]), dtype=self.dtype(name)), start)

    def read_into(self, name: str, out: Tensor, first_row: int = 0) -> Tensor:
        """Fill a tensor on any device, of any type, from the stored rows that start at `first_row`."""
        shape, dtype, rows = self.shape(name), self.dtype(name), torch.atleast_1d(out.detach())
        if rows.is_cpu and rows.dtype == dtype and rows.is_contiguous():
            offset = self.header[name]["data_offsets"][0] + first_row * math.prod(shape[1:]) * dtype.itemsize
            self.reader.read_into(_bytes(rows), self.start + offset)
        else:
            for piece in rows.split(rows_at_once(shape, dtype)):
                piece.copy_(self.rows(name, first_row, first_row + len(piece)))
                first_row += len(piece)
        return out
