"""The exchanges of `fully_shard`, each after a check that all processes are about to make the same one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainkit.internals import fsdp


class _Checked:
    def __init__(self, check: Callable[[], object]) -> None:
        self._check = check

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class AllGather(_Checked):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> Any:
        self._check()
        if dist.get_backend(group) != "gloo":
            return fsdp.all_gather(output_tensor, input_tensor, group=group, async_op=async_op)
        # gloo's own all-gather works in a second buffer. Each process's part is in the output already.
        parts = output_tensor.view(torch.uint8).chunk(group.size())
        for work in [dist.broadcast(part, group=group, async_op=True, group_src=at) for at, part in enumerate(parts)]:
            work.wait()
        return None


class ReduceScatter(_Checked):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False) -> Any:
        self._check()
        if dist.get_backend(group) != "gloo" or not input_tensor.is_cpu:
            return fsdp.reduce_scatter(output_tensor, input_tensor, op=op, group=group, async_op=async_op)
        # gloo's own reduces all rows in every process, which is twice the traffic.
        dist.all_to_all_single(received := torch.empty_like(input_tensor), input_tensor, group=group)
        torch.sum(received.view(group.size(), -1), 0, out=output_tensor)
        return None
