"""Keeping every trainable parameter in step across processes, whichever device it is on.

One DistributedDataParallel takes the dense parameters on the main type of device, and overlaps their reduction
with the backward pass. The others are reduced after it, through the host.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainkit.base.world import World


def eligible(devices: Mapping[nn.Parameter, torch.device]) -> list[nn.Parameter]:
    """DDP takes one type of device: give it the one with the most to reduce."""
    bytes_on: Counter[str] = Counter()
    for parameter, device in devices.items():
        bytes_on[device.type] += parameter.nbytes
    main = max(bytes_on, key=bytes_on.__getitem__, default=None)
    return [parameter for parameter, device in devices.items() if device.type == main]


class _Reach(torch.autograd.Function):
    """Links a loss to parameters without giving them a gradient, so that DDP hears of each on every rank."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, *[None] * ctx.count


class _Reduced(nn.Module):
    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.reduced = nn.ParameterList(parameters)
        self.listed = tuple(parameters)

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        return _Reach.apply(compute(), *self.listed)


class Replication:
    def __init__(
        self, parameters: Sequence[nn.Parameter], wrapped: Sequence[nn.Parameter], model: nn.Module, world: World
    ) -> None:
        self.parameters, self.model, self.world = parameters, model, world
        self.wrapped = set(wrapped)
        self.used: set[Tensor] = set()
        self._hooks = [each.register_post_accumulate_grad_hook(self._mark) for each in parameters]
        _broadcast([each.data for each in parameters])
        self.share_buffers()
        self.ddp = self._wrap(wrapped) if wrapped else None

    def _mark(self, parameter: Tensor) -> None:
        if parameter.grad is not None:  # torch also calls this for `_Reach`, which brings none
            self.used.add(parameter)

    def _wrap(self, parameters: Sequence[nn.Parameter]) -> DistributedDataParallel:
        group = dist.new_group(backend="nccl", timeout=self.world.timeout) if parameters[0].is_cuda else None
        ddp = DistributedDataParallel(
            _Reduced(parameters), process_group=group, init_sync=False, gradient_as_bucket_view=True
        )
        # DDP lays its buckets out anew after its first pass. Settle that now, so that a resumed run adds up alike.
        for _ in range(2):
            ddp(lambda: sum((each.flatten()[:0].sum().cpu() for each in parameters), torch.zeros(()))).backward()
        for each in parameters:
            each.grad = None
        self.used.clear()
        return ddp

    @contextlib.contextmanager
    def accumulating(self, last: bool) -> Iterator[Callable[[Callable[[], Tensor]], Tensor]]:
        """Yields the function through which to compute a loss. Gradients are reduced with the last one's."""
        with self.ddp.no_sync() if self.ddp and not last else contextlib.nullcontext():
            yield self.ddp or (lambda compute: compute())

    def reduce(self, loss: float) -> float:
        """Finish the means over ranks. A parameter that no rank used has no gradient, as in one process."""
        used = [each in self.used and each.grad is not None for each in self.parameters]
        sparse = [each.grad is not None and each.grad.is_sparse for each in self.parameters]
        loss, *counts = self.world.sum(loss, *used, *sparse)
        self.used.clear()
        dense = []
        for parameter, users, is_sparse in zip(self.parameters, counts, counts[len(used) :], strict=False):
            if not users:
                parameter.grad = None
            elif is_sparse:
                self._sum_sparse(parameter)
            elif parameter not in self.wrapped:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                dense.append(parameter.grad)
        _through_host(dense, lambda flat: dist.all_reduce(flat.div_(self.world.size)))
        return loss / self.world.size

    def _sum_sparse(self, parameter: nn.Parameter) -> None:
        own = None if parameter.grad is None else parameter.grad.cpu().to_sparse(1).coalesce()
        grads = [each for each in self.world.gather(own) if each is not None]
        parameter.grad = (sum(grads[1:], grads[0]) / self.world.size).coalesce().to(parameter.device)

    def share_buffers(self) -> None:
        """As in DDP, running statistics are the first rank's."""
        modules = self.model.modules()
        _broadcast(
            [
                b
                for m in modules
                for name, b in m.named_buffers(recurse=False)
                if name not in m._non_persistent_buffers_set
            ]
        )

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        if self.ddp:
            self.ddp._remove_autograd_hooks()


def _broadcast(tensors: list[Tensor]) -> None:
    _through_host([each for each in tensors if not each.is_sparse], lambda flat: dist.broadcast(flat, 0))


def _through_host(tensors: list[Tensor], collective: Callable[[Tensor], object]) -> None:
    """Run a collective in place. Small tensors of one type travel together."""
    groups: dict[object, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.is_cpu and tensor.is_contiguous() and tensor.nbytes > 1 << 20:
            collective(tensor)
        else:
            groups.setdefault(id(tensor) if tensor.nbytes > 1 << 20 else tensor.dtype, []).append(tensor)
    for group in groups.values():
        flat = torch.cat([each.detach().reshape(-1).cpu() for each in group])
        collective(flat)
        for tensor, values in zip(group, flat.split([each.numel() for each in group]), strict=True):
            tensor.data.copy_(values.view(tensor.shape))
