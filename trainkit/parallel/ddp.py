"""Keeping every trainable parameter in step across processes, whichever device it is on.

Gradients of the overlapped parameters are summed in buckets while the backward pass runs. Unlike torch's
DistributedDataParallel, this accepts a gradient that never comes, or that comes in several parts, as under reentrant
checkpointing. All others are summed after the backward pass, through the host.
"""

import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainkit.base import mapped
from trainkit.base.world import World
from trainkit.internals import pytorch

_BUCKET = 25 << 20  # bytes
_SMALL = 1 << 20  # bytes; smaller tensors travel together


def overlappable(devices: Mapping[nn.Parameter, torch.device]) -> list[nn.Parameter]:
    """The parameters to reduce during the backward pass: those on the type of device that has the most."""
    bytes_on: Counter[str] = Counter()
    for parameter, device in devices.items():
        bytes_on[device.type] += parameter.nbytes
    main = max(bytes_on, key=bytes_on.__getitem__, default=None)
    return [parameter for parameter, device in devices.items() if device.type == main]


class _Bucket:
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.flat = parameters[0].new_zeros(sum(each.numel() for each in parameters))
        runs = self.flat.split([each.numel() for each in parameters])
        self.views = {
            each: run.as_strided(each.shape, torch.empty_like(each, device="meta").stride())
            for each, run in zip(parameters, runs, strict=True)
        }
        self.filled: set[Tensor] = set()
        self.sending: Any = None

    def take(self, parameter: Tensor) -> None:
        """Move the parameter's gradient in. One that it lacks counts as zeros."""
        view, grad = self.views[parameter], parameter.grad
        if grad is None or grad.is_sparse:
            if parameter not in self.filled:
                view.zero_()
        else:
            (view.add_ if parameter in self.filled else view.copy_)(grad.detach())
            parameter.grad = None
        self.filled.add(parameter)


def _into_buckets(parameters: Sequence[Tensor]) -> list[_Bucket]:
    """Fill buckets from the last parameter to the first, which is about the order in which gradients come."""
    full: list[list[Tensor]] = []
    filling: dict[object, list[Tensor]] = {}
    sizes: Counter[object] = Counter()
    for parameter in reversed(parameters):
        kind = parameter.device, parameter.dtype
        if kind not in filling or sizes[kind] >= _BUCKET:
            filling[kind], sizes[kind] = [], 0
            full.append(filling[kind])
        filling[kind].append(parameter)
        sizes[kind] += parameter.nbytes
    return [_Bucket(each) for each in full]


class GradReducer:
    def __init__(
        self, parameters: Sequence[nn.Parameter], overlapped: Sequence[nn.Parameter], model: nn.Module, world: World
    ) -> None:
        self.parameters, self.model, self.world = parameters, model, world
        _broadcast(parameters)
        self.share_buffers()
        self._buckets = _into_buckets(overlapped)
        self._bucket_of = {parameter: bucket for bucket in self._buckets for parameter in bucket.views}
        backend = "nccl" if overlapped and overlapped[0].is_cuda else "gloo"
        self._group = dist.new_group(backend=backend, timeout=world.timeout)
        self._hooks = [each.register_post_accumulate_grad_hook(self._arrived) for each in overlapped]
        self._lock = threading.Lock()  # the backward pass has a thread for each card
        self._is_last, self._sent = False, 0
        self._used: set[Tensor] = set()

    def expect_last_backward(self) -> None:
        """The next backward pass completes the batch's gradients, so they may leave as they come."""
        self._is_last = True

    def _arrived(self, parameter: Tensor) -> None:
        with self._lock:
            if self._is_last and not self._bucket_of[parameter].sending:
                self._take(parameter)
                self._send_full_buckets()

    def _take(self, parameter: Tensor) -> None:
        if parameter.grad is not None:
            self._used.add(parameter)
        self._bucket_of[parameter].take(parameter)

    def _send_full_buckets(self) -> None:
        """Start reducing the full buckets. Their order is fixed, so that every process makes the same calls."""
        for bucket in self._buckets[self._sent :]:
            if len(bucket.filled) < len(bucket.views):
                return
            bucket.sending = dist.all_reduce(bucket.flat, group=self._group, async_op=True)
            self._sent += 1

    def reduce(self, loss: float) -> float:
        """Leave the sums over all processes. A parameter that none used has no gradient, as in one process."""
        for bucket in self._buckets[self._sent :]:
            for parameter in bucket.views:
                self._take(parameter)
        self._send_full_buckets()
        flags = [
            (each in self._used, each.grad is not None, each.grad is not None and each.grad.is_sparse)
            for each in self.parameters
        ]
        loss, *counts = self.world.sum(loss, *(flag for three in flags for flag in three))
        bucketed, left, sparse = (
            [each for each, count in zip(self.parameters, counts[start::3], strict=True) if count] for start in range(3)
        )
        self._sum_left(left, set(sparse))
        for bucket in self._buckets:
            bucket.sending.wait()
            bucket.sending, bucket.filled = None, set()
        for parameter in bucketed:
            view = self._bucket_of[parameter].views[parameter]
            parameter.grad = view if parameter.grad is None else view.add_(parameter.grad)
        self._is_last, self._sent, self._used = False, 0, set()
        return loss

    def _sum_left(self, parameters: Sequence[Tensor], sparse: set[Tensor]) -> None:
        """Reduce the gradients that are in no bucket, or that came after theirs had been sent."""
        dense = []
        for parameter in parameters:
            if parameter in sparse:
                own = None if parameter.grad is None else parameter.grad.cpu().to_sparse(1).coalesce()
                grads = [each for each in self.world.gather(own) if each is not None]
                parameter.grad = sum(grads[1:], grads[0]).coalesce().to(parameter.device)
            else:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                dense.append(parameter.grad)
        _through_host(dense, dist.all_reduce)

    def share_buffers(self) -> None:
        """As in torch's DDP, running statistics are the first rank's."""
        _broadcast([buffer for module in self.model.modules() for buffer in pytorch.persistent_buffers(module)])

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


def _broadcast(tensors: Sequence[Tensor]) -> None:
    """Copy the first rank's tensors to all. They travel as bytes, since gloo lacks some types."""
    dense = [each for each in tensors if each.layout == torch.strided and each.numel()]
    _through_host(dense, lambda flat: dist.broadcast(flat.view(torch.uint8), 0))


def _through_host(tensors: list[Tensor], collective: Callable[[Tensor], object]) -> None:
    """Run a collective in place, on flat host tensors."""
    groups: dict[object, list[Tensor]] = {}
    for tensor in (mapped.on_host(each.data) for each in tensors):
        if tensor.is_cpu and tensor.is_contiguous() and tensor.nbytes > _SMALL:
            collective(tensor.view(-1))
        else:
            groups.setdefault(id(tensor) if tensor.nbytes > _SMALL else tensor.dtype, []).append(tensor)
    for group in groups.values():
        flat = torch.cat([each.reshape(-1).cpu() for each in group])
        collective(flat)
        for tensor, values in zip(group, flat.split([each.numel() for each in group]), strict=True):
            if 0 not in tensor.stride() or tensor.numel() == 1:  # an expanded one is a constant, and cannot be written
                tensor.copy_(values.view(tensor.shape))
