"""Keeping every trainable parameter equal across processes, whichever device it is on.

Torch's DistributedDataParallel sums the dense gradients on the main type of device, unless they are few. All others,
and any part of a gradient that comes after DDP has taken it, are summed after the backward pass, through the host.
"""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor, nn

from trainkit.base import mapped
from trainkit.base.world import World
from trainkit.internals import pytorch
from trainkit.parallel.buckets import Buckets
from trainkit.parallel.lockstep import backend_for
from trainkit.parallel.reducer import GradReducer
from trainkit.parallel.small import OneRound, are_small

_SMALL = 1 << 20  # bytes; smaller tensors travel together
_DIGITS = 6  # of five bits each, so that the sums of their squares are exact in float32


def overlappable(devices: Mapping[nn.Parameter, torch.device]) -> list[nn.Parameter]:
    """The parameters that torch's DDP can take: real ones, on the type of device that has the most."""
    real = {each: device for each, device in devices.items() if each.is_floating_point() and each.numel()}
    bytes_on: Counter[str] = Counter()
    for parameter, device in real.items():
        bytes_on[device.type] += parameter.nbytes
    main = max(bytes_on, key=bytes_on.__getitem__, default=None)
    return [parameter for parameter, device in real.items() if device.type == main]


class ReplicatedReducer(GradReducer):
    def __init__(self, model: nn.Module, world: World, overlaps: Callable[[nn.Parameter], bool]) -> None:
        """`overlaps` says whether a parameter's gradient may be summed during the backward pass."""
        self._model, self._world, self._overlaps = model, world, overlaps
        self._group_for = functools.cache(lambda backend: dist.new_group(backend=backend, timeout=world.timeout))
        self._buckets: Buckets | OneRound | None = None

    def set_parameters(self, parameters: Sequence[nn.Parameter]) -> None:
        if self._buckets and list(map(id, parameters)) == list(map(id, self.parameters)):
            return
        self.close()
        overlapped = [each for each in parameters if each.requires_grad and self._overlaps(each)]
        known, self.parameters = set(self.parameters), parameters
        self.make_equal([each for each in parameters if each not in known])
        self._send_buffers()
        numbers = 2 + _DIGITS + 3 * len(parameters)
        backend = backend_for(overlapped[0].device) if overlapped else "gloo"
        if are_small(overlapped, self._world):
            self._buckets = OneRound(overlapped, numbers, self._world)
        else:
            self._buckets = Buckets(overlapped, numbers, self._group_for(backend))

    def make_equal(self, parameters: Sequence[nn.Parameter]) -> None:
        broadcast(parameters)

    def before_backward(self, is_last: bool) -> None:
        assert self._buckets
        self._buckets.is_last_backward = is_last

    def reduce(self, loss: float) -> float:
        assert self._buckets
        in_buckets = self._buckets.take_rest()
        flags = [
            (each in in_buckets, each.grad is not None, each.grad is not None and each.grad.is_sparse)
            for each in self.parameters
        ]
        digits = self._digits()
        numbers = [loss, sum(each**2 for each in digits), *digits, *(flag for three in flags for flag in three)]
        (loss, squares, *counts), sums = self._buckets.finish(numbers)
        totals, counts = counts[:_DIGITS], counts[_DIGITS:]
        self.may_buffers_differ = squares * self._world.size != sum(each**2 for each in totals)  # they have a variance
        bucketed, left, sparse = (  # in any process
            [each for each, count in zip(self.parameters, counts[start::3], strict=True) if count] for start in range(3)
        )
        if left:
            self._sum_after_backward(left, set(sparse))
        for parameter in bucketed:
            parameter.grad = sums[parameter] if parameter.grad is None else sums[parameter].add_(parameter.grad)
        return loss

    def _sum_after_backward(self, parameters: Sequence[Tensor], sparse: set[Tensor]) -> None:
        dense = []
        for parameter in parameters:
            if parameter in sparse:
                own = None if parameter.grad is None else parameter.grad.cpu().to_sparse(1).coalesce()
                grads = [each for each in self._world.gather(own) if each is not None]
                parameter.grad = sum(grads[1:], grads[0]).coalesce().to(parameter.device)
            else:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                dense.append(parameter.grad)
        _through_host(dense, dist.all_reduce)

    def after_update(self) -> None:
        if self.may_buffers_differ:
            self._send_buffers()

    def _buffers(self) -> list[Tensor]:
        holders = filter(pytorch.buffer_slots, self._model.modules())
        return [buffer for module in holders for buffer in pytorch.persistent_buffers(module).values()]

    def _send_buffers(self) -> None:
        """As in torch's DDP, buffers are the first rank's."""
        broadcast(self._buffers())
        self.may_buffers_differ = False

    def _digits(self) -> list[int]:
        """Of a checksum of the buffers. Those on a card are taken to differ, since reading them costs as much."""
        checksum, own = xxhash.xxh3_64(), str(self._world.rank).encode()
        for each in self._buffers():
            is_readable = each.is_cpu and each.layout == torch.strided and each.is_contiguous() and each.numel()
            checksum.update(each.data.view(-1).view(torch.uint8).numpy().data if is_readable else own)
        return [byte % 32 for byte in checksum.digest()[:_DIGITS]]

    def close(self) -> None:
        if self._buckets:
            self._buckets.close()
            self._buckets = None


def broadcast(tensors: Sequence[Tensor]) -> None:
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
