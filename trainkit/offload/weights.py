"""`offload.<module>=weights`: each weight is copied to the card for one operator, and its gradient to the host.

The weights are mapped tensors, so code that never passes through here reads them in place, slowly and correctly.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.base.nested import map_tensors, tensors
from trainkit.base.wrappers import Call, Level, Wrapper, has_forward, wrap
from trainkit.internals import pytorch
from trainkit.offload import saved
from trainkit.offload.fetching import Fetcher
from trainkit.offload.gradients import GradientSender
from trainkit.plan.inventory import Inventory
from trainkit.plan.offload import early_bytes

# These read a weight once or in part, so a copy would gain nothing.
_IN_PLACE = {"clone", "embedding", "_embedding_bag", "_embedding_bag_forward_only", "index", "index_select", "gather"}


@contextlib.contextmanager
def streaming_weights(
    inventory: Inventory,
    paths: Iterable[str],
    recomputed: Iterable[str],
    in_transit: Mapping[torch.device, int] | None = None,
) -> Iterator[None]:
    """Inside, the modules at `paths` compute with temporary copies of their weights on the card.

    Their gradients go to host memory, in the background as far as `in_transit` gives a card room for them.
    """
    modules = dict.fromkeys(inventory.modules[path] for path in paths)
    weights = {weight for module in modules for weight in module.parameters(recurse=False)}
    copier, run_twice = _WeightCopier(weights), {inventory.modules[path] for path in recomputed}
    sender = GradientSender(in_transit or {})
    with contextlib.ExitStack() as stack:
        for module in (
            module for module in modules if has_forward(module) and weights.intersection(module.parameters())
        ):
            stack.callback(wrap(module, _StreamWeights(copier)))
            if module in run_twice:
                stack.callback(wrap(module, _StreamInRecomputation(copier)))
        for weight in (weight for weight in weights if weight.requires_grad):
            stack.enter_context(sender.serving(weight))
        yield


class _StreamWeights(Wrapper):
    level = Level.OFFLOAD

    def __init__(self, copier: "_WeightCopier") -> None:
        self._copier = copier

    def __call__(self, call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with self._copier.copying(), saved.by_reference(self._copier.casts, self._copier.for_backward):
            return call(*args, **kwargs)


class _StreamInRecomputation(_StreamWeights):
    level = Level.OFFLOAD_RECOMPUTED


class _ThreadState(threading.local):
    def __init__(self, limit: int) -> None:
        self.fetcher, self.is_copying = Fetcher(limit), False
        self.backward: int | None = None  # the pass that the fetcher last worked for


class _WeightCopier(pytorch.TorchDispatchMode):
    """Swaps an operator's offloaded weights for copies. It runs below autograd, which never saves the copies."""

    def __init__(self, weights: Collection[Tensor]) -> None:
        super().__init__()
        self._storages = weakref.WeakSet(weight.untyped_storage() for weight in weights)
        self._thread = _ThreadState(early_bytes(sum(weight.nbytes for weight in weights)))
        self.casts: weakref.WeakKeyDictionary[Any, saved.Cast] = weakref.WeakKeyDictionary()
        self._live_casts: weakref.WeakSet[saved.Cast] = weakref.WeakSet()

    def is_weight(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.untyped_storage() in self._storages

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        """Weights are fetched early only within the outermost call, where every change to them is seen."""
        thread = self._thread
        if thread.is_copying:
            yield
            return
        thread.fetcher.restart()
        thread.is_copying, caches_casts = True, torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # or all would stay on the card until the forward pass ends
        try:
            with self:
                yield
        finally:
            torch.set_autocast_cache_enabled(caches_casts)
            thread.is_copying = False
            thread.fetcher.restart()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if pytorch.mutates(func):
            for tensor in tensors(pytorch.written(func, args, kwargs)):
                self._before_change(tensor)
            return func(*args, **kwargs)
        if func.is_view or name in _IN_PLACE or name.endswith("_like") or name.startswith("new_"):
            return func(*args, **kwargs)
        fetch = self._thread.fetcher.fetch
        on_card, named = map_tensors(lambda tensor: fetch(tensor) if self.is_weight(tensor) else tensor, (args, kwargs))
        result = func(*on_card, **named)
        if name == "_to_copy" and self.is_weight(args[0]) and result.device == args[0].device:
            self.casts[result.untyped_storage()] = cast = saved.Cast(args[0], functools.partial(func, **kwargs))
            self._live_casts.add(cast)
        return result

    def _before_change(self, tensor: Tensor) -> None:
        if self.is_weight(tensor):
            self._thread.fetcher.restart()
            for cast in list(self._live_casts):
                cast.keep_if_from(tensor)
        elif tensor.layout == torch.strided:
            self.casts.pop(tensor.untyped_storage(), None)

    def for_backward(self, tensor: Tensor) -> Tensor:
        if not self.is_weight(tensor):
            return tensor
        thread, backward = self._thread, pytorch.running_backward()
        if backward is not None and backward != thread.backward:
            thread.backward = backward
            thread.fetcher.restart()
            pytorch.after_backward(thread.fetcher.restart)
        return thread.fetcher.fetch(tensor, look_ahead=backward is not None and not thread.is_copying)
