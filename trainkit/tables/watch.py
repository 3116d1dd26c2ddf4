"""Noticing when code other than the row store uses the values of a table's `weight`, some of which are in a cache."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainkit.base.nested import tensors
from trainkit.internals import pytorch
from trainkit.tables.whole import OF_THE_TYPE, SAME_FOR_A_SHARD, SHAPE, name_of

_WITHOUT_VALUES = (SHAPE | OF_THE_TYPE | SAME_FOR_A_SHARD | {"is_inference", "_version"}) - {"new_tensor", "new"}
_callbacks: dict[int, Callable[[], None]] = {}  # by the id of the weight


def before_use(weight: Tensor, callback: Callable[[], None]) -> Callable[[], None]:
    """Returns the function that ends the watch."""
    _see_torchscript()
    original, weight.__class__ = type(weight), _Watched
    _callbacks[id(weight)] = callback

    def stop() -> None:
        weight.__class__ = original
        del _callbacks[id(weight)]

    return stop


def announce(weight: Tensor) -> None:
    """Say that a weight's values are about to be used where its class is ignored."""
    if id(weight) in _callbacks:
        _callbacks[id(weight)]()


def closely() -> contextlib.AbstractContextManager[Any]:
    """Also see `torch.tensor(weight)` and its kin, which ignore the weight's class."""
    return _Constructors() if _callbacks else contextlib.nullcontext()


def _call(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _callbacks and (name := name_of(func)) not in _WITHOUT_VALUES:
        # `other.to(weight)` takes only the weight's type and device.
        for tensor in tensors(args[0] if name in ("to", "type_as") else (args, kwargs)):
            announce(tensor)
    return func(*args, **kwargs)


class _Watched(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with pytorch.without_subclasses():
            return _call(func, *args, **kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        copy = super().__deepcopy__(memo)
        copy.__class__ = nn.Parameter
        return copy


class _Constructors(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = pytorch.all_keywords(func, kwargs)
        is_blind = func in (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new)
        return _call(func, *args, **kwargs or {}) if is_blind else func(*args, **kwargs or {})


@functools.cache
def _see_torchscript() -> None:
    for kind in (torch.jit.ScriptFunction, torch.ScriptMethod):
        pytorch.on_script_call(_call, kind)
