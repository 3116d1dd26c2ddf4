"""Noticing when code other than the row store uses the values of a table's `weight`, some of which are in a cache."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from trainkit.base.nested import tensors
from trainkit.internals import pytorch
from trainkit.tables.whole import SAME_FOR_A_SHARD, SHAPE, name_of

_WITHOUT_VALUES = SHAPE | SAME_FOR_A_SHARD | {"is_inference", "_version"}
_callbacks: dict[int, Callable[[], None]] = {}  # by the id of the weight


class _Watched(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with pytorch.without_subclasses():
            name = name_of(func)
            if name not in _WITHOUT_VALUES:
                # `other.to(weight)` takes only the weight's type and device.
                for tensor in tensors(args[0] if name in ("to", "type_as") else (args, kwargs)):
                    if id(tensor) in _callbacks:
                        _callbacks[id(tensor)]()
            return func(*args, **kwargs or {})


def before_use(weight: Tensor, callback: Callable[[], None]) -> Callable[[], None]:
    """Returns the function that ends the watch."""
    original, weight.__class__ = type(weight), _Watched
    _callbacks[id(weight)] = callback

    def stop() -> None:
        weight.__class__ = original
        del _callbacks[id(weight)]

    return stop
