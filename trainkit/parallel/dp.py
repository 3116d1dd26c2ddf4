"""DataParallel around single modules, which keep their place in the model."""

import contextlib
import copy
import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from trainkit.base.intercept import intercept
from trainkit.errors import TrainkitError
from trainkit.parallel.eligible import rows_of
from trainkit.placement.router import Frame, router


class _DataParallel(nn.DataParallel):  # type: ignore[type-arg]
    def replicate(self, module: nn.Module, device_ids: Any) -> list[nn.Module]:
        replicas = super().replicate(module, device_ids)
        for each in (each for replica in replicas for each in replica.modules()):
            each._parameters = {**each._parameters, **each._former_parameters}  # torch's replicas list none
        return replicas

    def parallel_apply(self, replicas: Sequence[nn.Module], inputs: Sequence[Any], kwargs: Any) -> list[Any]:
        kind = self.src_device_obj.type
        precision = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None

        def run(replica: nn.Module, device: torch.device, /, *args: Any, **keywords: Any) -> Any:
            # The router brings over what replication leaves behind: plain attributes and closures.
            autocast = torch.autocast(kind, precision) if precision else contextlib.nullcontext()
            with autocast, router().running(Frame(device, sealed=True)):
                return replica(*args, **keywords)

        calls: Any = [
            functools.partial(run, each, torch.device(kind, i))
            for each, i in zip(replicas, self.device_ids, strict=False)
        ]
        return super().parallel_apply(calls, inputs, kwargs)


def wrap(path: str, module: nn.Module, devices: Sequence[torch.device]) -> Callable[[], None]:
    parallel, bare_class = _DataParallel(module, list(devices)), type(module)

    def around(forward: Any, self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        rows = rows_of((args, kwargs))
        if isinstance(rows, str):
            raise TrainkitError(
                f"DataParallel cannot split this call of {path}: {rows}. Leave it out of parallel.modules."
            )
        if self is not module or rows < 2:
            return forward(self, *args, **kwargs)
        # The same children and tensors, without this wrapper and the hooks that have run already.
        bare = copy.copy(module)
        bare.__class__, bare._forward_pre_hooks, bare._forward_hooks = (bare_class, OrderedDict(), OrderedDict())
        vars(bare).pop("forward", None)
        parallel.module = bare
        parallel.device_ids = [device.index for device in devices][: len(range(0, rows, -(-rows // len(devices))))]
        with router().paused():
            return parallel(*args, **kwargs)

    return intercept(module, around)
