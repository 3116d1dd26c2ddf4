"""What `fully_shard` has no public interface for, or has under other names in some releases of torch."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.tensor import DTensor

all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks"


def local_rows(tensor: Any) -> Tensor:
    """A DTensor's own rows, without the call into autograd that `to_local` makes."""
    return tensor._local_tensor.detach()


@contextlib.contextmanager
def reading_numbers(read: Callable[[DTensor], Any]) -> Iterator[None]:
    """Inside, `item`, `float` and `bool` of a DTensor go through `read`."""
    handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers
    operator = torch.ops.aten._local_scalar_dense.default
    handlers[operator] = lambda _, args, kwargs: read(args[0])
    try:
        yield
    finally:
        del handlers[operator]


@contextlib.contextmanager
def refusing_lost_writes(refusal: Callable[[], Exception]) -> Iterator[None]:
    """Inside, setting a DTensor's `data` is refused, and so is taking a part that would be a gathered copy.

    torch lets both pass, and the write is lost.
    """

    def set_data(tensor: DTensor, values: Tensor) -> None:
        raise refusal()

    def taking(name: str) -> Callable[..., Any]:
        def take(tensor: DTensor, *arguments: Any, **keywords: Any) -> Any:
            part = getattr(Tensor, name)(tensor, *arguments, **keywords)
            if is_divided(tensor) and not is_divided(part):
                raise refusal()
            return part

        return take

    def put(tensor: DTensor, index: Any, values: Any) -> None:
        if is_divided(tensor):
            raise refusal()
        Tensor.__setitem__(tensor, index, values)

    patches: dict[str, Any] = {name: taking(name) for name in ("__getitem__", "narrow", "select")}
    patches |= {"__setitem__": put, "data": property(Tensor.data.__get__, set_data)}  # type: ignore[attr-defined]
    with contextlib.ExitStack() as stack:
        for name, patch in patches.items():
            setattr(DTensor, name, patch)
            stack.callback(delattr, DTensor, name)
        yield


def is_divided(tensor: DTensor) -> bool:
    return not all(each.is_replicate() for each in tensor.placements)


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def undoing(module: nn.Module) -> Callable[[], None]:
    """Call this before `fully_shard`. The result makes the module an ordinary one again, but for its parameters."""
    kind, before = type(module), set(vars(module))

    def undo() -> None:
        module.__class__ = kind
        _module_state_mapping.pop(module, None)
        for name in vars(module).keys() - before:
            if "fsdp" in name or "composable" in name:
                del vars(module)[name]
        for hooks in (getattr(module, name) for name in (*_HOOKS, "_load_state_dict_post_hooks")):
            for key in [key for key, hook in hooks.items() if _is_fsdps(hook)]:
                del hooks[key]
                module._forward_pre_hooks_with_kwargs.pop(key, None)

    return undo


def _is_fsdps(hook: Any) -> bool:
    return "distributed.fsdp" in (getattr(getattr(hook, "hook", hook), "__module__", None) or "")
