"""`trainer.recompute`: activation checkpointing of single modules."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trainkit.base.nested import nbytes
from trainkit.base.snapshot import Snapshot
from trainkit.base.wrappers import Call, Level, Wrapper

_SMALL = 1 << 20  # bytes


class Recompute(Wrapper):
    """The second run starts from the state that the first one did, and its changes to that state are dropped.

    Small buffers are always copied for this. Parameters and large buffers are only if the first call changed them.
    """

    level = Level.RECOMPUTE

    def __init__(self, changing: set[str] | None = None) -> None:
        self._changing = changing

    @torch.compiler.disable(recursive=False)  # type: ignore[misc]
    def __call__(self, call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return call(*args, **kwargs)
        state = _state(module)
        copied = {name for name, tensor in state.items() if _is_small_state(tensor)}
        kept = state.keys() if self._changing is None else copied | self._changing
        snapshot = Snapshot(module, [state[name] for name in kept if name in state], [*args, *kwargs.values()])

        def run(*args: Any) -> Any:
            return call(*args, **kwargs)

        def contexts() -> tuple[Any, Any]:
            return contextlib.nullcontext(), _SecondRun(snapshot)

        output = checkpoint(run, *args, use_reentrant=False, context_fn=contexts)
        if self._changing is None:
            large = state.keys() - copied
            self._changing = {name for name in large if not torch.equal(state[name], snapshot.values[state[name]])}
            for name in large - self._changing:
                del snapshot.values[state[name]]
        return output


class _SecondRun:
    """The context of the second run. It is a class because each backward pass enters it anew."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._stack = snapshot, contextlib.ExitStack()

    def __enter__(self) -> None:
        self._stack.enter_context(self._snapshot.rewound())

    def __exit__(self, *_: object) -> None:
        self._stack.close()


def _state(module: nn.Module) -> dict[str, Tensor]:
    """The tensors that its forward could change in place, each once."""
    plain = (
        (f"{path}.{name}", value)
        for path, inner in module.named_modules()
        for name, value in vars(inner).items()
        if isinstance(value, Tensor)
    )
    names = {tensor: name for name, tensor in (*plain, *module.named_buffers(), *module.named_parameters())}
    return {name: tensor for tensor, name in names.items() if tensor.is_leaf and tensor.layout == torch.strided}


def _is_small_state(tensor: Tensor) -> bool:
    return not isinstance(tensor, nn.Parameter) and nbytes(tensor) < _SMALL
