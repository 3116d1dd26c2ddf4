"""One ordered stack of wrappers around a module, which comes off without a trace.

The stack is an attribute of the instance that hides the method which it wraps. So the module keeps its class, its
path, its hooks and its state dict.
"""

import enum
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import nn

from trainkit.internals import pytorch

Call = Callable[..., Any]


class Level(enum.IntEnum):
    """Outermost first. The module's own hooks run between OFFLOAD and DATA_PARALLEL."""

    ROUTING = enum.auto()
    OFFLOAD = enum.auto()
    DATA_PARALLEL = enum.auto()
    RECOMPUTE = enum.auto()
    OFFLOAD_RECOMPUTED = enum.auto()  # a recomputation starts here, and needs the weights too
    COMPILE = enum.auto()
    BATCH_NORM = enum.auto()
    TABLE = enum.auto()


class Wrapper:
    level: ClassVar[Level]

    def __call__(self, call: Call, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`call` runs the wrappers below this one, and then the module's own code."""
        raise NotImplementedError

    def belongs_in_copies(self) -> bool:
        """Whether a deep copy or a pickle of the module needs this wrapper too."""
        return False


class _Stack:
    def __init__(self, module: nn.Module, name: str, inner: Call, is_own: bool, wrappers: list[Wrapper]) -> None:
        """`inner` is what `name` was before. `is_own` if that was set on the instance, as some libraries do."""
        self.module, self.name, self.inner, self.is_own = module, name, inner, is_own
        functools.update_wrapper(self, inner, updated=())
        self.arrange(wrappers)

    def arrange(self, wrappers: list[Wrapper]) -> None:
        self.wrappers = sorted(wrappers, key=lambda wrapper: wrapper.level)
        self._call = self.inner
        for wrapper in reversed(self.wrappers):
            self._call = functools.partial(wrapper, self._call, self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> Any:
        if kept := [wrapper for wrapper in self.wrappers if wrapper.belongs_in_copies()]:
            return _Stack, (self.module, self.name, self.inner, self.is_own, kept)
        return (functools.partial, (self.inner,)) if self.is_own else (getattr, (self.module, self.name))


def wrap(module: nn.Module, wrapper: Wrapper) -> Callable[[], None]:
    """Returns the function that takes the wrapper off again."""
    name = pytorch.call_attribute(module) if wrapper.level <= Level.OFFLOAD else "forward"
    stack = vars(module).get(name)
    if not isinstance(stack, _Stack):
        stack = vars(module)[name] = _Stack(module, name, getattr(module, name), name in vars(module), [])
    stack.arrange([*stack.wrappers, wrapper])
    return functools.partial(_keep, stack, lambda other: other is not wrapper)


def unwrap(module: nn.Module, level: Level) -> None:
    for stack in [value for value in vars(module).values() if isinstance(value, _Stack)]:
        _keep(stack, lambda wrapper: wrapper.level != level)


def _keep(stack: _Stack, is_kept: Callable[[Wrapper], bool]) -> None:
    stack.arrange([wrapper for wrapper in stack.wrappers if is_kept(wrapper)])
    attributes = vars(stack.module)
    if stack.wrappers or attributes.get(stack.name) is not stack:
        return
    if stack.is_own:
        attributes[stack.name] = stack.inner
    else:
        del attributes[stack.name]


def has_forward(module: nn.Module) -> bool:
    """Whether the module can be called. A container such as nn.ModuleList cannot."""
    if isinstance(module, torch.jit.ScriptModule) or "forward" in vars(module):
        return True
    return type(module).forward is not nn.Module.forward


def rebind(replicas: Mapping[nn.Module, nn.Module]) -> None:
    """Point the stacks and methods that shallow copies took over from their originals at the copies themselves."""
    for replica in replicas.values():
        vars(replica).update(
            {name: _rebound(value, replicas) for name, value in vars(replica).items() if callable(value)}
        )


def _rebound(value: Any, replicas: Mapping[nn.Module, nn.Module]) -> Any:
    rebound = functools.partial(_rebound, replicas=replicas)
    if isinstance(value, _Stack):
        below = [wrapper for wrapper in value.wrappers if wrapper.level > Level.DATA_PARALLEL]
        return _Stack(rebound(value.module), value.name, rebound(value.inner), value.is_own, below)
    if isinstance(value, types.MethodType):
        return types.MethodType(value.__func__, rebound(value.__self__))
    if type(value) is functools.partial:
        return functools.partial(rebound(value.func), *map(rebound, value.args), **value.keywords)
    return replicas.get(value, value) if isinstance(value, nn.Module) else value
