"""Building a model whose tables may be too large to make twice, or to make at all."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.base import memory
from trainkit.base.nested import tensors
from trainkit.errors import TrainkitError, size
from trainkit.internals.pytorch import TorchDispatchMode, mutates, storage_key

_HUGE = 1 << 24  # elements


def require_room(needed: float, what: str, processes: int = 1) -> None:
    if needed * processes > memory.limit():
        each = f" in each of {processes} processes" if processes > 1 else ""
        raise TrainkitError(
            f"{what} needs {size(needed)}{each}, but this machine has {size(memory.limit())}. Use fewer or narrower "
            "rows, name it in tables.modules with tables.optimizer=rowwise_adagrad, or set tables.init_scale and "
            "shard it over more machines with parallel.mode=ddp."
        )


class Construction(TorchDispatchMode):
    """Puts large tensors on huge pages, and can hold back the initialisation of embeddings.

    A module's path is unknown until the model is whole, so every embedding waits. Those that turn out not to be
    tables are initialised in `finish`, or earlier if something reads them.
    """

    def __init__(self, defer: bool, processes: int) -> None:
        super().__init__()
        self.defer, self.processes = defer, processes
        self.waiting: dict[int, tuple[Tensor, list[Any]]] = {}

    @contextlib.contextmanager
    def watching(self, has_tables: bool) -> Iterator[None]:
        hook = nn.modules.module.register_module_parameter_registration_hook(self._registered)
        with hook, self if has_tables else contextlib.nullcontext():
            try:
                yield
            except RuntimeError as error:
                if asked := re.search(r"can't allocate memory: you tried to allocate (\d+)", str(error)):
                    require_room(int(asked[1]), "A tensor of the model")
                raise

    def _registered(self, module: nn.Module, name: str, weight: nn.Parameter | None) -> None:
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and weight is not None and name == "weight":
            if self.defer:
                self.waiting.setdefault(storage_key(weight), (weight, []))
            else:
                self._require_room(weight)

    def _require_room(self, weight: Tensor) -> None:
        require_room(weight.nbytes, f"A table of {weight.shape[0]:,} x {weight.shape[-1]}", self.processes)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.empty.memory_format and torch.Size(args[0]).numel() >= _HUGE:
            if str(kwargs.get("device") or "cpu") == "cpu":
                return memory.lazy_zeros(args[0], kwargs.get("dtype") or torch.get_default_dtype())
        elif not func.is_view:
            keys = [storage_key(each) for each in tensors((args, kwargs))]
            if len(keys) == 1 and keys[0] in self.waiting and mutates(func):
                self.waiting[keys[0]][1].append((func, args, kwargs))
                return args[0]
            for key in keys:
                self._initialise(key)
        return func(*args, **kwargs)

    def _initialise(self, key: int) -> None:
        if key in self.waiting:
            weight, calls = self.waiting.pop(key)
            self._require_room(weight)
            with torch.no_grad():
                for func, args, kwargs in calls:
                    func(args[0].data, *args[1:], **kwargs)

    def finish(self, tables: list[Tensor]) -> None:
        skipped = set(map(storage_key, tables))
        for key in [key for key in self.waiting if key not in skipped]:
            self._initialise(key)
        self.waiting = {}
