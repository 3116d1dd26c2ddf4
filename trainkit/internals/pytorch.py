"""Torch's private interfaces, under plain names. The simulator, which is a backend of torch, has its own."""

import contextlib
import ctypes
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.overrides import (
    TorchFunctionMode,
    _get_current_function_mode,
    _get_current_function_mode_stack,
    _pop_mode,
    _push_mode,
)
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["TorchDispatchMode"]

_C: Any = torch._C
Function = Callable[..., Any]

# Tensors


def version(tensor: Tensor) -> int:
    """Counts in-place changes, except those made through `.data` or NumPy."""
    return 0 if tensor.is_inference() else tensor._version


def base(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def storage_key(tensor: Tensor) -> int:
    """Equal for tensors that share memory."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def has_aliases(tensor: Tensor) -> bool:
    """Whether any other tensor shares its memory, such as a view of it or its `data`."""
    storage = tensor.untyped_storage()
    return _C._storage_Use_Count(storage._cdata) > 2  # the tensor, and `storage`


def stored_values(tensor: Tensor) -> Tensor:
    """The numbers of a dense or sparse tensor, coalesced or not. Changing them changes the tensor."""
    if tensor.layout == torch.strided:
        return tensor
    return tensor._values() if tensor.is_sparse else tensor.values()


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def gradient_hooks(tensor: Tensor) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Those of `register_hook`, and of `register_post_accumulate_grad_hook`. Autograd reads these very dicts."""
    return tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}


def count_gradient_hooks(tensors: Sequence[Tensor]) -> list[int]:
    with without_subclasses():
        return [len(each._backward_hooks or ()) + len(each._post_accumulate_grad_hooks or ()) for each in tensors]


def norms(tensors: Sequence[Tensor], order: float = 2) -> Sequence[Tensor]:
    """The norm of each of some tensors on one device, with few kernel launches."""
    return torch._foreach_norm(list(tensors), order)


_ONE = torch.ones(1, dtype=torch.float32, device="cpu")


def are_finite(tensors: list[Tensor]) -> bool:
    """Whether dense real tensors on the host are all finite, in one call. Raises RuntimeError for any others."""
    found = _ONE - _ONE
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, found, _ONE)
    return not found.item()


def multiply(tensors: Sequence[Tensor], factor: Tensor | float) -> None:
    torch._foreach_mul_(list(tensors), factor)


# Operators and modes


def mutates(operator: Any) -> bool:
    return operator._schema.is_mutable


def is_in_place(operator: Any) -> bool:
    """Whether it writes to its first argument, as opposed to an `out=`."""
    return mutates(operator) and operator._opname.endswith("_")


def written(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that this call changes."""
    schema = enumerate(operator._schema.arguments)
    changed = [(index, each.name) for index, each in schema if each.alias_info and each.alias_info.is_write]
    return [args[index] if index < len(args) else kwargs.get(name) for index, name in changed]


def push_mode(mode: TorchFunctionMode) -> None:
    _push_mode(mode)


def pop_mode(mode: TorchFunctionMode) -> bool:
    """Returns whether the mode was on top, and so could come off."""
    is_on_top = _get_current_function_mode() is mode
    if is_on_top:
        _pop_mode()
    return is_on_top


def running_mode(kind: type[TorchFunctionMode]) -> Any:
    """The function mode of this class that is on, if any."""
    return next((each for each in _get_current_function_mode_stack() if isinstance(each, kind)), None)


def without_modes() -> contextlib.AbstractContextManager[None]:
    return _C.DisableTorchFunction()


def without_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    return _disable_current_modes()


def without_subclasses() -> contextlib.AbstractContextManager[None]:
    return _C.DisableTorchFunctionSubclass()


# Autograd


def latest_node() -> int:
    """The number of the newest node of the graph."""
    return torch.autograd._get_sequence_nr() - 1


def running_node() -> int | None:
    """The number of the node that a backward pass is running on this thread, if one is."""
    node = _C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def is_whole_backward() -> bool:
    """Inside a backward pass: false for `autograd.grad` and `backward(inputs=...)`."""
    return torch.autograd._is_checkpoint_valid()


def is_plain_autograd() -> bool:
    """False under `torch.func`, forward-mode differentiation and compilation, which want more of a custom Function."""
    is_forward_mode = torch.autograd.forward_ad._current_level >= 0
    return not (torch.compiler.is_compiling() or is_forward_mode or _C._are_functorch_transforms_active())


def running_backward() -> int | None:
    """The number of the backward pass that this thread is working for, if any."""
    number = _C._current_graph_task_id()
    return None if number < 0 else number


def after_backward(callback: Callable[[], None]) -> None:
    """Call it when the running backward pass has finished."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def saved_tensor_hooks() -> tuple[Function, Function] | None:
    """The pair that autograd would pack and unpack a saved tensor with."""
    return _C._autograd._top_saved_tensors_default_hooks(True)


def is_fork_refusal(error: BaseException) -> bool:
    """Once a process with accelerators has run a backward pass, torch refuses one in its forked children."""
    return "autograd's threading in combination with fork" in str(error)


def on_checkpoint(prepare: Callable[[Function, bool], Function]) -> None:
    """Call `prepare(function, preserve_rng_state)` just before `torch.utils.checkpoint` first runs a function.

    What it returns is run in that function's place in the backward pass.
    """
    module: Any = torch.utils.checkpoint
    name = "_checkpoint_without_reentrant_generator"
    by_keyword = hasattr(module, f"{name}_impl")  # torch 2.16 has moved its code there
    name += "_impl" * by_keyword
    forward, generator = module.CheckpointFunction.forward, getattr(module, name)

    def reentrant(ctx: Any, function: Function, preserve: bool, *args: Any) -> Any:
        again = prepare(function, preserve)
        outputs = forward(ctx, function, preserve, *args)
        ctx.run_function = again
        return outputs

    def not_reentrant(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        preserve = kwargs.get("preserve_rng_state", True) if by_keyword else not args or args[0]
        return generator(prepare(function, preserve), *args, **kwargs)

    module.CheckpointFunction.forward = staticmethod(reentrant)
    setattr(module, name, not_reentrant)


def all_keywords(func: Any, kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """For a function mode: the keywords of a call, with the `weight` that torch's `l1_loss` fails to pass on."""
    if func is nn.functional.l1_loss and "weight" not in (kwargs or {}) and not torch.compiler.is_compiling():
        frame = inspect.currentframe()
        while frame and frame.f_code is not func.__code__:
            frame = frame.f_back
        if frame and (weight := frame.f_locals.get("weight")) is not None:
            return {**(kwargs or {}), "weight": weight}
    return kwargs or {}


def on_script_call(around: Callable[..., Any], kind: Any = torch.jit.ScriptFunction) -> None:
    """Send each call of a TorchScript function, or of a `torch.ScriptMethod`, to `around(call, function, ...)`."""
    call = kind.__call__
    kind.__call__ = lambda function, *args, **kwargs: around(call, function, *args, **kwargs)


# Modules

TO_COPY = torch.ops.aten._to_copy.default  # the operator behind `Tensor.to`
MODULE_BOOKKEEPING = frozenset(vars(nn.Module()))  # the attributes that torch gives to every module
BatchNorm = nn.modules.batchnorm._BatchNorm


def call_attribute(module: nn.Module) -> str:
    """The attribute through which calling the module runs its hooks and its forward."""
    return "_call_impl" if module._compiled_call_impl is None else "_compiled_call_impl"


def buffer_slots(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def child_slots(module: nn.Module) -> list[dict[str, Any]]:
    """The dicts that hold its submodules and its parameters. TorchScript's are no dicts, and cannot change."""
    return [each for each in (module._modules, module._parameters) if isinstance(each, dict)]


def persistent_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Its own buffers that are part of its state dict."""
    own = module.named_buffers(recurse=False)
    return {name: buffer for name, buffer in own if name not in module._non_persistent_buffers_set}


def list_parameters(replica: nn.Module) -> None:
    """Let `parameters()` of a DataParallel replica give its copies, as models expect. Torch hides them."""
    replica._parameters = {**replica._parameters, **replica._former_parameters}  # type: ignore[dict-item]


# Optimizers


def own_attributes(optimizer: Any) -> dict[str, Any]:
    """Those that torch and its schedulers did not put there."""
    torchs = "_optimizer_", "_warned_", "_opt_called", "_step_supports_", "_zero_grad_"
    named = vars(optimizer).items()
    return {
        name: each
        for name, each in named
        if name not in ("defaults", "state", "param_groups") and not name.startswith(torchs)
    }


def is_step_watched(optimizer: Any) -> bool:
    """Whether anything but a scheduler has hooked or replaced its `step`."""
    module: Any = sys.modules[torch.optim.Optimizer.__module__]
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    is_replaced = "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched")
    return is_replaced or any((*own, module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks))


def allow_foreach(kind: type) -> None:
    """Optimizers would step a subclass of Parameter one tensor at a time."""
    sys.modules[torch.optim.Optimizer.__module__]._foreach_supported_types.append(kind)


def mark_stepped(optimizer: Any) -> None:
    """Mark an optimizer as stepped, or its scheduler would warn that it has not been."""
    optimizer._opt_called = True


def schedulers_within(scheduler: Any) -> list[Any]:
    """The scheduler, and all that it is a sequence or chain of."""
    return [scheduler, *(each for own in getattr(scheduler, "_schedulers", ()) for each in schedulers_within(own))]


def scheduler_settings(state: dict[str, Any]) -> dict[str, Any]:
    """A scheduler's state dict, without its copy of the last rates."""
    return {key: value for key, value in state.items() if key != "_last_lr"}


# Threads and processes


def openmp_parallel() -> Any:
    """`GOMP_parallel` of the OpenMP library that torch itself uses, or None."""
    try:
        return ctypes.CDLL(_C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None


def stop_timing(ddp: Any) -> None:
    """DDP times its first passes for its own log, and prints a warning on devices that it cannot time."""
    logger = ddp.logger

    class Quiet:
        def set_runtime_stats_and_log(self) -> None:
            pass

        def __getattr__(self, name: str) -> Any:
            return getattr(logger, name)

    ddp.logger = Quiet()


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()
